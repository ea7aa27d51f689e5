"""A lock that any thread can take while it is free, and that is waited for on the event loop."""

import asyncio
import threading

from participant_sdk._base.threads import run_on


class Turn:
    __slots__ = ("_held", "_loop", "_waiters")

    def __init__(self) -> None:
        self._held = threading.Lock()
        self._waiters: list[asyncio.Event] = []
        self._loop: asyncio.AbstractEventLoop

    def try_take(self) -> bool:
        return not self._waiters and self._held.acquire(blocking=False)

    async def take(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters.append(waiter := asyncio.Event())
        try:
            while not (self._waiters[0] is waiter and self._held.acquire(blocking=False)):
                await waiter.wait()
                waiter.clear()
        finally:
            self._waiters.remove(waiter)
            self._wake()

    def release(self) -> None:
        self._held.release()
        if self._waiters:
            run_on(self._loop, self._wake)

    def _wake(self) -> None:
        if self._waiters:
            self._waiters[0].set()
