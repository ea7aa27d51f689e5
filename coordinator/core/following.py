"""Which one-shots passed the locks of which others, and so are decided after them (rule 18).

A follower is always dispatched after its leaders, so these edges alone never make a cycle.
"""

from collections import deque

from coordinator.core.effects import ProtocolViolation
from coordinator.core.history import History
from coordinator.core.transaction import Phase, Transaction
from txcoord.v1.participant_pb2 import Vote
from txcoord.wire import limits


class Following:
    def __init__(self, history: History, undecided: dict[str, Transaction]) -> None:
        self._history = history
        self._undecided = undecided
        # Followers to look at again. A queue, since a chain is too long for recursion.
        self.stirred: deque[Transaction] = deque()
        # Whether an edge was added since the last search for deadlocks.
        self.has_grown = False

    def link(self, follower: Transaction, name: str, vote: Vote) -> None:
        if not follower.may_follow or len(vote.uses) + len(vote.follows) > limits.MAX_LEADERS:
            raise ProtocolViolation(f"{follower.id} may not follow others, or not so many.")
        for leader_id in vote.uses:
            self._add(follower, name, leader_id, uses=True)
        for leader_id in vote.follows:
            self._add(follower, name, leader_id, uses=False)

    def _add(self, follower: Transaction, name: str, leader_id: str, uses: bool) -> None:
        leader = self._undecided.get(leader_id)
        if leader is None or leader.refusal is not None:
            limits.check_transaction_id(leader_id)
            # An ending that is no longer remembered counts as an abort, which is safe.
            if uses and not self._history.has_committed(leader_id):
                follower.lost_leader_id = leader_id
            return
        if not (leader.one_round and leader.turn < follower.turn and name in leader.branches):
            raise ProtocolViolation(f"{follower.id} cannot have passed {leader_id}.")
        follower.has_followed = True
        if leader.phase < Phase.DECIDING:
            leaders = follower.leaders = follower.leaders or {}
            leaders[leader] = uses or leaders.get(leader, False)
            followers = leader.followers = leader.followers or {}
            followers[follower] = None
            self.has_grown = True

    def on_commit(self, leader: Transaction) -> None:
        """Its record is queued, so any that is queued from now on is durable no sooner."""
        self._end(leader, commits=True)

    def on_abort(self, transaction: Transaction) -> None:
        """Also for one whose refusal is held back. That one still waits for the writes it used."""
        self._end(transaction, commits=False)
        is_over = transaction.phase is Phase.ABORTED
        leaders = transaction.leaders or {}
        for leader in [leader for leader, uses in leaders.items() if is_over or not uses]:
            del leaders[leader]
            (leader.followers or {}).pop(transaction)

    def _end(self, leader: Transaction, commits: bool) -> None:
        followers, leader.followers = leader.followers, None
        for follower in followers or ():
            if (follower.leaders or {}).pop(leader) and not commits:
                follower.lost_leader_id = leader.id
            if follower.lost_leader_id or not follower.leaders:
                self.stirred.append(follower)
