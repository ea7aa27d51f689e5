"""Checks calls and saga steps, and writes them into the wire's messages."""

import math
from collections.abc import Mapping
from typing import Any

from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.options import Call
from participant_sdk._base.saga_values import DECLARED, Command, Parallel, Query, Sleep, Wait
from participant_sdk._base.values import codec
from txcoord.v1.coordinator_pb2 import CallRequest, MethodCall
from txcoord.v1.saga_pb2 import EnqueuedCall, SagaFunction, SagaStep, SagaWait
from txcoord.wire import limits

_checked_names: set[tuple[str, str]] = set()


def check_timeout(timeout_s: float | None, *, is_saga: bool = False) -> None:
    max_s = limits.MAX_SAGA_TIMEOUT_S if is_saga else limits.MAX_TIMEOUT_S
    if timeout_s is not None and not (
        isinstance(timeout_s, int | float) and 0 < timeout_s <= max_s
    ):
        most = "30 days" if is_saga else "a day"
        raise InvalidRequest(f"timeout is in seconds, above 0 and up to {most}, not {timeout_s!r}.")


def duration_ms(seconds: float, what: str) -> int:
    if not (isinstance(seconds, int | float) and 0 <= seconds <= limits.MAX_DELAY_S):
        raise InvalidRequest(f"{what} is in seconds, from 0 up to 366 days, not {seconds!r:.64}.")
    return math.ceil(seconds * 1000)


def fill(
    message: MethodCall | CallRequest | SagaStep | SagaFunction | EnqueuedCall,
    call: Call,
    *,
    is_bound: bool = True,
) -> int:
    """Returns about how many bytes it added. An oversized request would end the whole stream."""
    if not isinstance(call, Call):
        raise InvalidRequest(f"Expected a Call, not {type(call).__name__}.")
    participant, method, arguments = call.participant, call.method, call.arguments
    if (participant, method) not in _checked_names:
        codec.check_name(participant, "participant name")
        codec.check_name(method, "method name")
        if len(_checked_names) < 1000:
            _checked_names.add((participant, method))
    if call.returns is not Any:
        codec.decoder(call.returns)
    if type(arguments) is not dict:
        if not isinstance(arguments, Mapping):
            raise InvalidRequest(
                f"Arguments go by name, in a dict, not {type(arguments).__name__}."
            )
        arguments = dict(arguments)
    text = (codec.encode_bound if is_bound else codec.encode)(arguments, "The arguments")
    message.participant = participant
    message.method = method
    message.arguments_json = text
    return len(text) if text.isascii() else len(text.encode())


def write_step(step: object) -> list[tuple[SagaStep, Any]]:
    """Its messages, of which only a group has several, each with the type of its result."""
    if isinstance(step, Sleep):
        return [(SagaStep(wait=SagaWait(duration_ms=duration_ms(step.seconds, "A sleep"))), Any)]
    if isinstance(step, Wait):
        codec.check_name(step.name, "signal's name")
        codec.decoder(step.returns)
        wait = SagaWait(signal=step.name)
        if step.timeout is not None:
            wait.duration_ms = duration_ms(step.timeout, "A wait's timeout")
        return [(SagaStep(wait=wait), step.returns)]
    if not isinstance(step, Parallel):
        return [_write_call(step)]
    if not 0 < len(step.steps) <= limits.MAX_STEPS:
        count = len(step.steps)
        raise InvalidRequest(f"A group has from 1 to {limits.MAX_STEPS} steps, not {count:,}.")
    group = [_write_call(member) for member in step.steps]
    for message, _ in group[1:]:
        message.with_previous = True
    return group


def _write_call(step: object) -> tuple[SagaStep, Any]:
    if isinstance(step, Call):
        step = Command(step.participant, step.method, step.arguments, returns=step.returns)
    if not isinstance(step, Query | Command):
        raise InvalidRequest(f"Expected a Call, a Query or a Command, not {type(step).__name__}.")
    check_timeout(step.timeout)
    message = SagaStep(timeout_ms=math.ceil((step.timeout or 0) * 1000))
    fill(message, Call(step.participant, step.method, step.arguments, step.returns))
    if isinstance(step, Query):
        message.query = True
    elif step.compensate is DECLARED:
        message.as_declared = True
    elif step.compensate is None:
        message.irreversible = True
    else:
        codec.check_name(step.compensate, "compensation's name")
        message.compensate = step.compensate
    return message, step.returns


def check_total(steps: list[SagaStep]) -> None:
    """An oversized message would end the whole stream."""
    if sum(len(step.arguments_json.encode()) for step in steps) > limits.MAX_VALUE_BYTES:
        raise InvalidRequest("The steps are over the limit of 1 MiB in all.")
