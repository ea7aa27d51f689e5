"""The plain values of sagas: the steps that go in, and the reports that come out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Final

from participant_sdk._base.options import Call
from participant_sdk._base.values import codec
from txcoord.v1 import saga_pb2 as wire


class Declared(Enum):
    """Stands for a `compensate=` that was left out."""

    DECLARED = "as the method declares"


DECLARED: Final = Declared.DECLARED


@dataclass(slots=True)
class Query:
    """A step that runs read-only, so there is nothing to undo. `timeout` is for each attempt."""

    participant: str
    method: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    returns: Any = field(default=Any, kw_only=True)
    timeout: float | None = field(default=None, kw_only=True)


@dataclass(slots=True)
class Command:
    """A step that changes something. `timeout` is for each attempt.

    `compensate` names the participant's method that undoes it, which gets the same arguments.
    None says that it cannot be undone: once it commits, the saga only goes forward. Left out,
    it is what the method declares.
    """

    participant: str
    method: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    compensate: str | Declared | None = field(default=DECLARED, kw_only=True)
    returns: Any = field(default=Any, kw_only=True)
    timeout: float | None = field(default=None, kw_only=True)


@dataclass(slots=True)
class Wait:
    """A step whose result is the value of a signal. If `timeout` passes, the saga turns back."""

    name: str
    timeout: float | None = field(default=None, kw_only=True)
    returns: Any = field(default=Any, kw_only=True)


@dataclass(slots=True)
class Sleep:
    """A step that ends after that long, through any restart."""

    seconds: float


@dataclass(slots=True, init=False)
class Parallel:
    """Steps that run side by side. Each has an index and a result of its own."""

    steps: tuple[Call | Command | Query, ...]

    def __init__(self, *steps: Call | Command | Query) -> None:
        self.steps = steps


ListedStep = Call | Command | Query | Wait | Sleep | Parallel


class SagaStatus(Enum):
    """Only COMPLETED and COMPENSATED are final. The values are the wire's."""

    RUNNING = 1
    COMPENSATING = 2
    STUCK = 3
    PAUSED = 4
    COMPLETED = 5
    COMPENSATED = 6


class SagaEventKind(Enum):
    """How an attempt ended, or that an operator marked its step as done."""

    COMMITTED = 1
    FAILED = 2
    UNKNOWN = 3
    MARKED_DONE = 4
    #: A wait got its signal, or a sleep ended.
    WOKE = 40


@dataclass(frozen=True)
class SagaFailure:
    """Why an attempt failed, or why a saga turned back."""

    step: int
    #: The name of an AbortReason or of a refusal, or SAGA_TIMEOUT, WAIT_TIMEOUT or CANCELLED.
    reason: str
    message: str
    error_type: str | None


@dataclass(frozen=True)
class SagaEvent:
    """One attempt at a step or its compensation, or several in a row that failed alike."""

    kind: SagaEventKind
    step: int
    compensation: bool
    attempts: int
    #: Since the saga started.
    after_s: float
    transaction_id: str | None
    result: Any
    error: SagaFailure | None


@dataclass(frozen=True)
class SagaReport:
    """How a saga stands, and what it has done so far."""

    status: SagaStatus
    #: By step, as plain JSON. None for one that has no result.
    results: list[Any]
    history: list[SagaEvent]
    #: Why it turned back, if it has.
    cause: SagaFailure | None
    #: What keeps it from going on, if anything.
    obstacle: str | None
    #: It is STUCK because the deployed code does not fit it.
    parked: bool = False
    #: The signal that it waits for, if any.
    waits_for: str | None = None


def read_report(saga: wire.Saga) -> SagaReport:
    results = [codec.decode_result(text, Any) for text in saga.results_json]
    return SagaReport(
        SagaStatus(saga.status),
        results,
        [_read_event(event, results) for event in saga.history],
        _read_failure(saga.cause),
        saga.next.obstacle or None,
        saga.parked,
        saga.next.wait.signal or None,
    )


def _read_event(event: wire.SagaEvent, results: list[Any]) -> SagaEvent:
    error = _read_failure(event.error)
    if error or event.compensation or event.step >= len(results):
        result = codec.decode_result(event.result_json or "null", Any)
    else:
        result = results[event.step]
    return SagaEvent(
        SagaEventKind(event.kind),
        event.step,
        event.compensation,
        event.attempts,
        event.after_ms / 1000,
        event.transaction_id or None,
        result,
        error,
    )


def _read_failure(error: wire.SagaError) -> SagaFailure | None:
    if not error.reason:
        return None
    return SagaFailure(error.step, error.reason, error.message, error.error_type or None)
