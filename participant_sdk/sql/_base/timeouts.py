"""Timeouts that share one timer. A branch needs three, and hardly any of them ever fires."""

import asyncio
import math
from typing import Any, Self, cast


class Timeouts:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.running: dict[Timeout, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = math.inf
        self._is_closed = False

    def after(self, delay_s: float) -> "Timeout":
        """`asyncio.timeout`, for a plain `with`."""
        timeout = Timeout(self)
        self.set(timeout, self._loop.time() + delay_s)
        return timeout

    def set(self, timeout: "Timeout", due_s: float) -> None:
        self.running[timeout] = due_s
        if due_s < self._timer_s:
            self._wake_at(due_s)

    def _wake_at(self, due_s: float) -> None:
        self._stop()
        self._timer, self._timer_s = self._loop.call_at(due_s, self._sweep), due_s

    def _sweep(self) -> None:
        now_s = max(self._timer_s, self._loop.time())
        self._stop()
        for timeout in [t for t, due_s in self.running.items() if due_s <= now_s]:
            del self.running[timeout]
            timeout.fire()
        if self.running:
            self._wake_at(min(self.running.values()))

    def drop(self, timeout: "Timeout") -> None:
        self.running.pop(timeout, None)
        if self._is_closed:
            self.close()

    def close(self) -> None:
        """Those that are running still fire."""
        self._is_closed = True
        if not self.running:
            self._stop()

    def _stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_s = None, math.inf


class Timeout:
    __slots__ = ("_all", "_cancelling", "_has_fired", "_task")

    def __init__(self, timeouts: Timeouts) -> None:
        self._all = timeouts
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._cancelling = self._task.cancelling()
        self._has_fired = False

    def end_soon(self) -> None:
        if self in self._all.running:
            self._all.set(self, 0)

    def fire(self) -> None:
        self._has_fired = True
        self._task.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._all.drop(self)
        is_only_cause = self._has_fired and self._task.uncancel() <= self._cancelling
        if is_only_cause and kind is asyncio.CancelledError:
            raise TimeoutError from error
