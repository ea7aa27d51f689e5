"""Which one-shots passed the locks of which others, and so are decided after them (rule 18).

The one that passed is the *dependent*, and the one that held the lock is its *predecessor*. A
dependent is always dispatched after its predecessors, so these edges alone never make a cycle.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from coordinator.core.base.effects import ProtocolViolation
from coordinator.core.base.history import History
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.v1.participant_pb2 import Vote
from txcoord.wire import limits
from txcoord.wire.failures import Failure, reasons


@dataclass(eq=False, slots=True)
class Links:
    # Undecided transactions whose locks it passed, and whether it used their writes.
    predecessors: dict[Transaction, bool] = field(default_factory=dict)
    dependents: dict[Transaction, None] = field(default_factory=dict)
    # It had a predecessor whose commit was not yet durable.
    has_depended: bool = False
    # One whose writes it used, and that aborted.
    lost_id: str = ""
    # While it is FAILING.
    held_failure: Failure | None = None


_NO_LINKS = Links()


def may_depend(transaction: Transaction) -> bool:
    one_shot, context = transaction.one_shot, transaction.context
    # A child that depended on its own parent would wait for it unseen.
    return one_shot is not None and one_shot.one_round and not (context and context.parent_id)


class EarlyRelease:
    def __init__(self, history: History, undecided: dict[str, Transaction]) -> None:
        self._history = history
        self._undecided = undecided
        # Only of open transactions that have met another.
        self.links: defaultdict[Transaction, Links] = defaultdict(Links)
        # Dependents to look at again. A queue, since a chain is too long for recursion.
        self.to_recheck: deque[Transaction] = deque()
        # Whether an edge was added since the last search for deadlocks.
        self.has_grown = False

    def of(self, transaction: Transaction) -> Links:
        """Only to read."""
        return self.links.get(transaction, _NO_LINKS)

    def link(self, dependent: Transaction, name: str, vote: Vote) -> None:
        if (
            not may_depend(dependent)
            or len(vote.uses) + len(vote.follows) > limits.MAX_PREDECESSORS
        ):
            raise ProtocolViolation(f"{dependent.id} may not follow others, or not so many.")
        for predecessor_id in vote.uses:
            self._add(dependent, name, predecessor_id, uses=True)
        for predecessor_id in vote.follows:
            self._add(dependent, name, predecessor_id, uses=False)

    def _add(self, dependent: Transaction, name: str, predecessor_id: str, uses: bool) -> None:
        predecessor, links = self._undecided.get(predecessor_id), self.links[dependent]
        if predecessor is None or predecessor.phase is Phase.FAILING:
            limits.check_transaction_id(predecessor_id)
            # An ending that is no longer remembered counts as an abort, which is safe.
            if uses and not self._history.has_committed(predecessor_id):
                links.lost_id = predecessor_id
            return
        is_passable = predecessor.one_shot and predecessor.one_shot.one_round
        if not (is_passable and predecessor.turn < dependent.turn and name in predecessor.branches):
            raise ProtocolViolation(f"{dependent.id} cannot have passed {predecessor_id}.")
        links.has_depended = True
        if predecessor.phase < Phase.DECIDING:
            links.predecessors[predecessor] = uses or links.predecessors.get(predecessor, False)
            self.links[predecessor].dependents[dependent] = None
            self.has_grown = True

    def hold_back(self, transaction: Transaction, failure: Failure) -> bool:
        """Whether a branch's failure rests on undecided data. If so, it is kept for later."""
        rests_on_data = not failure.retryable or failure.reason == reasons.REASON_APPLICATION_ERROR
        if not (rests_on_data and self.of(transaction).has_depended):
            return False
        self.links[transaction].held_failure = failure
        self.to_recheck.append(transaction)
        return True

    def on_commit(self, predecessor: Transaction) -> None:
        """Its record is queued, so any that is queued from now on is durable no sooner."""
        if links := self.links.get(predecessor):
            self._end(predecessor, links, commits=True)

    def on_undo(self, transaction: Transaction) -> None:
        """It has aborted, or is FAILING. The latter still waits for the writes that it used."""
        if links := self.links.get(transaction):
            self._end(transaction, links, commits=False)
            for predecessor, uses in list(links.predecessors.items()):
                if transaction.phase is Phase.ABORTED or not uses:
                    del links.predecessors[predecessor]
                    del self.links[predecessor].dependents[transaction]

    def _end(self, predecessor: Transaction, own: Links, commits: bool) -> None:
        for dependent in own.dependents:
            links = self.links[dependent]
            if links.predecessors.pop(predecessor) and not commits:
                links.lost_id = predecessor.id
            if links.lost_id or not links.predecessors:
                self.to_recheck.append(dependent)
        own.dependents.clear()
