"""One transaction of a saga. The saga's changes ride in the log writes of that transaction."""

from collections.abc import Callable

from coordinator.core.clock import Clock
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.table import Table
from coordinator.core.settings import MAX_SAGA_BYTES, MAX_UNDO_RESULT_BYTES
from txcoord.v1.coordinator_pb2 import MethodCall, TransactionOptions
from txcoord.v1.participant_pb2 import StepContext
from txcoord.wire.failures import Refused, reasons


class Attempt:
    """A `Rider`."""

    def __init__(self, saga: Saga, clock: Clock, table: Table, age: int) -> None:
        self.saga = saga
        self._clock = clock
        self._table = table
        self.was_uncertain = saga.uncertain
        self.has_advanced = False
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

    def before_external(self) -> None:
        self.saga.send_external(self._clock.elapsed_ms, self.transaction_id)
        self._table.save(self.saga)

    def before_commit(self, result_json: str) -> None:
        self.saga.check_result(result_json)
        self._check_room(result_json)
        self.has_advanced = True
        self.saga.advance(result_json, self._clock.elapsed_ms, self.transaction_id)
        self._table.save(self.saga)

    def _check_room(self, result_json: str) -> None:
        """Sagas that were small when they were admitted must not grow without bound."""
        saga = self.saga
        is_kept = not saga.is_compensating and saga.index + 1 < len(saga.steps)
        is_large = len(result_json) > MAX_UNDO_RESULT_BYTES
        if is_kept and is_large and self._table.size_bytes > 2 * MAX_SAGA_BYTES:
            raise Refused(
                reasons.REASON_OVERLOADED,
                "With their results, unfinished sagas are at the limit of "
                f"{2 * MAX_SAGA_BYTES >> 20} MiB.",
            )
