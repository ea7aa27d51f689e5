"""One transaction of a saga. The saga's changes ride in the log writes of that transaction."""

from collections.abc import Callable

from coordinator.core.base.records import Decision
from coordinator.core.base.settings import MAX_SAGA_BYTES, MAX_UNDO_RESULT_BYTES
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import Step
from coordinator.core.sagas.table import Table
from coordinator.core.transactions.transaction import CommitHook, Transaction
from txcoord.v1.coordinator_pb2 import MethodCall, TransactionOptions
from txcoord.v1.participant_pb2 import Invoke, StepContext
from txcoord.v1.saga_pb2 import SAGA_EVENT_KIND_COMMITTED
from txcoord.wire.failures import Failure, Refused, reasons

_MISSING = (reasons.REASON_UNKNOWN_METHOD, reasons.REASON_UNKNOWN_PARTICIPANT)


class Attempt(CommitHook):
    def __init__(
        self, saga: Saga, step: Step, table: Table, age: int, ended: Callable[["Attempt"], None]
    ) -> None:
        self.saga = saga
        self.step = step
        self._table = table
        self._ended = ended
        self.was_uncertain = step.uncertain
        self._was_sent = False
        # Its commit record holds the saga's end.
        self.is_last = False
        # Once it has ended: None if it committed.
        self.failure: Failure | None = None
        self.transaction_id = ""
        index, back = step.index, saga.is_compensating
        self.call = MethodCall(
            participant=step.participant,
            method=saga.method_of(step),
            arguments_json=step.arguments_json,
        )
        self.options = TransactionOptions(timeout_ms=step.timeout_ms, age=age)
        if step.query:
            self.options.context.read_only = True
        if saga.traceparent:
            self.options.context.traceparent = saga.traceparent
            self.options.context.tracestate = saga.tracestate
        # A compensation can tell by their number whether its step's result is known.
        known = saga.settled if not back else index if step.result_json is None else None
        self.context = StepContext(
            saga_id=saga.id,
            operation_id=saga.operation_id,
            step=index,
            idempotency_key=saga.key_of(index, back),
            results_json=saga.results_json(before=known),
            undoes_key=saga.key_of(index, False) if back else "",
        )

    def on_open(self, transaction: Transaction) -> None:
        self.transaction_id = transaction.id

    def check_nested_external(self) -> None:
        raise Refused(
            reasons.REASON_TRANSACTION_NOT_ALLOWED,
            "A saga step or an enqueued call that calls an external method must itself be "
            "declared external, and pass its idempotency key on.",
        )

    def before_external(self) -> None:
        self.saga.send_external(self.step, self._table.clock.elapsed_ms, self.transaction_id)
        self._table.save(self.saga)

    def on_invoke(self, invoke: Invoke) -> None:
        self._was_sent = True
        invoke.step.CopyFrom(self.context)

    def check_commit(self, decision: Decision) -> None:
        saga, [result_json] = self.saga, decision.results_json
        if saga.is_enqueued:
            return
        saga.check_result(result_json)
        # Sagas that were small when they were admitted must not grow without bound.
        is_final = saga.function is None and self.step.index + 1 == len(saga.steps)
        is_kept = not (saga.is_compensating or is_final)
        is_large = len(result_json) > MAX_UNDO_RESULT_BYTES
        if is_kept and is_large and self._table.size_bytes > 2 * MAX_SAGA_BYTES:
            raise Refused(
                reasons.REASON_OVERLOADED,
                "With their results, unfinished sagas are at the limit of "
                f"{2 * MAX_SAGA_BYTES >> 20} MiB.",
            )

    def on_commit(self, decision: Decision) -> None:
        saga, now_ms, by = self.saga, self._table.clock.elapsed_ms, self.transaction_id
        # The saga has the result, and nobody asks the transaction for it.
        [result_json], decision.results_json = decision.results_json, ()
        saga.advance(self.step, result_json, now_ms, SAGA_EVENT_KIND_COMMITTED, by)
        saga.unseen.append(by)
        saga.settle(now_ms, is_at_rest=False)
        self.is_last = saga.is_finished
        self._table.save(saga)

    def on_end(self, failure: Failure | None) -> None:
        self.failure = failure
        self._ended(self)

    def met_other_code(self, failure: Failure) -> bool:
        """Whether it failed because the deployed code does not fit the step (rule 25)."""
        if failure.reason == reasons.REASON_INVALID_REQUEST:
            # The first release marks a misfit only as declined.
            return failure.misfit or failure.declined
        if failure.reason == reasons.REASON_TRANSACTION_NOT_ALLOWED:
            return not self._was_sent
        return failure.reason in _MISSING
