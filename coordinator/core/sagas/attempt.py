"""One transaction of a saga. The saga's changes ride in the log writes of that transaction."""

from collections.abc import Callable

from coordinator.core.base.records import Decision
from coordinator.core.base.settings import MAX_SAGA_BYTES, MAX_UNDO_RESULT_BYTES
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.table import Table
from coordinator.core.transactions.transaction import CommitHook, Transaction
from txcoord.v1.coordinator_pb2 import MethodCall, TransactionOptions
from txcoord.v1.participant_pb2 import Invoke, StepContext
from txcoord.wire.failures import Failure, Refused, reasons


class Attempt(CommitHook):
    def __init__(
        self, saga: Saga, table: Table, age: int, ended: Callable[["Attempt"], None]
    ) -> None:
        self.saga = saga
        self._table = table
        self._ended = ended
        self.was_uncertain = saga.uncertain
        # Once it has ended: None if it committed.
        self.failure: Failure | None = None
        self.transaction_id = ""
        # An operator's changes, which wait until the attempt is over.
        self.interruptions: list[Callable[[], None]] = []
        step, index, back = saga.step, saga.index, saga.is_compensating
        self.operation_id = saga.operation_id_of(index, back)
        self.call = MethodCall(
            participant=step.participant, method=saga.method, arguments_json=step.arguments_json
        )
        self.options = TransactionOptions(timeout_ms=step.timeout_ms, age=age)
        if step.query:
            self.options.context.read_only = True
        self.step = StepContext(
            saga_id=saga.id,
            operation_id=saga.operation_id,
            step=index,
            idempotency_key=saga.key_of(index, back),
            results_json=saga.results_json,
            undoes_key=saga.key_of(index, False) if back else "",
        )

    def on_open(self, transaction: Transaction) -> None:
        self.transaction_id = transaction.id

    def check_nested_external(self) -> None:
        raise Refused(
            reasons.REASON_TRANSACTION_NOT_ALLOWED,
            "A saga step that calls an external method must itself be declared external, "
            "and pass its idempotency key on.",
        )

    def before_external(self) -> None:
        self.saga.send_external(self._table.clock.elapsed_ms, self.transaction_id)
        self._table.save(self.saga)

    def on_invoke(self, invoke: Invoke) -> None:
        invoke.step.CopyFrom(self.step)

    def check_commit(self, decision: Decision) -> None:
        saga, [result_json] = self.saga, decision.results_json
        saga.check_result(result_json)
        # Sagas that were small when they were admitted must not grow without bound.
        is_kept = not saga.is_compensating and saga.index + 1 < len(saga.steps)
        is_large = len(result_json) > MAX_UNDO_RESULT_BYTES
        if is_kept and is_large and self._table.size_bytes > 2 * MAX_SAGA_BYTES:
            raise Refused(
                reasons.REASON_OVERLOADED,
                "With their results, unfinished sagas are at the limit of "
                f"{2 * MAX_SAGA_BYTES >> 20} MiB.",
            )

    def on_commit(self, decision: Decision) -> None:
        self.saga.advance(
            decision.results_json[0], self._table.clock.elapsed_ms, self.transaction_id
        )
        self._table.save(self.saga)

    def on_end(self, failure: Failure | None) -> None:
        self.failure = failure
        self._ended(self)
