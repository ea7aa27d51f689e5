"""Lines on a SQLAlchemy engine, sync or async."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy import Engine, exc
from sqlalchemy.util import greenlet_spawn

from participant_sdk.sql.lines import Rows, note_asyncpg_warnings, note_warning

T = TypeVar("T")

# Threads start only when needed, and a connection needs one at most.
_MAX_THREADS = 1_000
_CLOSE_S = 2.0


class EnginePool:
    """A twin of the engine's pool, so that nothing of ours reaches its other users."""

    def __init__(self, engine: Engine) -> None:
        self.dialect = engine.dialect
        self._pool = engine.pool.recreate()
        self._loop = asyncio.get_running_loop()
        # Those who wait for a connection must not hold up those who have one.
        self._waiting = ThreadPoolExecutor(32, "txcoord-sql-pool")
        self._working = ThreadPoolExecutor(_MAX_THREADS, "txcoord-sql")
        self._chores: set[asyncio.Future[Any]] = set()
        self.is_closed = False

    async def call(self, function: Callable[[], T]) -> T:
        if self.dialect.is_async:
            return await greenlet_spawn(function)
        return await self._loop.run_in_executor(self._working, function)

    def spawn(self, function: Callable[[], T], executor: ThreadPoolExecutor) -> asyncio.Future[T]:
        """Like `call`, but it runs to its end whether or not anyone waits."""
        chore: asyncio.Future[T]
        if self.dialect.is_async:
            chore = self._loop.create_task(greenlet_spawn(function))
        else:
            # As in a task, the pool's events see the caller's context, such as its tenant.
            chore = self._loop.run_in_executor(executor, contextvars.copy_context().run, function)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore

    def put_away(self, function: Callable[[], object]) -> asyncio.Future[None]:
        def run() -> None:
            with contextlib.suppress(Exception):
                function()

        return self.spawn(run, self._working)

    async def acquire(self) -> "EngineLine":
        is_wanted = True

        def check_out() -> EngineLine | None:
            return EngineLine(self._pool.connect(), self) if is_wanted else None

        def give_back(done: asyncio.Future[EngineLine | None]) -> None:
            if not done.cancelled() and done.exception() is None and (line := done.result()):
                self.put_away(line.check_in)

        checking_out = self.spawn(check_out, self._waiting)
        try:
            line = await asyncio.shield(checking_out)
        except asyncio.CancelledError:
            is_wanted = False
            checking_out.add_done_callback(give_back)
            raise
        except exc.DBAPIError as error:
            raise error.orig or error from None
        if line is None:
            raise RuntimeError("The connection was given up while it was still awaited.")
        return line

    async def close(self) -> None:
        self.is_closed = True
        if self._chores:
            await asyncio.wait(self._chores, timeout=_CLOSE_S)
        await asyncio.wait([self.put_away(self._pool.dispose)], timeout=_CLOSE_S)


class EngineLine:
    """Methods that are not coroutines block, so they run in a thread or a greenlet."""

    def __init__(self, pooled: Any, pool: EnginePool) -> None:
        self.pooled = pooled
        self._pool = pool
        self._dialect = pool.dialect
        # A thread goes on with its statement when the task that waited for it is cancelled.
        self.in_use = contextlib.nullcontext() if self._dialect.is_async else threading.RLock()
        self._dbapi = pooled.dbapi_connection
        self._asyncpg = pooled.driver_connection if self._dialect.driver == "asyncpg" else None
        if "txcoord" not in pooled.info:
            try:
                # Keeps what the pool's events have set.
                self._dbapi.commit()
                self._dialect.set_isolation_level(self._dbapi, "AUTOCOMMIT")
            except BaseException:
                pooled.invalidate()
                raise
            notes = pooled.info.setdefault("txcoord", {})
            if self._asyncpg is not None:
                note_asyncpg_warnings(notes, self._asyncpg)
            elif self._dialect.driver == "psycopg":
                pooled.driver_connection.add_notice_handler(
                    lambda notice: note_warning(notes, notice.source_file)
                )
        self.notes: dict[Any, Any] = pooled.info["txcoord"]

    def execute(self, sql: str) -> tuple[str, Rows]:
        with self.in_use, contextlib.closing(self._dbapi.cursor()) as cursor:
            cursor.execute(sql)
            if self._dialect.driver == "psycopg":
                # The async adapter hides the cursor that knows of several results.
                results = getattr(cursor, "_cursor", cursor)
                if ";" in sql:
                    while results.nextset():
                        pass
                    return results.statusmessage, []
            tag = getattr(cursor, "statusmessage", "")
            return tag, cursor.fetchall() if cursor.description else []

    async def run(self, sql: str) -> str:
        if self._asyncpg is not None:
            # The adapter prepares all that it is given, which takes one statement at a time.
            return str(await self._asyncpg.execute(sql))
        return (await self._pool.call(lambda: self.execute(sql)))[0]

    async def rows(self, sql: str) -> Rows:
        return (await self._pool.call(lambda: self.execute(sql)))[1]

    def is_lost(self, error: BaseException) -> bool:
        if self._asyncpg is not None:
            return bool(self._asyncpg.is_closed())
        is_drivers = isinstance(error, self._dialect.loaded_dbapi.Error)
        return is_drivers and self._dialect.is_disconnect(error, self._dbapi, None)  # type: ignore[arg-type]

    def sever(self) -> None:
        if self._asyncpg is not None:
            self._asyncpg.terminate()

    def check_in(self) -> None:
        with self.in_use:
            if self._pool.is_closed:
                self.pooled.invalidate()
            else:
                self.pooled.close()

    async def release(self, *, reset: bool) -> None:
        if reset:
            # Only a new connection has just what the pool's events set.
            self.discard()
        else:
            self._pool.put_away(self.check_in)

    def discard(self) -> None:
        def invalidate() -> None:
            with self.in_use:
                self.pooled.invalidate()

        self._pool.put_away(invalidate)
