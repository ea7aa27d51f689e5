"""Runs fewer transactions of one kind at a time, while that kind keeps deadlocking (rule 27).

The rest wait here, where they hold nothing. A kind is one function, or one list of methods. It has
a *window* only from a deadlock until a crowd, or very many in a row, have run without one.
"""

import asyncio
from collections.abc import Hashable

from participant_sdk._base.errors import Overloaded
from participant_sdk._base.places import Places

_FIRST_WIDTH = 32.0
_OPEN_WIDTH = 64.0
# A deadlock halves the window, and 14 other attempts double it. Rarer deadlocks leave it open.
_GROWTH = 1.05
_CALM_ATTEMPTS = 10_000
# Those inside may wait for something slow that the others do not need (rule 20).
_STALL_S = 0.25
_MAX_WINDOWS = 1_000


class Window:
    def __init__(self) -> None:
        self.width = _FIRST_WIDTH
        self.places = Places(self.width)
        self.has_moved = False
        self.calm_attempts = 0
        self._timer: asyncio.TimerHandle | None = None

    def scale(self, factor: float) -> None:
        self.width = max(1.0, self.width * factor)
        self.places.resize(self.width)

    def watch(self) -> None:
        if self._timer is None:
            self.has_moved = False
            self._timer = asyncio.get_running_loop().call_later(_STALL_S, self._check)

    def unwatch(self) -> None:
        if self._timer is not None and not self.places.waiting:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        self._timer = None
        if not self.has_moved:
            self.places.squeeze_in()
        if self.places.waiting:
            self.watch()


class Pacing:
    """While `windows` is empty, there is no need to call `enter` or `leave`."""

    def __init__(self) -> None:
        self.windows: dict[Hashable, Window] = {}

    def note_deadlock(self, kind: Hashable) -> None:
        if window := self.windows.get(kind):
            window.scale(0.5)
            window.calm_attempts = 0
        elif len(self.windows) < _MAX_WINDOWS:
            self.windows[kind] = Window()

    async def enter(self, kind: Hashable, began_s: float, deadline_s: float) -> Window | None:
        """Waits until an attempt may start. The oldest goes first, so a retry keeps its place."""
        if (window := self.windows.get(kind)) is None:
            return None
        window.watch()
        try:
            async with asyncio.timeout_at(deadline_s):
                await window.places.take(began_s)
        except TimeoutError:
            raise Overloaded(
                "Transactions like this one keep deadlocking, so they take turns, and its turn did "
                f"not come within {deadline_s - began_s:.1f} s. Take keys in one order."
            ) from None
        finally:
            window.unwatch()
        return window

    def leave(self, kind: Hashable, entered: Window | None) -> None:
        if entered is not None:
            entered.has_moved = True
            entered.places.leave()
        if window := self.windows.get(kind):
            # A few at a time prove nothing of a crowd, such as the one that follows a pause.
            if window.places.waiting or window.width < _FIRST_WIDTH:
                window.scale(_GROWTH)
            window.calm_attempts += 1
            is_open = window.width >= _OPEN_WIDTH or window.calm_attempts >= _CALM_ATTEMPTS
            if is_open and not window.places.waiting:
                del self.windows[kind]
