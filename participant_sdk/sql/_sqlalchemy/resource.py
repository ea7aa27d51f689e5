"""SQLAlchemy: a PostgreSQL, MariaDB or MySQL database, through an engine, as a resource."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, cast

from sqlalchemy import Connection, Engine, SingletonThreadPool, StaticPool
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk.resource import Host, Inventory
from participant_sdk.sql._dialects.dialect import ISOLATION_LEVELS, Dialect
from participant_sdk.sql._dialects.mysql import Mysql
from participant_sdk.sql._dialects.postgresql import Postgresql
from participant_sdk.sql._drivers.engine import EnginePool
from participant_sdk.sql._resource.block import Block
from participant_sdk.sql._resource.resource import EitherBlock, SqlResource
from participant_sdk.sql._sqlalchemy.dbapi import GatedConnection
from participant_sdk.sql._sqlalchemy.engine import BlockConnection, hook, unfit_option
from participant_sdk.sql._sqlalchemy.open_engine import OpenEngine
from participant_sdk.sql._sqlalchemy.session import follow_sessions
from participant_sdk.sql._sqlalchemy.units import FIRST_MARK

# These pass on the warning that a commit has stopped waiting for its standby.
_POSTGRESQL_DRIVERS = ("asyncpg", "psycopg", "psycopg2")


class SQLAlchemy(SqlResource):
    """Inside a transaction, every session and connection of `engine` is part of it.

    Transactions take connections from a twin of the engine's pool, and txcoord keeps two more.
    `session_options` are keywords for `session()`. The timeout is in seconds.
    """

    def __init__(
        self,
        engine: Engine | AsyncEngine,
        *,
        isolation: str | None = None,
        lock_acquire_timeout: float = 5.0,
        session_class: type[Session] = Session,
        session_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(engine, Engine | AsyncEngine):
            raise TypeError(
                "SQLAlchemy takes an engine from create_engine() or create_async_engine(), "
                f"not {type(engine).__name__}."
            )
        self.engine = engine
        self._engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
        _check_engine(self._engine)
        url = engine.url.render_as_string(hide_password=False)
        super().__init__(url, isolation or _isolation_of(self._engine), lock_acquire_timeout)
        # Objects stay readable after their block, where they could not be loaded again.
        self._session_options = {"expire_on_commit": False, **(session_options or {})}
        if taken := {"bind", "binds", "twophase"}.intersection(self._session_options):
            raise ValueError(f"session_options cannot have {min(taken)}, which txcoord sets.")
        self._session_class = session_class
        self._open_engine: OpenEngine
        self._hooks = hook(self._engine)
        self._hooks.explain_closed = self._block
        follow_sessions()

    def connection(self) -> EitherBlock[Connection, AsyncConnection]:
        """The ambient transaction's Core connection: `async with` if the engine is async."""
        return EitherBlock(self._connection, self._async_connection)

    def session(self) -> EitherBlock[Session, AsyncSession]:
        """An ORM session in the ambient transaction, which keeps its work when its block ends."""
        return EitherBlock(self._session, self._async_session)

    def _new_dialect(self) -> Dialect:
        if self._engine.dialect.name == "postgresql":
            return Postgresql(after_begin=f";SAVEPOINT {FIRST_MARK}")
        return Mysql()

    def _new_pool(self) -> EnginePool:
        return EnginePool(self._engine)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        if isinstance(self.engine, AsyncEngine):
            raise TypeError("The engine is async, so use `async with`, in an `async def`.")
        with self._block().blocking() as block:
            connection = self._connect(block)
            yield connection
            connection.keep()

    def _connect(self, block: Block) -> BlockConnection:
        gated = GatedConnection(self._open_engine, block.transaction, block)
        return BlockConnection(self._engine, gated)

    @contextlib.asynccontextmanager
    async def _async_connection(self) -> AsyncIterator[AsyncConnection]:
        if not isinstance(self.engine, AsyncEngine):
            raise TypeError("The engine is not async, so use `with`, in a plain `def`.")
        async with self._block() as block:
            connection = await greenlet_spawn(self._connect, block)
            yield AsyncConnection(self.engine, connection)
            await greenlet_spawn(connection.keep)

    @contextlib.contextmanager
    def _session(self) -> Iterator[Session]:
        session = None
        try:
            with self._connection() as connection:
                session = self._session_class(connection, **self._session_options)
                yield session
                _keep(session)
        finally:
            if session is not None:
                session.close()

    @contextlib.asynccontextmanager
    async def _async_session(self) -> AsyncIterator[AsyncSession]:
        session = None
        try:
            async with self._async_connection() as connection:
                session = AsyncSession(
                    connection, sync_session_class=self._session_class, **self._session_options
                )
                yield session
                await session.run_sync(_keep)
        finally:
            if session is not None:
                await session.close()

    # The Resource protocol

    async def open(self, host: Host) -> None:
        await super().open(host)
        self._open_engine = OpenEngine(self._opened(), self._engine.dialect)
        self._hooks.open_engines.append(self._open_engine)
        self._hooks.explain_closed = self._block

    async def scan(self) -> Inventory:
        released = self._open_engine.released()
        inventory = await super().scan()
        self._open_engine.on_scan(inventory, released)
        return inventory

    async def prepare(self, transaction_id: str) -> bool:
        await self._open_engine.before_prepare(transaction_id)
        return await super().prepare(transaction_id)

    async def commit(self, transaction_ids: Sequence[str]) -> Mapping[str, bool]:
        answers = await super().commit(transaction_ids)
        for transaction_id in answers:
            self._open_engine.end(transaction_id)
        return answers

    async def rollback(self, transaction_id: str) -> None:
        self._open_engine.end(transaction_id)
        await super().rollback(transaction_id)

    async def close(self) -> None:
        if self._open is not None and not self._refused_opens:
            self._hooks.open_engines.remove(self._open_engine)
        await super().close()


def _keep(session: Session) -> None:
    cast(BlockConnection, session.bind).gated.check_block()
    # After a failed flush, the cause is a better error than the session's complaint about it.
    if not session.is_active:
        cause = getattr(session.get_transaction(), "_rollback_exception", None)
        raise TransactionAborted(
            AbortReason.APPLICATION_ERROR,
            "A flush failed, and the error was caught with no rollback(): "
            f"{getattr(cause, 'orig', cause)}",
            error_type=type(cause).__name__,
        )
    session.commit()


def _check_engine(engine: Engine) -> None:
    name, driver = engine.dialect.name, engine.dialect.driver
    if name not in ("postgresql", "mysql", "mariadb"):
        raise ValueError(f"txcoord works with PostgreSQL, MariaDB and MySQL, not {name}.")
    if name == "postgresql" and driver not in _POSTGRESQL_DRIVERS:
        raise ValueError(f"Use one of the drivers {', '.join(_POSTGRESQL_DRIVERS)}, not {driver}.")
    if isinstance(engine.pool, StaticPool | SingletonThreadPool):
        raise ValueError(
            f"{type(engine.pool).__name__} shares one connection, and each transaction needs its "
            "own. Leave out poolclass."
        )
    if refusal := unfit_option(engine.get_execution_options(), None):
        raise ValueError(refusal)


def _isolation_of(engine: Engine) -> str | None:
    """What was given to create_engine(), which a driver in autocommit no longer applies."""
    level = str(getattr(engine.dialect, "_on_connect_isolation_level", "")).replace("_", " ")
    return level if level.upper() in ISOLATION_LEVELS else None
