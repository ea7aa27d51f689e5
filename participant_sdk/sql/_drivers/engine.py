"""The driver for a SQLAlchemy engine, sync or async."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy import Engine, event, exc
from sqlalchemy.pool import QueuePool
from sqlalchemy.pool.base import ResetStyle
from sqlalchemy.util import await_only, greenlet_spawn

from participant_sdk._context.loop_thread import at_once
from participant_sdk.sql._base.connection import (
    ON_BEGIN,
    SET_UP,
    SetUpStatement,
    note_asyncpg_warnings,
)
from participant_sdk.sql._dialects import mysql_session, postgresql_session
from participant_sdk.sql._drivers.dbapi import DbapiConnection, DbapiPool
from participant_sdk.sql._drivers.recording import recording_dbapi

T = TypeVar("T")

# In a connection's `info`: whether the application's own set-up left it in autocommit.
AUTOCOMMITS = "txcoord_autocommits"
_IS_POOLED = "txcoord_is_pooled"
_RECORDING = "txcoord_recording"
_CHECKOUT = "txcoord_checkout"


def _size_of(engine: Engine) -> float:
    pool = engine.pool
    if isinstance(pool, QueuePool) and pool._max_overflow >= 0:
        return pool.size() + pool._max_overflow
    return math.inf


class EnginePool(DbapiPool):
    """A twin of the engine's pool, so that nothing of ours reaches its other users."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(_size_of(engine))
        self.dialect = engine.dialect
        self.is_blocking = not engine.dialect.is_async
        self._pool = engine.pool.recreate()
        # Each comes back idle, and with MariaDB's completion_type a rollback would begin anew.
        self._pool._reset_on_return = ResetStyle.reset_none
        event.listen(self._pool, "connect", self._before_set_up, insert=True)
        event.listen(self._pool, "connect", self._after_set_up)
        if self._pool.dispatch.checkout:
            event.listen(self._pool, "checkout", self._before_checkout, insert=True)
            event.listen(self._pool, "checkout", self._after_checkout)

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
        is_pooled = record.info[_IS_POOLED]
        recording.enter_context(
            recording_dbapi(dbapi, self.dialect.driver, statements, is_pooled=is_pooled)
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

    def call(self, function: Callable[[], T]) -> Coroutine[Any, Any, T]:
        return (super().call if self.is_blocking else greenlet_spawn)(function)

    def _start(self, function: Callable[[], T], executor: ThreadPoolExecutor) -> asyncio.Future[T]:
        if self.dialect.is_async:
            return self.loop.create_task(greenlet_spawn(function))
        return super()._start(function, executor)

    def _check_out(self) -> "EngineConnection":
        try:
            return EngineConnection(self._pool.connect(), self)
        except exc.DBAPIError as error:
            raise error.orig or error from None

    def acquire_idle(self) -> "EngineConnection | None":
        has_idle = isinstance(self._pool, QueuePool) and self._pool.checkedin()
        return self._check_out() if has_idle and self.is_blocking else None

    @property
    def takes_back_at_once(self) -> bool:
        """A full pool closes what comes back, and the application's events may run statements."""
        pool = self._pool
        has_room = isinstance(pool, QueuePool) and pool.checkedin() < pool.size()
        return has_room and self.is_blocking and not (pool.dispatch.checkin or pool.dispatch.reset)

    def _dispose(self) -> None:
        self._pool.dispose()


class EngineConnection(DbapiConnection):
    """On an async engine, the methods that block run in a greenlet."""

    _pool: EnginePool

    def __init__(self, pooled: Any, pool: EnginePool) -> None:
        super().__init__(pooled.dbapi_connection, pooled.info["txcoord"], pool)
        self.pooled = pooled
        self._dialect = pool.dialect
        if self._dialect.is_async:
            self.in_use = contextlib.nullcontext()
        self.driver = pooled.driver_connection
        self._asyncpg = self.driver if self._dialect.driver == "asyncpg" else None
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
        return int(self._asyncpg.get_server_pid()) if self._asyncpg else super().server_pid

    def reported(self, setting: str) -> str:
        if self._asyncpg is not None:
            return str(getattr(self._asyncpg.get_settings(), setting))
        return super().reported(setting)

    async def run(self, sql: str) -> object:
        # The adapter prepares all that it is given, which takes one statement at a time.
        return await (self._asyncpg.execute if self._asyncpg else super().run)(sql)

    def _finished(self, result: Any) -> object:
        return await_only(result) if self._dialect.is_async else result

    def is_lost(self, error: BaseException) -> bool:
        if self._asyncpg is not None:
            return bool(self._asyncpg.is_closed())
        is_drivers = isinstance(error, self._dialect.loaded_dbapi.Error)
        return is_drivers and self._dialect.is_disconnect(error, self._dbapi, None)  # type: ignore[arg-type]

    def sever(self) -> None:
        if self._asyncpg is not None:
            self._asyncpg.terminate()

    @property
    def _is_blocking(self) -> bool:
        return self._pool.is_blocking

    @property
    def _goes_back_at_once(self) -> bool:
        return self._pool.takes_back_at_once

    def _put_back(self) -> None:
        self.pooled.close()

    def _close(self) -> None:
        self.pooled.invalidate()


class _NewConnection(EngineConnection):
    """A connection inside the pool's connect event, where even its coroutines block."""

    async def call(self, function: Callable[[], T]) -> T:
        return function()

    async def run(self, sql: str) -> object:
        return await_only(self._asyncpg.execute(sql)) if self._asyncpg else self.execute(sql)

    def note_warnings(self) -> None:
        if self._asyncpg is not None:
            note_asyncpg_warnings(self.notes, self._asyncpg)
        else:
            super().note_warnings()
