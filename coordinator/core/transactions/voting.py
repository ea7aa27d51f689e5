"""Asks for votes, and checks each one against the work that it must cover (rules 7 to 9)."""

from collections.abc import Sequence

from coordinator.core.base.effects import ProtocolViolation
from coordinator.core.participants.methods import reported
from coordinator.core.participants.registry import Attachment
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Refused, fail, reasons


class Voting(TransactionPart):
    def prepare(self, transaction: Transaction) -> None:
        """Closes the transaction to new work, and asks for votes."""
        if orphan := _orphan(transaction):
            message = f"Commit was requested while {orphan}."
            self.transactions.abort(transaction, fail(reasons.REASON_ORPHAN_CALL, message))
            return
        if not self.transactions.may_wait(transaction):
            return
        self.transactions.await_votes(transaction, one_round=False)
        if transaction.caller_applies:
            return
        prepare = wire.ToParticipant()
        prepare.prepare.transaction_id = transaction.id
        for branch in transaction.branches.values():
            self.effects.send(branch.attachment.peer, prepare)

    def on_vote(self, attachment: Attachment, vote: wire.Vote) -> None:
        transactions = self.transactions
        # A late vote needs no answer: every branch is sent the abort.
        transaction = transactions.open.get(vote.transaction_id)
        if transaction is None or transaction.phase is Phase.FAILING:
            return
        name, ballot = attachment.participant.name, vote.ballot
        branch = transaction.branches.get(name)
        if branch is None or branch.attachment is not attachment:
            if ballot == wire.BALLOT_NO and transaction.may_have_local:
                # It has overtaken the caller, who knows of the failure too.
                return
            raise ProtocolViolation(f"A vote with no branch, in {transaction.id}.")
        if branch.ballot:
            raise ProtocolViolation(f"A second vote, in {transaction.id}.")
        if vote.uses or vote.follows:
            transactions.early_release.link(transaction, name, vote)
        lost_id = transactions.early_release.of(transaction).lost_id if transaction.one_shot else ""
        is_no = ballot not in (wire.BALLOT_PREPARED, wire.BALLOT_READ_ONLY)
        one_round = transaction.phase is Phase.ONE_ROUND
        if is_no and one_round and vote.failure.reason == reasons.REASON_NEEDS_SEPARATE_PREPARE:
            transactions.give_up_one_round(transaction)
        elif lost_id:
            transactions.cascade(transaction, lost_id)
        elif is_no:
            transactions.on_branch_failed(transaction, reported(vote.failure, name))
        elif not (one_round or transaction.phase is Phase.PREPARING):
            raise ProtocolViolation(f"A vote that nobody asked for, in {transaction.id}.")
        elif vote.calls != branch.calls:
            message = f'"{name}" voted on {vote.calls} calls, but was sent {branch.calls}.'
            transactions.abort(transaction, fail(reasons.REASON_ORPHAN_CALL, message))
        elif ballot == wire.BALLOT_PREPARED and (c := transaction.context) and c.read_only:
            message = f'"{name}" wrote in a read-only transaction.'
            failure = fail(reasons.REASON_READ_ONLY_VIOLATED, message)
            transactions.on_branch_failed(transaction, failure)
        elif not one_round or self.collect(transaction, branch.slots, vote.results_json):
            branch.ballot = ballot
            if vote.HasField("follow_ups"):
                transactions.add_follow_ups(transaction, name, vote.follow_ups, attachment.who)
            transaction.votes_missing -= 1
            if transactions.may_wait(transaction) and not transaction.votes_missing:
                transactions.on_unanimous(transaction)

    def collect(
        self, transaction: Transaction, slots: Sequence[int], results_json: Sequence[str]
    ) -> bool:
        """Files the results of one-shot calls, or aborts if the reply could not carry them."""
        if len(results_json) != len(slots):
            raise ProtocolViolation(f"The wrong number of results in {transaction.id}.")
        results = transaction.results_json
        try:
            for index, slot in enumerate(slots):
                limits.check_json(result := results_json[index], "The result")
                results[slot] = result
                self.transactions.hold(transaction, len(result))
            limits.check_size(len("".join(results).encode()), "The results")
        except Refused as refusal:
            self.transactions.on_branch_failed(transaction, refusal.failure)
            return False
        return True


def _orphan(transaction: Transaction) -> str:
    """Work that no vote could account for, or nothing."""
    if transaction.invocations:
        names = ", ".join(sorted({i.participant.name for i in transaction.invocations.values()}))
        return f"a call to {names} was still running"
    if transaction.tickets and transaction.tickets.has_unused:
        return (
            "a txcoord-context header had reached no participant. If its request was served, "
            "that service lacks the middleware or interceptor, and what it did is not undone"
        )
    return ""
