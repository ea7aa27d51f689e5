"""The pieces of a saga. They are stored by position, so add fields only at the end."""

from msgspec import Struct

from coordinator.core.base.settings import MAX_SAGA_FAILURES_KEPT
from txcoord.v1 import saga_pb2 as wire

# The index of a saga's function, which is retried and parked as a step is.
FUNCTION = -1
_FAILURES = (wire.SAGA_EVENT_KIND_FAILED, wire.SAGA_EVENT_KIND_UNKNOWN)


class Error(Struct, array_like=True, frozen=True, gc=False):
    step: int
    reason: str
    message: str
    error_type: str = ""

    def to_wire(self) -> wire.SagaError:
        return wire.SagaError(
            step=self.step, reason=self.reason, error_type=self.error_type, message=self.message
        )


class Event(Struct, array_like=True, omit_defaults=True, gc=False):
    kind: int
    after_ms: int
    transaction_id: str = ""
    compensation: bool = False
    result_json: str = ""
    error: Error | None = None
    attempts: int = 1


class Wait(Struct, array_like=True, omit_defaults=True, gc=False):
    # Empty for a sleep.
    signal: str
    duration_ms: int | None
    began_ms: int | None = None
    # None for a wait without end.
    ends_ms: int | None = None


class Signal(Struct, array_like=True, gc=False):
    name: str
    # None once a wait has taken it.
    value_json: str | None
    # What is needed to know a repeat, which outlasts the value.
    signal_id: str
    digest: str


class Step(Struct, array_like=True, omit_defaults=True, eq=False, gc=False):
    """A call or a wait, and how far it has come."""

    index: int
    participant: str
    method: str
    arguments_json: str
    # Empty for a query, and for a step that cannot be undone.
    compensate: str = ""
    # Set once it has happened.
    result_json: str | None = None
    events: list[Event] = []
    # As its participant declared, if it was attached.
    external: bool = False
    query: bool = False
    with_previous: bool = False
    wait: Wait | None = None
    timeout_ms: int = 0
    # It is external, has no result, and may have had its effect.
    uncertain: bool = False
    # In a row, at the step or at its compensation.
    failures: int = 0
    # No attempt is made before this time.
    due_ms: int = 0
    # Set once it has failed for good.
    error: Error | None = None
    # The deployed code does not fit it.
    parked: bool = False
    # Its method has yet to say how it is undone.
    as_declared: bool = False

    @property
    def has_ended(self) -> bool:
        return self.result_json is not None or self.error is not None

    @property
    def is_irreversible(self) -> bool:
        return not (self.compensate or self.query or self.wait or self.as_declared)

    @property
    def needs_undoing(self) -> bool:
        return bool(self.compensate) and (self.result_json is not None or self.uncertain)

    @property
    def last_error(self) -> Error | None:
        return self.events[-1].error if self.failures and self.events else None

    def note(self, event: Event) -> None:
        events = self.events
        if event.transaction_id and events and events[-1].transaction_id == event.transaction_id:
            # What was written before an external call, which may be folded into earlier attempts.
            events[-1].attempts -= 1
            events[-1].transaction_id = ""
            if not events[-1].attempts:
                events.pop()
        if event.error is not None:
            alike = (event.kind, event.compensation, event.error)
            if events and (events[-1].kind, events[-1].compensation, events[-1].error) == alike:
                event.attempts += events.pop().attempts
            failures = [i for i, earlier in enumerate(events) if earlier.kind in _FAILURES]
            if len(failures) >= MAX_SAGA_FAILURES_KEPT:
                del events[failures[0]]
        events.append(event)

    def fill(self, message: wire.SagaStep) -> None:
        if self.wait is not None:
            message.wait.signal = self.wait.signal
            if self.wait.duration_ms is not None:
                message.wait.duration_ms = self.wait.duration_ms
            return
        message.participant, message.method = self.participant, self.method
        message.arguments_json = self.arguments_json
        message.timeout_ms, message.with_previous = self.timeout_ms, self.with_previous
        if self.compensate:
            message.compensate = self.compensate
        elif self.query:
            message.query = True
        elif self.as_declared:
            message.as_declared = True
        else:
            message.irreversible = True
