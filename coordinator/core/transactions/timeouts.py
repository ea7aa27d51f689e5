"""Aborts transactions at their deadlines, and says what each was waiting for."""

from coordinator.core.base.clock import Clock
from coordinator.core.transactions.deciding import Transactions
from coordinator.core.transactions.early_release import Links
from coordinator.core.transactions.operations import in_progress, operation_id_of
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.wire.failures import Failure, fail, reasons


def abort_overdue(transactions: Transactions, clock: Clock) -> None:
    for transaction in list(transactions.open.values()):
        if transaction.phase < Phase.DECIDING and clock.is_due(transaction.deadline_s):
            links = transactions.early_release.of(transaction)
            waited = f"{clock.now_s - transaction.began_s:.1f} s"
            failure = _timeout(transaction, links, waited)
            if transaction in transactions.queued:
                failure.message = f"After {waited} it still waited for its turn at the log."
            elif transaction in transactions.holds.waiting:
                failure.message = f"After {waited} it still waited for a snapshot to be taken."
            transactions.abort(transaction, failure)


def _timeout(transaction: Transaction, links: Links, waited: str) -> Failure:
    if transaction.parked_on is not None:
        return fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, transaction.parked_on.absence())
    if transaction.phase is Phase.STARTING and (operation_id := operation_id_of(transaction)):
        return in_progress(operation_id)
    for invocation in transaction.invocations.values():
        if invocation.attachment is None:
            return fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, invocation.participant.absence())
    is_for_votes = transaction.awaits_votes_only
    reason = reasons.REASON_PREPARE_TIMEOUT if is_for_votes else reasons.REASON_TRANSACTION_TIMEOUT
    if transaction.phase in (Phase.VOTED, Phase.FAILING):
        awaited = next((predecessor.id for predecessor in links.predecessors), "a predecessor")
        return fail(reason, f"After {waited} it still waited for the decision on {awaited}.")
    if is_for_votes:
        silent = ", ".join(f'"{n}"' for n, b in transaction.branches.items() if not b.ballot)
        return fail(reason, f"No vote from {silent} after {waited}.")
    return fail(reason, f"Still unfinished after {waited}.")
