"""Tells callers how transactions ended, and never more than is certain (rules 2, 4 and 5)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.base.history import Verdict
from coordinator.core.base.principals import Role, not_yours, scoped
from coordinator.core.base.records import Decision, Findings
from coordinator.core.base.settings import MAX_WAITERS_PER_TRANSACTION
from coordinator.core.transactions import external_effects
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.operations import Operations
from coordinator.core.transactions.replies import already_committed, tell_aborted, tell_committed
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused, as_abort, fail, is_abort, note_external, reasons

# A commit, a definite abort, or a failure with OUTCOME_UNKNOWN.
Ending = Decision | Failure

_WORK = ("call", "issue_ticket")


@dataclass
class Outcomes(TransactionPart):
    operations: Operations

    def _find_for(
        self, caller: Caller, transaction_id: str, then: Callable[[Ending], None]
    ) -> None:
        """`find`, unless the transaction is another identity's. The caller is then refused."""

        def found(ending: Ending) -> None:
            if isinstance(ending, Decision):
                identity = ending.identity
            else:
                identity = self.history.identity_of_abort(transaction_id)
            if caller.who.owns(identity):
                then(ending)
            elif caller.who.role is Role.PARTICIPANT and caller.kind in _WORK:
                # A method's late work learns why it is too late, which involves no result.
                then(self.history.abort_as_told_to(caller.who.identity, transaction_id) or ending)
            else:
                self.effects.fail(caller, not_yours(transaction_id).failure)

        self.find(transaction_id, found)

    def find(self, transaction_id: str, then: Callable[[Ending], None]) -> None:
        """How a transaction that is not open ended. One that never started is barred."""
        limits.check_transaction_id(transaction_id)
        if abort := self.history.recent_abort(transaction_id):
            then(abort)
        elif self.history.may_start(transaction_id):
            abort = _no_commit(transaction_id, "it never began")
            self.history.remember(transaction_id, abort)
            then(abort)
        elif self.history.is_from_the_future(transaction_id):
            then(unknown(transaction_id, "this coordinator never issued its stamp"))
        elif self.effects.has_too_many_questions:
            then(unknown(transaction_id, "too many questions await the log; ask again"))
        else:
            self.effects.find(
                lambda findings: then(self._ending(transaction_id, findings)),
                transaction_ids=[transaction_id],
                entry_names=[external_effects.entry_key(transaction_id)],
            )

    def is_unheard_of(self, transaction_id: str) -> bool:
        is_open = transaction_id in self.transactions.open
        return not is_open and self.history.may_start(transaction_id)

    def on_participant_question(self, transaction_id: str) -> None:
        if self.is_unheard_of(transaction_id):
            # The verdict will be an abort, so its caller must not commit it later.
            message = "A participant asked about the transaction before its caller had named it."
            self.history.bar(transaction_id, fail(reasons.REASON_INTERRUPTED, message))

    def open_at_commit(
        self, caller: Caller, transaction_id: str, admit: Callable[[], Transaction | None]
    ) -> Transaction | None:
        """For a Commit that carries its Begin. None if the id cannot start. Raises Refused."""
        limits.check_transaction_id(transaction_id)
        if not self.history.may_start(transaction_id):
            return None
        try:
            return admit()
        except Refused as refusal:
            # The caller will undo its branches, so a repeat must not commit them.
            self.history.bar(transaction_id, as_abort(refusal.failure), caller.who.identity)
            raise

    def _ending(self, transaction_id: str, findings: Findings) -> Ending:
        match self.history.verdict(transaction_id, findings):
            case Verdict.COMMITTED:
                return findings.by_transaction[transaction_id]
            case Verdict.ABORTED:
                abort = _no_commit(transaction_id, "the log holds no commit for it")
                if external_effects.entry_key(transaction_id) in findings.entries:
                    abort.message = "The transaction aborted, but may have had an external effect."
                    note_external(abort)
                return abort
            case Verdict.PRUNED:
                return unknown(transaction_id, "it is older than the retention period")
            case Verdict.MISSING:
                return unknown(transaction_id, "this log does not hold the history of its epoch")

    def answer(self, caller: Caller, transaction_id: str) -> None:
        """Tells the caller how the transaction ended. If it is open, that waits for its end."""
        transaction = self.transactions.open.get(transaction_id)
        if transaction is None:
            self._find_for(caller, transaction_id, partial(self._answer_late, caller))
        elif len(transaction.waiters) < MAX_WAITERS_PER_TRANSACTION:
            transaction.waiters.append(caller)
        else:
            self.effects.fail(caller, in_use(transaction_id))

    def doom(self, transaction: Transaction, failure: Failure) -> Failure:
        """Aborts for a failed piece of work, and says what to tell its sender."""
        if transaction.phase is Phase.DECIDING:
            return too_late(transaction.id)
        self.transactions.abort(transaction, failure)
        return failure

    def refuse(self, caller: Caller, transaction: Transaction | None, refusal: Refused) -> None:
        """A refusal is definite, which it cannot be for an id that may commit."""
        if not (transaction and (transaction.one_shot or transaction.phase > Phase.ACTIVE)):
            raise refusal
        self.effects.fail(caller, in_use(transaction.id))

    def _answer_late(self, caller: Caller, ending: Ending) -> None:
        if isinstance(ending, Failure):
            if is_abort(ending):
                tell_aborted(self.effects, caller, ending)
            else:
                self.effects.fail(caller, ending)
        elif caller.kind == "commit":
            tell_committed(self.effects, caller, ending.transaction_id, ())
        else:
            self.effects.fail(caller, already_committed(ending.transaction_id))

    def may_open(self, caller: Caller, transaction_id: str, digest: str | None) -> bool:
        """Whether a transaction may start under a caller's id. If not, the caller is told."""
        limits.check_transaction_id(transaction_id)
        if transaction_id in self.transactions.open:
            self.effects.fail(caller, in_use(transaction_id))
        elif self.history.may_start(transaction_id):
            return True
        else:
            answer = partial(self._answer_unstartable, caller, transaction_id, digest)
            self._find_for(caller, transaction_id, answer)
        return False

    def _answer_unstartable(
        self, caller: Caller, transaction_id: str, digest: str | None, ending: Ending
    ) -> None:
        """Answers a request to start under an id that is used, barred or stale."""
        if isinstance(ending, Failure):
            if is_abort(ending) and not (
                ending.external or self.history.recent_abort(transaction_id)
            ):
                stale = fail(reasons.REASON_STALE_ID, f"Id {transaction_id} is too old.")
                self.effects.fail(caller, stale, Unfenced.LOGGED)
            else:
                self._answer_late(caller, ending)
        elif digest is not None and ending.fingerprint == digest:
            tell_committed(self.effects, caller, transaction_id, ending.results_json)
        else:
            self.effects.fail(caller, in_use(transaction_id))

    def on_query(self, caller: Caller, query: wire.GetOutcomeRequest) -> None:
        if bool(query.transaction_id) == bool(query.operation_id):
            raise limits.invalid("Give either a transaction id or an operation id.")
        self.effects.check_room_for_question()
        if operation_id := query.operation_id:
            limits.check_name(operation_id, "operation id")
            operation_id = scoped(caller.who.identity, operation_id)
            was_pending = operation_id in self.operations.attempts
            found = partial(self._report_operation, caller, operation_id, was_pending)
            self.effects.find(found, operation_ids=[operation_id])
        elif query.transaction_id in self.transactions.open:
            self._reply(caller, wire.OUTCOME_PENDING, query.transaction_id)
        else:
            self._find_for(caller, query.transaction_id, partial(self._report, caller))

    def _report_operation(
        self, caller: Caller, operation_id: str, was_pending: bool, findings: Findings
    ) -> None:
        if decision := findings.by_operation.get(operation_id):
            self._report(caller, decision)
        elif was_pending or operation_id in self.operations.attempts:
            self._reply(caller, wire.OUTCOME_PENDING)
        else:
            # Not ABORTED, which is final: a request that is still on its way may commit the id.
            self._reply(caller, wire.OUTCOME_UNKNOWN)

    def _report(self, caller: Caller, ending: Ending) -> None:
        if isinstance(ending, Decision):
            response = self._reply(caller, wire.OUTCOME_COMMITTED, ending.transaction_id)
            response.results_json.extend(ending.results_json)
        else:
            outcome = wire.OUTCOME_ABORTED if is_abort(ending) else wire.OUTCOME_UNKNOWN
            self._reply(caller, outcome, ending.transaction_id).failure.CopyFrom(ending)

    def _reply(
        self, caller: Caller, outcome: wire.Outcome.ValueType, transaction_id: str = ""
    ) -> wire.GetOutcomeResponse:
        response = wire.GetOutcomeResponse(outcome=outcome, transaction_id=transaction_id)
        reply = wire.Reply(number=caller.number, get_outcome=response)
        self.effects.reply(
            caller, reply, Unfenced.LOGGED if outcome == wire.OUTCOME_COMMITTED else None
        )
        return reply.get_outcome


def unknown(transaction_id: str, cause: str) -> Failure:
    message = f"The outcome of transaction {transaction_id} is unknown: {cause}."
    failure = fail(reasons.REASON_OUTCOME_UNKNOWN, message)
    failure.transaction_id = transaction_id
    return failure


def in_use(transaction_id: str) -> Failure:
    return unknown(transaction_id, "an earlier request used this id, so ask GetOutcome")


def too_late(transaction_id: str) -> Failure:
    return limits.invalid(f"Transaction {transaction_id[:64]!r} is not open to work.").failure


def _no_commit(transaction_id: str, cause: str) -> Failure:
    failure = fail(reasons.REASON_INTERRUPTED, f"The transaction changed nothing: {cause}.")
    failure.transaction_id = transaction_id
    return failure
