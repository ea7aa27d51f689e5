"""What a method knows of how it was called, and of the saga that runs it."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from participant_sdk._base.values import codec
from txcoord.v1.participant_pb2 import StepContext

step_variable: ContextVar[StepContext | None] = ContextVar("txcoord_step", default=None)
# Whether the running code is an external method's, and so may have effects that nothing undoes.
external_variable: ContextVar[bool] = ContextVar("txcoord_external", default=False)


@dataclass(frozen=True)
class UndoneStep:
    """The step that a compensation undoes."""

    idempotency_key: str
    #: None unless it committed.
    result: Any
    #: False for an external step whose result stayed unknown: there may be nothing to undo.
    committed: bool


@dataclass(frozen=True)
class Step:
    """A step of a saga, or the compensation of one."""

    saga_id: str
    operation_id: str | None
    index: int
    #: The same on every attempt, and different for every other step and compensation.
    idempotency_key: str
    #: Those of the earlier steps, as plain JSON.
    results: list[Any]
    #: None unless this is a compensation.
    undoes: UndoneStep | None


def current_step() -> Step | None:
    """The step that the running method is, or None. The methods that it calls get None."""
    context = step_variable.get()
    if context is None:
        return None
    index = context.step
    results = [codec.decode_result(text, Any) for text in context.results_json[: index + 1]]
    undoes = None
    if context.undoes_key:
        committed = index < len(results)
        undoes = UndoneStep(context.undoes_key, results[index] if committed else None, committed)
    return Step(
        context.saga_id,
        context.operation_id or None,
        index,
        context.idempotency_key,
        results[:index],
        undoes,
    )
