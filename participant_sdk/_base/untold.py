"""Transactions with news for the coordinator. Most end before it is due, and so send none."""

import asyncio
from typing import Protocol

from participant_sdk._base.threads import run_on

# News waits for one to two ticks. A replica's rescan leaves a prepared branch alone for far longer.
_TICK_S = 0.05


class Teller(Protocol):
    def tell(self) -> None: ...


class Untold:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Each with the tick during which it came.
        self.waiting: dict[Teller, int] = {}
        self._ticks = 0
        self._is_ticking = False
        self._is_in_use = False
        self._timer: asyncio.TimerHandle | None = None
        self._is_urgent = False

    def add(self, teller: Teller) -> None:
        """From any thread."""
        self.waiting.setdefault(teller, self._ticks)
        self._is_in_use = True
        if self._is_urgent:
            teller.tell()
        elif not self._is_ticking:
            run_on(self._loop, self._start)

    def hurry(self) -> None:
        """From now on nothing waits, as the stream is about to end."""
        self._is_urgent = True
        if self._timer is not None:
            self._timer.cancel()
        for teller in list(self.waiting):
            teller.tell()

    def _start(self) -> None:
        if not (self._is_ticking or self._is_urgent):
            self._is_ticking = True
            self._timer = self._loop.call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        for teller, tick in self.waiting.copy().items():
            if tick < self._ticks:
                teller.tell()
        self._ticks += 1
        # It ticks on while transactions keep coming, so that threads need not wake the loop.
        was_in_use, self._is_in_use = self._is_in_use, False
        if self.waiting or was_in_use:
            self._start()
