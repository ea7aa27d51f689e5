"""A limited number of places, and the line for them (rule 27).

A transaction's *rank* is how many branches it had before it asked. Each rank leaves one place for
every higher rank that has been seen. So a waiter of the highest rank always gets a place, and
pools cannot fill up with transactions that wait for each other's pools.
"""

import asyncio
import heapq
import threading
from itertools import count

MAX_RANK = 3
# In the microseconds that turns count. It is finite, so that new work cannot starve.
_HEAD_START = 1_000_000


def position(turn: int, rank: int) -> int:
    """Where a transaction stands in the line for a lock or a connection. The lowest is first."""
    return turn - _HEAD_START if rank else turn


class Places:
    def __init__(self, size: float) -> None:
        self._size = size
        # The highest rank seen, which is also how many places new work leaves free.
        self.kept = 0
        self._is_lending = False
        # Both by rank.
        self._taken = [0] * (MAX_RANK + 1)
        self._lines: list[list[tuple[float, int, asyncio.Future[None]]]] = [[] for _ in self._taken]
        self._arrivals = count()
        self.waiting = 0
        # Held from the look for room until the place is taken, as `try_take` is for any thread.
        self._taking = threading.Lock()

    @property
    def taken(self) -> int:
        return sum(self._taken)

    def try_take(self, rank: int = 0) -> int | None:
        """`take`, if that needs no wait."""
        with self._taking:
            if rank > self.kept:
                rank = self.kept = max(self.kept, int(min(rank, MAX_RANK, self._size / 2)))
            if self.waiting or not self._has_room(rank):
                return None
            self._taken[rank] += 1
            return rank

    async def take(self, order: float, rank: int = 0) -> int:
        """Waits behind those with a lower order. Returns what to pass to `leave`."""
        if (taken := self.try_take(rank)) is not None:
            return taken
        rank = min(rank, self.kept)
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._lines[rank], (order, next(self._arrivals), granted))
        self.waiting += 1
        self._admit()
        try:
            await granted
        except asyncio.CancelledError:
            if granted.cancelled():
                self.waiting -= 1
            else:
                self._taken[rank] -= 1
            self._admit()
            raise
        return rank

    def leave(self, rank: int = 0) -> None:
        self._taken[rank] -= 1
        if self.waiting:
            self._admit()

    def resize(self, size: float) -> None:
        self._size = size
        self._admit()

    def lend(self, is_lending: bool) -> None:
        """While true, any rank may have the places that are kept."""
        self._is_lending = is_lending
        self._admit()

    def squeeze_in(self) -> None:
        """Admits the first in line, though there is no room."""
        size, self._size = self._size, self.taken + 1
        self._admit()
        self._size = size

    def _has_room(self, rank: int) -> bool:
        kept, taken = self.kept, self._taken
        if self._is_lending or not kept:
            return sum(taken) + 1 <= self._size
        return all(
            sum(taken[: r + 1]) + 1 <= self._size - (kept - r) for r in range(rank, kept + 1)
        )

    def _admit(self) -> None:
        with self._taking:
            self._admit_in_order()

    def _admit_in_order(self) -> None:
        while True:
            firsts = []
            for rank, line in enumerate(self._lines):
                while line and line[0][2].cancelled():
                    heapq.heappop(line)
                if line and self._has_room(rank):
                    firsts.append((line[0][:2], rank))
            if not firsts:
                return
            _, rank = min(firsts)
            heapq.heappop(self._lines[rank])[2].set_result(None)
            self._taken[rank] += 1
            self.waiting -= 1
