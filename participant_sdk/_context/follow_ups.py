"""What a transaction leaves to be done once it has ended: callbacks here, and work elsewhere."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.logs import logger
from txcoord.v1.saga_pb2 import EnqueuedCall, FollowUps, SignalSagaRequest, StartSagaRequest
from txcoord.wire import limits
from txcoord.wire.failures import Failure, fail, reasons

TOO_OLD = "This needs a newer coordinator. Upgrade the daemons before the applications."

# Awaited with whether the transaction committed, if that becomes known.
Listener = Callable[[bool], Awaitable[None]]

# The savepoints that the running code is inside. The tasks that it starts are inside them too.
# Each has `is_open`, and the `follow_ups` that a rollback to it drops.
savepoints_variable: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar(
    "txcoord_savepoints", default=()
)


@dataclass(slots=True, eq=False)
class FollowUp:
    listener: Listener | None = None
    # For the coordinator, which gets it with the request to commit or with the branch's vote.
    work: EnqueuedCall | StartSagaRequest | SignalSagaRequest | None = None
    size_bytes: int = 0
    is_dropped: bool = False

    def tie_to_savepoints(self) -> "FollowUp":
        for savepoint in savepoints_variable.get():
            if savepoint.is_open:
                savepoint.follow_ups.append(self)
        return self


def check_room(follow_ups: Iterable[FollowUp], size_bytes: int) -> None:
    """The coordinator checks the whole transaction. This keeps one message within its limit."""
    sizes = [f.size_bytes for f in follow_ups if f.size_bytes and not f.is_dropped]
    if len(sizes) >= limits.MAX_FOLLOW_UPS or sum(sizes) + size_bytes > limits.MAX_VALUE_BYTES:
        raise InvalidRequest(
            f"A transaction may enqueue {limits.MAX_FOLLOW_UPS:,} calls and sagas, 1 MiB in all."
        )


def write(follow_ups: Iterable[FollowUp], message: FollowUps) -> None:
    for work in [f.work for f in follow_ups if not f.is_dropped]:
        if isinstance(work, EnqueuedCall):
            message.calls.append(work)
        elif isinstance(work, SignalSagaRequest):
            message.signals.append(work)
        elif work is not None:
            message.sagas.append(work)


def refusal_by_older(follow_ups: Iterable[FollowUp]) -> Failure | None:
    """A coordinator that does not know of such work would commit without it."""
    if any(f.work is not None and not f.is_dropped for f in follow_ups):
        return fail(reasons.REASON_INVALID_REQUEST, TOO_OLD)
    return None


async def announce(follow_ups: Iterable[FollowUp], transaction_id: str, committed: bool) -> None:
    """Tells the listeners in order. No error of theirs may pass for the transaction's."""
    for follow_up in follow_ups:
        if follow_up.listener is not None and not follow_up.is_dropped:
            try:
                await follow_up.listener(committed)
            except Exception:
                logger.exception("A callback failed after transaction %s.", transaction_id)


def warn_unheard(follow_ups: Iterable[FollowUp], transaction_id: str) -> None:
    if any(f.listener is not None and not f.is_dropped for f in follow_ups):
        message = "The outcome of transaction %s is unknown here, so its callbacks do not run."
        logger.warning(message, transaction_id)


async def call_on(
    loop: asyncio.AbstractEventLoop, context: contextvars.Context, callback: Callable[[], object]
) -> None:
    """Calls it on that loop, and awaits what it returns if that can be awaited."""

    async def call() -> None:
        if inspect.isawaitable(result := callback()):
            await result

    running = context.run(asyncio.run_coroutine_threadsafe, call(), loop)
    await asyncio.wait([waiting := asyncio.wrap_future(running)])
    if waiting.cancelled():
        raise RuntimeError("The callback was cancelled.")
    waiting.result()
