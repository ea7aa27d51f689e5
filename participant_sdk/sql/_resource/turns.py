"""Has exclusive branches take turns, once they have been seen to conflict.

They run serializable, so none loses an update. But of those that meet on a row only one commits,
and their retries would meet again. Those that do not meet must not wait for each other.
"""

import asyncio

# So the more of them conflict, the longer they take turns.
_TURNS_PER_CONFLICT = 16
_MAX_TURNS_OWED = 1_000


class Turns:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._owed = 0
        self.holder: str | None = None
        self.waiters: list[str] = []

    async def take(self, transaction_id: str) -> None:
        if not self._owed or self.holder == transaction_id:
            return
        self.waiters.append(transaction_id)
        try:
            await self._lock.acquire()
        finally:
            self.waiters.remove(transaction_id)
        self._owed = max(0, self._owed - 1)
        self.holder = transaction_id

    def note_conflict(self) -> None:
        self._owed = min(self._owed + _TURNS_PER_CONFLICT, _MAX_TURNS_OWED)

    def leave(self, transaction_id: str) -> None:
        if self.holder == transaction_id:
            self.holder = None
            self._lock.release()
