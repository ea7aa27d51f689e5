"""Moves the clock of sagas and enqueued calls on, and leaves that of transactions alone."""

import asyncio

from coordinator.runtime.engine import Engine

_POLL_S = 0.002


async def skip(engine: Engine, seconds: float, patience_s: float) -> None:
    """From one timer to the next, so that a sleep which begins on the way is skipped too."""
    await _come_to_rest(engine, patience_s)
    while seconds > 0 and (epoch := engine.serving()):
        wake_s = epoch.core.next_saga_wake_s()
        leap_s = seconds if wake_s is None else min(seconds, max(wake_s, _POLL_S))
        epoch.step(epoch.core.skip_saga_time, leap_s)
        seconds -= leap_s
        await _come_to_rest(engine, patience_s)


async def _come_to_rest(engine: Engine, patience_s: float) -> None:
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + patience_s
    while loop.time() < deadline_s:
        await asyncio.sleep(_POLL_S)
        if (epoch := engine.serving()) is None or epoch.core.sagas_at_rest:
            return
