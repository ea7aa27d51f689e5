"""The driver for a SQLAlchemy engine, sync or async."""

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy import Engine, event, exc
from sqlalchemy.pool.base import ResetStyle
from sqlalchemy.util import await_only, greenlet_spawn

from participant_sdk._context.loop_thread import at_once
from participant_sdk.sql._base.connection import (
    ON_BEGIN,
    SET_UP,
    UNREPLICATED,
    Rows,
    SetUpStatement,
    note_asyncpg_warnings,
    note_warning,
)
from participant_sdk.sql._dialects import mysql_session, postgresql_session
from participant_sdk.sql._drivers.recording import recording_dbapi

T = TypeVar("T")

# Threads start only when needed, and a connection needs one at most.
_MAX_THREADS = 1_000
_CLOSE_S = 2.0
_COM_RESET_CONNECTION = 31
# In a connection's `info`: whether the application's own set-up left it in autocommit.
AUTOCOMMITS = "txcoord_autocommits"
_IS_POOLED = "txcoord_is_pooled"
_RECORDING = "txcoord_recording"
_CHECKOUT = "txcoord_checkout"


class EnginePool:
    """A twin of the engine's pool, so that nothing of ours reaches its other users."""

    def __init__(self, engine: Engine) -> None:
        self.dialect = engine.dialect
        self._pool = engine.pool.recreate()
        # Each comes back idle, and with MariaDB's completion_type a rollback would begin anew.
        self._pool._reset_on_return = ResetStyle.reset_none
        event.listen(self._pool, "connect", self._before_set_up, insert=True)
        event.listen(self._pool, "connect", self._after_set_up)
        if self._pool.dispatch.checkout:
            event.listen(self._pool, "checkout", self._before_checkout, insert=True)
            event.listen(self._pool, "checkout", self._after_checkout)
        self._loop = asyncio.get_running_loop()
        # Those who wait for a connection must not hold up those who have one.
        self._waiting = ThreadPoolExecutor(32, "txcoord-sql-pool")
        self._working = ThreadPoolExecutor(_MAX_THREADS, "txcoord-sql")
        self._chores: set[asyncio.Future[Any]] = set()
        self.is_closed = False

    def _before_set_up(self, dbapi: Any, record: Any) -> None:
        notes: dict[str, Any] = {}
        record.info["txcoord"] = notes
        connection, is_pooled = _NewConnection(record, self), False
        if self.dialect.name == "postgresql":
            is_pooled = at_once(postgresql_session.is_pooled(connection))
            dbapi.rollback()
        else:
            connection.execute("SET completion_type = 0")
        record.info[_IS_POOLED] = is_pooled
        notes[SET_UP] = self._record(dbapi, record)

    def _record(self, dbapi: Any, record: Any) -> list[SetUpStatement]:
        statements: list[SetUpStatement] = []
        recording = record.info[_RECORDING] = contextlib.ExitStack()
        recording.enter_context(
            recording_dbapi(dbapi, self.dialect, statements, is_pooled=record.info[_IS_POOLED])
        )
        return statements

    def _after_set_up(self, dbapi: Any, record: Any) -> None:
        """Before the checkout events, since what they set is for one transaction only."""
        record.info.pop(_RECORDING).close()
        getter = getattr(record.driver_connection, "get_autocommit", None)
        record.info[AUTOCOMMITS] = getter() if getter else dbapi.autocommit
        # Keeps what the events have set.
        dbapi.commit()
        self.dialect.set_isolation_level(dbapi, "AUTOCOMMIT")
        connection = _NewConnection(record, self)
        if self.dialect.name == "postgresql":
            connection.note_warnings()
            at_once(postgresql_session.session_of(connection))
        else:
            at_once(mysql_session.session_of(connection))

    def _before_checkout(self, dbapi: Any, record: Any, _: object) -> None:
        if record.info[_IS_POOLED]:
            record.info[_CHECKOUT] = self._record(dbapi, record)

    def _after_checkout(self, dbapi: Any, record: Any, _: object) -> None:
        if record.info[_IS_POOLED]:
            record.info.pop(_RECORDING).close()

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

    async def acquire(self) -> "EngineConnection":
        is_wanted = True

        def check_out() -> EngineConnection | None:
            return EngineConnection(self._pool.connect(), self) if is_wanted else None

        def give_back(done: asyncio.Future[EngineConnection | None]) -> None:
            if not done.cancelled() and done.exception() is None and (connection := done.result()):
                self.put_away(connection.check_in)

        checking_out = self.spawn(check_out, self._waiting)
        try:
            connection = await asyncio.shield(checking_out)
        except asyncio.CancelledError:
            is_wanted = False
            checking_out.add_done_callback(give_back)
            raise
        except exc.DBAPIError as error:
            raise error.orig or error from None
        if connection is None:
            raise RuntimeError("The connection was given up while it was still awaited.")
        return connection

    async def close(self) -> None:
        self.is_closed = True
        if self._chores:
            await asyncio.wait(self._chores, timeout=_CLOSE_S)
        await asyncio.wait([self.put_away(self._pool.dispose)], timeout=_CLOSE_S)


