"""What a transaction leaves to be done once it has ended: callbacks here, and work elsewhere."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from participant_sdk._base.logs import logger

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
    is_dropped: bool = False

    def tie_to_savepoints(self) -> "FollowUp":
        for savepoint in savepoints_variable.get():
            if savepoint.is_open:
                savepoint.follow_ups.append(self)
        return self


async def announce(follow_ups: Iterable[FollowUp], transaction_id: str, committed: bool) -> None:
    """Tells the listeners in order. No error of theirs may pass for the transaction's."""
    for follow_up in follow_ups:
        if follow_up.listener is not None and not follow_up.is_dropped:
            try:
                await follow_up.listener(committed)
            except Exception:
                logger.exception("A callback failed after transaction %s.", transaction_id)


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
