"""The core's view of time: monotonic seconds, the log's elapsed time, and its one timer."""

import math


class Clock:
    def __init__(self, now_s: float, elapsed_ms: int) -> None:
        self.now_s = now_s
        self.wake_s = math.inf
        self._origin_s = now_s - elapsed_ms / 1000
        self._last_age = 0

    @property
    def elapsed_ms(self) -> int:
        """How long coordinators have run on this log. Stamps and retention count this."""
        return round((self.now_s - self._origin_s) * 1000)

    def next_age(self) -> int:
        """Rises with each call, so a larger age means a younger transaction."""
        self._last_age = max(self._last_age + 1, int((self.now_s - self._origin_s) * 1e6))
        return self._last_age

    def wake_at(self, time_s: float) -> None:
        if time_s < self.wake_s:
            self.wake_s = time_s

    def is_due(self, time_s: float) -> bool:
        """For sweeps: a time that has not come yet sets the timer again."""
        if time_s <= self.now_s:
            return True
        self.wake_at(time_s)
        return False
