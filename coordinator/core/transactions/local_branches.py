"""Branches that a caller opens in its own process, and names to the coordinator later.

A caller names each by the key of its attachment. Only that attachment's process was given the key,
and it is void once the attachment ends. So a client's token alone speaks for no participant
(rules 11 and 15).
"""

from dataclasses import dataclass

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.base.principals import Principal, out_of_reach
from coordinator.core.participants.identity import Identities
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.outcomes import Outcomes, too_late
from coordinator.core.transactions.replies import tell_aborted
from coordinator.core.transactions.routing import on_another_replica
from coordinator.core.transactions.transaction import Branch, Phase, Transaction
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1.participant_pb2 import BALLOT_PREPARED, BALLOT_READ_ONLY
from txcoord.wire import limits
from txcoord.wire.failures import Refused, reasons


@dataclass
class LocalBranches(TransactionPart):
    identities: Identities
    outcomes: Outcomes

    def on_enlist(self, caller: Caller, request: wire.EnlistRequest) -> None:
        transaction = self.transactions.open.get(request.transaction_id)
        if transaction is None:
            self.outcomes.answer(caller, request.transaction_id)
            return
        try:
            if transaction.phase is not Phase.ACTIVE or not transaction.may_have_local:
                raise Refused(reasons.REASON_ORPHAN_CALL, too_late(transaction.id).message)
            for local in request.branches:
                self._enlist(transaction, caller.who, local)
        except Refused as refusal:
            tell_aborted(self.effects, caller, self.outcomes.doom(transaction, refusal.failure))
            return
        if request.preparing:
            self.transactions.await_local_votes(transaction)
        reply = wire.Reply(number=caller.number)
        reply.enlist.SetInParent()
        self.effects.reply(caller, reply, Unfenced.PROVISIONAL)

    def take(self, transaction: Transaction, who: Principal, request: wire.CommitRequest) -> None:
        """Enlists the branches of a request to commit, and files their votes. Raises Refused."""
        if not request.HasField("local"):
            message = "Only the code that began this transaction knows all of its branches."
            raise Refused(reasons.REASON_ORPHAN_CALL, message)
        branches = [(self._enlist(transaction, who, each), each) for each in request.local.branches]
        if not request.local.voted:
            return
        # Other work might have taken its locks after these branches prepared (rules 9 and 23).
        named = {branch for branch, _ in branches}
        if transaction.call_count or len(named) < len(transaction.branches):
            raise limits.invalid("Votes may come with a commit only if all its work was local.")
        for branch, local in branches:
            participant = branch.attachment.participant
            if local.prepared and transaction.context and transaction.context.read_only:
                message = f'"{participant.name}" wrote in a read-only transaction.'
                raise Refused(reasons.REASON_READ_ONLY_VIOLATED, message)
            self.identities.note_position(participant, local.position)
            branch.ballot = BALLOT_PREPARED if local.prepared else BALLOT_READ_ONLY
        transaction.caller_applies = True

    def _enlist(self, transaction: Transaction, who: Principal, local: wire.LocalBranch) -> Branch:
        attachment = self.participants.by_key.get(local.key)
        if attachment is None:
            message = "The stream of a participant in the caller's process ended before the commit."
            raise Refused(reasons.REASON_PARTICIPANT_UNAVAILABLE, message)
        participant = attachment.participant
        name = participant.name
        if (branch := transaction.branches.get(name)) is None:
            if not who.reaches(name) and name != who.identity:
                raise out_of_reach(who.identity, name)
            transaction.check_may_reach(name)
            self.participants.check_room(participant)
            branch = transaction.branches[name] = Branch(attachment)
            participant.load += 1
        elif branch.attachment is not attachment:
            raise on_another_replica(name)
        return branch
