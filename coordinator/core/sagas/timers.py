"""Many timers on the core's one. A tick costs only as much as what is due."""

import heapq
from collections.abc import Callable
from itertools import count

from coordinator.core.base.clock import Clock


class Timers:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._numbers = count()
        self._by_key: dict[object, int] = {}
        self._by_number: dict[int, tuple[object, Callable[[], None]]] = {}
        # Also holds cancelled timers, which then refer to nothing.
        self._heap: list[tuple[float, int]] = []

    def set(self, key: object, delay_s: float, then: Callable[[], None]) -> None:
        """Replaces the key's timer."""
        self.cancel(key)
        number = self._by_key[key] = next(self._numbers)
        self._by_number[number] = (key, then)
        time_s = self._clock.now_s + delay_s
        heapq.heappush(self._heap, (time_s, number))
        self._clock.wake_at(time_s)

    def cancel(self, key: object) -> None:
        if (number := self._by_key.pop(key, None)) is None:
            return
        del self._by_number[number]
        if len(self._heap) > 2 * len(self._by_number) + 1_000:
            self._heap = [timer for timer in self._heap if timer[1] in self._by_number]
            heapq.heapify(self._heap)

    def sweep(self) -> None:
        while self._heap:
            time_s, number = self._heap[0]
            if number in self._by_number and not self._clock.is_due(time_s):
                return
            heapq.heappop(self._heap)
            if timer := self._by_number.pop(number, None):
                key, then = timer
                del self._by_key[key]
                then()
