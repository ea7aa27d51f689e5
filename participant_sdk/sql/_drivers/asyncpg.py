"""The driver for asyncpg.

asyncpg's own pool resets each connection in a round trip and a task, and lets a newcomer pass those
who wait. One-shots that take connections out of order can deadlock across databases.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import asyncpg

from participant_sdk.sql._base.connection import SET_UP, Rows, note_asyncpg_warnings
from participant_sdk.sql._dialects.postgresql_session import is_pooled
from participant_sdk.sql._drivers.recording import recording_asyncpg

if TYPE_CHECKING:
    Driver = asyncpg.Connection[asyncpg.Record]
else:
    Driver = asyncpg.Connection

# A firewall may have forgotten a connection that was idle for longer.
_MAX_IDLE_S = 240.0


class AsyncpgPool:
    is_blocking = False

    def __init__(
        self,
        connect: Callable[[], Awaitable[Driver]],
        size: int,
        init: Callable[[Driver], Awaitable[object]] | None = None,
    ) -> None:
        self._connect = connect
        self._init = init
        self.size: float = size
        self._places = asyncio.Semaphore(size)
        self._idle: list[tuple[float, AsyncpgConnection]] = []
        self._is_closed = False

    async def acquire(self) -> "AsyncpgConnection":
        await self._places.acquire()
        try:
            while self._idle and self._idle[0][0] < time.monotonic() - _MAX_IDLE_S:
                self._idle.pop(0)[1].driver.terminate()
            return self._idle.pop()[1] if self._idle else await self._new_connection()
        except BaseException:
            self._places.release()
            raise

    def acquire_idle(self) -> None:
        """Even then it has a line to keep."""

    async def _new_connection(self) -> "AsyncpgConnection":
        connection = AsyncpgConnection(await self._connect(), self)
        if self._init is None:
            return connection
        try:
            # What it sets must not stay on a pooler's session, which others share.
            shield = connection.driver.transaction() if await is_pooled(connection) else None
            if shield is not None:
                await shield.start()
            with recording_asyncpg(connection.driver, connection.notes.setdefault(SET_UP, [])):
                await self._init(connection.driver)
            if shield is not None:
                await shield.rollback()
            # The driver reports each statement in a callback.
            await asyncio.sleep(0)
        except BaseException:
            connection.driver.terminate()
            raise
        return connection

    def take_back(self, connection: "AsyncpgConnection", *, is_usable: bool) -> None:
        if is_usable and not self._is_closed:
            self._idle.append((time.monotonic(), connection))
        else:
            connection.driver.terminate()
        self._places.release()

    async def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[1].driver.terminate()


class AsyncpgConnection:
    def __init__(self, driver: Driver, pool: AsyncpgPool) -> None:
        self.driver = driver
        self.notes: dict[Any, Any] = {}
        self._pool = pool
        note_asyncpg_warnings(self.notes, driver)

    @property
    def server_pid(self) -> int:
        return self.driver.get_server_pid()

    def reported(self, setting: str) -> str:
        return str(getattr(self.driver.get_settings(), setting))

    def run(self, sql: str) -> Coroutine[Any, Any, str]:
        return self.driver.execute(sql)

    async def rows(self, sql: str) -> Rows:
        return [tuple(record) for record in await self.driver.fetch(sql)]

    def is_lost(self, error: BaseException) -> bool:
        return self.driver.is_closed()

    def sever(self) -> None:
        self.driver.terminate()

    async def reset(self) -> None:
        raise TypeError("PostgreSQL has no command that resets a session.")

    async def release(self) -> None:
        self._pool.take_back(self, is_usable=True)

    def discard(self) -> None:
        self._pool.take_back(self, is_usable=False)
