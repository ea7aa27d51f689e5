"""Turns requests into sagas that have yet to start, and refuses those that are malformed."""

from collections.abc import Sequence

import msgspec

from coordinator.core.base.principals import Principal, out_of_reach, scoped
from coordinator.core.participants import methods
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import FUNCTION, Step, Wait
from coordinator.core.transactions.operations import fingerprint
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import CallContext, MethodCall
from txcoord.wire import limits


def saga(request: wire.StartSagaRequest, identity: str) -> Saga:
    limits.check_size(request.ByteSize(), "The saga")
    if request.timeout_ms > limits.MAX_SAGA_TIMEOUT_S * 1000:
        raise limits.invalid("The saga's timeout is over the limit of 30 days.")
    new = Saga("", [], identity=identity, timeout_ms=request.timeout_ms)
    if not request.HasField("function"):
        new.steps = _steps(request.steps, 0)
    elif request.steps:
        raise limits.invalid("A saga has either steps or a function.")
    else:
        new.function = _call(FUNCTION, request.function, "the function")
    if request.operation_id:
        limits.check_name(request.operation_id, "operation id")
        new.operation_id, new.fingerprint = request.operation_id, _fingerprint(new)
    trace(new, request)
    return new


def enqueued_call(request: wire.EnqueuedCall, identity: str) -> Saga:
    """Its `due_ms` is the delay, and its `sequence` a placeholder, until it starts."""
    step = _call(0, request, "an enqueued call")
    step.timeout_ms, step.due_ms = request.timeout_ms, _duration(request.delay_ms, "The delay")
    if request.order_key:
        limits.check_name(request.order_key, "order key")
    order_key = scoped(identity, request.order_key)
    new = Saga("", [step], identity=identity, sequence=1, order_key=order_key)
    trace(new, request)
    return new


def more_steps(old: Saga, messages: Sequence[wire.SagaStep]) -> list[Step]:
    """What its function asks for."""
    steps = _steps(messages, len(old.steps))
    if not all(step.with_previous for step in steps[1:]):
        raise limits.invalid("A function asks for one step or one group at a time.")
    if len(old.steps) + len(steps) > limits.MAX_FUNCTION_STEPS:
        raise limits.invalid(f"The saga is at the limit of {limits.MAX_FUNCTION_STEPS:,} steps.")
    texts = (
        s.participant
        + s.method
        + s.compensate
        + s.arguments_json
        + (s.wait.signal if s.wait else "")
        for s in (*old.steps, *steps, old.function)
        if s is not None
    )
    limits.check_size(len("".join(texts).encode()), "The arguments of the saga")
    return steps


def trace(new: Saga, source: wire.StartSagaRequest | wire.EnqueuedCall | CallContext) -> None:
    if source.traceparent:
        context = CallContext(traceparent=source.traceparent, tracestate=source.tracestate)
        methods.check_context(context)
        new.traceparent, new.tracestate = context.traceparent, context.tracestate


def check_reach(who: Principal, steps: Sequence[Step]) -> None:
    for step in steps if who.reach is not None else ():
        if step.participant not in ("", who.identity) and not who.reaches(step.participant):
            raise out_of_reach(who.identity, step.participant)


def _steps(messages: Sequence[wire.SagaStep], first: int) -> list[Step]:
    if not 0 < len(messages) <= limits.MAX_STEPS:
        raise limits.invalid(
            f"A saga has from 1 to {limits.MAX_STEPS} steps, not {len(messages):,}."
        )
    steps: list[Step] = []
    for index, message in enumerate(messages, first):
        step = _wait(index, message) if message.HasField("wait") else _step(index, message)
        if message.with_previous and (step.wait or not steps or steps[-1].wait):
            raise limits.invalid(f"Step {index} is in a group, and only calls can be in one.")
        steps.append(step)
    return steps


def _step(index: int, message: wire.SagaStep) -> Step:
    step = _call(index, message, f"step {index}")
    if message.compensate:
        limits.check_name(message.compensate, "compensation's name")
    elif not (message.irreversible or message.query or message.as_declared):
        raise limits.invalid(
            f"Step {index} ({step.participant}.{step.method}) does not say how it is undone. "
            "Set compensate, irreversible, query or as_declared."
        )
    step.compensate, step.query = message.compensate, message.query
    step.as_declared, step.with_previous = message.as_declared, message.with_previous
    step.timeout_ms = message.timeout_ms
    return step


def _wait(index: int, message: wire.SagaStep) -> Step:
    wait = message.wait
    if message.participant or message.method:
        raise limits.invalid(f"Step {index} is both a call and a wait.")
    if wait.signal:
        limits.check_name(wait.signal, "signal's name")
    elif not wait.HasField("duration_ms"):
        raise limits.invalid(f"Step {index} waits for neither a signal nor a time.")
    has_end = wait.HasField("duration_ms")
    duration_ms = _duration(wait.duration_ms, f"The wait of step {index}") if has_end else None
    return Step(index, "", "", "", wait=Wait(wait.signal, duration_ms))


def _call(
    index: int, message: wire.SagaStep | wire.SagaFunction | wire.EnqueuedCall, what: str
) -> Step:
    limits.check_name(message.participant, "participant name")
    limits.check_name(message.method, "method name")
    arguments_json = message.arguments_json
    methods.check_arguments(arguments_json)
    if arguments_json and not arguments_json.lstrip().startswith("{"):
        raise limits.invalid(f"The arguments of {what} must be a JSON object.")
    return Step(index, message.participant, message.method, arguments_json)


def _duration(duration_ms: int, what: str) -> int:
    if duration_ms > limits.MAX_DELAY_S * 1000:
        raise limits.invalid(f"{what} is over the limit of 366 days.")
    return duration_ms


def _fingerprint(new: Saga) -> str:
    steps = [new.function] if new.function else new.steps
    calls = [
        MethodCall(participant=s.participant, method=s.method, arguments_json=s.arguments_json)
        for s in steps
    ]
    # Logs hold the fingerprints of plain lists, so those have no more than the first two fields.
    shapes = [
        (s.compensate, s.query, s.as_declared, s.with_previous, s.wait and s.wait.signal)
        if s.as_declared or s.with_previous or s.wait or new.function
        else (s.compensate, s.query)
        for s in steps
    ]
    return fingerprint(calls, msgspec.json.encode(shapes).decode())