class EngineConnection:
    """Methods that are not coroutines block, so they run in a thread or a greenlet."""

    def __init__(self, pooled: Any, pool: EnginePool) -> None:
        self.pooled = pooled
        self._pool = pool
        self._dialect = pool.dialect
        # A thread goes on with its statement when the task that waited for it is cancelled.
        self.in_use = contextlib.nullcontext() if self._dialect.is_async else threading.RLock()
        self._dbapi = pooled.dbapi_connection
        self._driver = pooled.driver_connection
        self._asyncpg = self._driver if self._dialect.driver == "asyncpg" else None
        self.notes: dict[Any, Any] = pooled.info["txcoord"]
        statements = pooled.info.get(_CHECKOUT)
        self.notes[ON_BEGIN] = statements and functools.partial(self._repeat, statements)

    async def _repeat(self, statements: list[SetUpStatement]) -> None:
        def repeat() -> None:
            with self.in_use:
                for statement in statements:
                    at_once(statement.repeat())

        await self.call(repeat)

    @property
    def server_pid(self) -> int:
        return int(
            self._driver.get_server_pid() if self._asyncpg else self._driver.info.backend_pid
        )

    def reported(self, setting: str) -> str:
        if self._asyncpg is not None:
            return str(getattr(self._asyncpg.get_settings(), setting))
        return str(self._driver.info.parameter_status(setting))

    def execute(self, sql: str) -> tuple[str, Rows]:
        with self.in_use, contextlib.closing(self._dbapi.cursor()) as cursor:
            cursor.execute(sql)
            tag = getattr(cursor, "statusmessage", "")
            return tag, cursor.fetchall() if cursor.description else []

    async def call(self, function: Callable[[], T]) -> T:
        return await self._pool.call(function)

    async def run(self, sql: str) -> object:
        if self._asyncpg is not None:
            # The adapter prepares all that it is given, which takes one statement at a time.
            return await self._asyncpg.execute(sql)
        return await self.call(lambda: self.execute(sql))

    async def rows(self, sql: str) -> Rows:
        return (await self.call(lambda: self.execute(sql)))[1]

    async def reset(self) -> None:
        def reset() -> None:
            # PyMySQL and asyncmy have no public method for it.
            wait = await_only if self._dialect.is_async else lambda result: result
            with self.in_use:
                wait(self._driver._execute_command(_COM_RESET_CONNECTION, b""))
                wait(self._driver._read_ok_packet())

        await self.call(reset)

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

    async def release(self) -> None:
        self._pool.put_away(self.check_in)

    def discard(self) -> None:
        def invalidate() -> None:
            with self.in_use:
                self.pooled.invalidate()

        self._pool.put_away(invalidate)


class _NewConnection(EngineConnection):
    """A connection inside the pool's connect event, where even its coroutines block."""

    async def call(self, function: Callable[[], T]) -> T:
        return function()

    async def run(self, sql: str) -> object:
        return await_only(self._asyncpg.execute(sql)) if self._asyncpg else self.execute(sql)

    def note_warnings(self) -> None:
        notes = self.notes
        if self._asyncpg is not None:
            note_asyncpg_warnings(notes, self._asyncpg)
        elif self._dialect.driver == "psycopg":
            self._driver.add_notice_handler(lambda notice: note_warning(notes, notice.source_file))
        else:
            self._driver.notices = _Psycopg2Notices(notes)


class _Psycopg2Notices(list[str]):
    """psycopg2 gives only the text of a warning, which may be in any language."""

    def __init__(self, notes: dict[Any, Any]) -> None:
        self._notes = notes

    def append(self, text: str) -> None:
        is_certain = "wait for synchronous replication" in text
        self._notes[UNREPLICATED] = is_certain or self._notes.get(UNREPLICATED, False)
        self[:] = [*self[-49:], text]
