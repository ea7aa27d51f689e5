"""What all blocking DB-API drivers share: their calls run in threads."""

import abc
import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

from participant_sdk._base.threads import run_on
from participant_sdk.sql._base.connection import UNREPLICATED, Notes, Rows, note_warning
from participant_sdk.sql._drivers.workers import Workers

T = TypeVar("T")

# Threads start only when needed, and a connection needs one at most.
_MAX_THREADS = 1_000
_CLOSE_S = 2.0
_COM_RESET_CONNECTION = 31
# libpq's PGRES_COMMAND_OK and PGRES_TUPLES_OK.
_SUCCESSES = (1, 2)


class DbapiPool(abc.ABC):
    is_blocking = True

    def __init__(self, size: float) -> None:
        self.size = size
        self.loop = asyncio.get_running_loop()
        # Those who wait for a connection must not hold up those who have one.
        self._waiting = ThreadPoolExecutor(32, "txcoord-sql-pool")
        self._working = ThreadPoolExecutor(_MAX_THREADS, "txcoord-sql")
        self._workers = Workers()
        self._chores: set[asyncio.Future[Any]] = set()
        self.is_closed = False

    @abc.abstractmethod
    def _check_out(self) -> "DbapiConnection": ...

    @abc.abstractmethod
    def acquire_idle(self) -> "DbapiConnection | None": ...

    @abc.abstractmethod
    def _dispose(self) -> None:
        """Closes the idle connections."""

    async def call(self, function: Callable[[], T]) -> T:
        if asyncio._get_running_loop() is None:
            return function()
        return await self._workers.call(function)

    def spawn(self, function: Callable[[], T], executor: ThreadPoolExecutor) -> asyncio.Future[T]:
        """Like `call`, but it runs to its end whether or not anyone waits."""
        chore = self._start(function, executor)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore

    def _start(self, function: Callable[[], T], executor: ThreadPoolExecutor) -> asyncio.Future[T]:
        # As in a task, the pool's events see the caller's context, such as its tenant.
        return self.loop.run_in_executor(executor, contextvars.copy_context().run, function)

    def put_away(self, function: Callable[[], object]) -> asyncio.Future[None]:
        def run() -> None:
            with contextlib.suppress(Exception):
                function()

        return self.spawn(run, self._working)

    async def acquire(self) -> "DbapiConnection":
        is_wanted = True

        def check_out() -> DbapiConnection | None:
            return self._check_out() if is_wanted else None

        def give_back(done: asyncio.Future[DbapiConnection | None]) -> None:
            if not done.cancelled() and done.exception() is None and (connection := done.result()):
                self.put_away(connection.check_in)

        checking_out = self.spawn(check_out, self._waiting)
        try:
            connection = await asyncio.shield(checking_out)
        except asyncio.CancelledError:
            is_wanted = False
            checking_out.add_done_callback(give_back)
            raise
        if connection is None:
            raise RuntimeError("The connection was given up while it was still awaited.")
        return connection

    async def close(self) -> None:
        self.is_closed = True
        self._workers.close()
        if self._chores:
            await asyncio.wait(self._chores, timeout=_CLOSE_S)
        await asyncio.wait([self.put_away(self._dispose)], timeout=_CLOSE_S)


class DbapiConnection(abc.ABC):
    """Methods that are not coroutines block."""

    def __init__(self, dbapi: Any, notes: Notes, pool: DbapiPool) -> None:
        self._dbapi = self.driver = dbapi
        self.notes = notes
        self._pool = pool
        # A thread goes on with its statement when the task that waited for it is cancelled.
        self.in_use: contextlib.AbstractContextManager[object] = threading.RLock()

    @abc.abstractmethod
    def is_lost(self, error: BaseException) -> bool: ...

    @abc.abstractmethod
    def _put_back(self) -> None: ...

    @abc.abstractmethod
    def _close(self) -> None: ...

    @property
    def server_pid(self) -> int:
        return int(self.driver.info.backend_pid)

    def reported(self, setting: str) -> str:
        return str(self.driver.info.parameter_status(setting))

    def note_warnings(self) -> None:
        """On PostgreSQL, once for each connection."""
        notes = self.notes
        if hasattr(self.driver, "add_notice_handler"):
            self.driver.add_notice_handler(lambda notice: note_warning(notes, notice.source_file))
        else:
            self.driver.notices = _Psycopg2Notices(notes)

    def execute(self, sql: str) -> Rows:
        with self.in_use, contextlib.closing(self._dbapi.cursor()) as cursor:
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def call(self, function: Callable[[], T]) -> Awaitable[T]:
        return self._pool.call(function)

    async def run(self, sql: str) -> object:
        # psycopg must see a rollback, after which it drops its prepared statements.
        if hasattr(self.driver, "pgconn") and "ROLLBACK" not in sql and self._is_blocking:
            await self.call(lambda: self._run_in_libpq(sql))
            return None
        return await self.call(lambda: self.execute(sql))

    @property
    def _is_blocking(self) -> bool:
        return True

    def _run_in_libpq(self, sql: str) -> None:
        """psycopg's cursor would take the GIL again and again, for each statement's result."""
        with self.in_use, self.driver.lock:
            encoding = self.driver.info.encoding
            result = self.driver.pgconn.exec_(sql.encode(encoding))
        if result.status not in _SUCCESSES:
            self._raise_from_libpq(result, encoding)

    def _raise_from_libpq(self, result: Any, encoding: str) -> NoReturn:
        from psycopg import errors, pq

        if self.driver.closed and not result.error_field(pq.DiagnosticField.SQLSTATE):
            raise errors.OperationalError(result.error_message.decode(encoding, "replace").strip())
        raise errors.error_from_result(result, encoding)

    async def rows(self, sql: str) -> Rows:
        return await self.call(lambda: self.execute(sql))

    async def reset(self) -> None:
        await self.call(self._reset)

    def _reset(self) -> None:
        # PyMySQL and asyncmy have no public method for it.
        with self.in_use:
            self._finished(self.driver._execute_command(_COM_RESET_CONNECTION, b""))
            self._finished(self.driver._read_ok_packet())

    def _finished(self, result: Any) -> object:
        """Where the driver's own methods are async, waits for what one of them returned."""
        return result

    def sever(self) -> None:  # noqa: B027
        """A thread that waits in the driver cannot be stopped."""

    def check_in(self) -> None:
        with self.in_use:
            self._close() if self._pool.is_closed else self._put_back()

    @property
    def _goes_back_at_once(self) -> bool:
        """Whether putting it back cannot block."""
        return True

    async def release(self) -> None:
        if self._goes_back_at_once and not self._pool.is_closed:
            self._put_back()
        else:
            self._pool.put_away(self.check_in)

    def discard(self) -> None:
        def close() -> None:
            with self.in_use:
                self._close()

        run_on(self._pool.loop, self._pool.put_away, close)


class _Psycopg2Notices(list[str]):
    """psycopg2 gives only the text of a warning, which may be in any language."""

    def __init__(self, notes: dict[Any, Any]) -> None:
        self._notes = notes

    def append(self, text: str) -> None:
        is_certain = "wait for synchronous replication" in text
        self._notes[UNREPLICATED] = is_certain or self._notes.get(UNREPLICATED, False)
        self[:] = [*self[-49:], text]
