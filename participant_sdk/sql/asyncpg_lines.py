"""Lines on asyncpg.

asyncpg's own pool resets each connection in a round trip and a task, and lets a newcomer pass those
who wait. One-shots that take connections out of order can deadlock across databases.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import asyncpg

from participant_sdk.sql.lines import Rows, note_asyncpg_warnings

if TYPE_CHECKING:
    Driver = asyncpg.Connection[asyncpg.Record]
else:
    Driver = asyncpg.Connection

# A firewall may have forgotten a connection that was idle for longer.
_MAX_IDLE_S = 240.0


class AsyncpgPool:
    def __init__(self, connect: Callable[[], Awaitable[Driver]], size: int) -> None:
        self._connect = connect
        self._places = asyncio.Semaphore(size)
        self._idle: list[tuple[float, AsyncpgLine]] = []
        self._is_closed = False

    async def acquire(self) -> "AsyncpgLine":
        await self._places.acquire()
        try:
            while self._idle and self._idle[0][0] < time.monotonic() - _MAX_IDLE_S:
                self._idle.pop(0)[1].driver.terminate()
            return self._idle.pop()[1] if self._idle else AsyncpgLine(await self._connect(), self)
        except BaseException:
            self._places.release()
            raise

    def take_back(self, line: "AsyncpgLine", *, is_usable: bool) -> None:
        if is_usable and not self._is_closed:
            self._idle.append((time.monotonic(), line))
        else:
            line.driver.terminate()
        self._places.release()

    async def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[1].driver.terminate()


class AsyncpgLine:
    def __init__(self, driver: Driver, pool: AsyncpgPool) -> None:
        self.driver = driver
        self.notes: dict[Any, Any] = {}
        self._pool = pool
        note_asyncpg_warnings(self.notes, driver)

    async def run(self, sql: str) -> str:
        return await self.driver.execute(sql)

    async def rows(self, sql: str) -> Rows:
        return [tuple(record) for record in await self.driver.fetch(sql)]

    def is_lost(self, error: BaseException) -> bool:
        return self.driver.is_closed()

    def sever(self) -> None:
        self.driver.terminate()

    async def release(self, *, reset: bool) -> None:
        is_usable = False
        try:
            with contextlib.suppress(Exception):
                if reset:
                    await self.driver.execute(
                        f"RESET SESSION AUTHORIZATION;RESET ROLE;{self.driver.get_reset_query()}"
                    )
                is_usable = True
        finally:
            self._pool.take_back(self, is_usable=is_usable)

    def discard(self) -> None:
        self._pool.take_back(self, is_usable=False)
