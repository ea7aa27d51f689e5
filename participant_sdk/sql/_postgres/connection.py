"""What `Postgres.connection()` gives: asyncpg's interface, with every statement gated."""

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import asyncpg
from asyncpg.transaction import ISOLATION_LEVELS

from participant_sdk._context import loop_thread
from participant_sdk._context.follow_ups import savepoints_variable
from participant_sdk.sql._base.statements import Statement
from participant_sdk.sql._drivers.asyncpg import AsyncpgConnection
from participant_sdk.sql._resource.block import CONTINUATION, Block

T = TypeVar("T")

_COPY_IN = Statement(writes=True)
_savepoint_numbers = itertools.count(1)
# What may be called on a connection or a prepared statement without running the user's SQL.
_PLAIN = frozenset(
    {
        *("get_server_pid", "get_server_version", "get_settings", "is_closed", "is_in_transaction"),
        *("get_attributes", "get_name", "get_parameters", "get_query", "get_statusmsg"),
    }
)


async def _gated(
    block: Block, statement: Statement, call: Callable[..., Awaitable[T]], /, *args: Any, **kw: Any
) -> T:
    block.start(statement)
    try:
        result = await call(*args, **kw)
    except BaseException as error:
        block.finish(statement, error)
        raise
    block.finish(statement)
    return result


class Connection:
    """Has the query methods of `asyncpg.Connection`. It works until its block ends."""

    __slots__ = ("_block", "_driver")

    def __init__(self, block: Block) -> None:
        self._block = block
        self._driver = cast(AsyncpgConnection, block.connection).driver

    def _query(
        self, call: Callable[..., Awaitable[T]], query: str, args: Any, options: Any
    ) -> Coroutine[Any, Any, T]:
        return _gated(self._block, self._block.read(query), call, query, *args, **options)

    async def execute(self, query: str, *args: Any, **options: Any) -> str:
        return await self._query(self._driver.execute, query, args, options)

    async def executemany(self, command: str, args: Any, **options: Any) -> None:
        await self._query(self._driver.executemany, command, [args], options)

    async def fetch(self, query: str, *args: Any, **options: Any) -> list[asyncpg.Record]:
        return await self._query(self._driver.fetch, query, args, options)

    async def fetchmany(self, query: str, args: Any, **options: Any) -> list[asyncpg.Record]:
        return await self._query(self._driver.fetchmany, query, [args], options)

    async def fetchrow(self, query: str, *args: Any, **options: Any) -> asyncpg.Record | None:
        return await self._query(self._driver.fetchrow, query, args, options)

    async def fetchval(self, query: str, *args: Any, **options: Any) -> Any:
        return await self._query(self._driver.fetchval, query, args, options)

    async def copy_from_query(self, query: str, *args: Any, **options: Any) -> str:
        return await self._query(self._driver.copy_from_query, query, args, options)

    async def copy_from_table(self, table_name: str, **options: Any) -> str:
        copy = self._driver.copy_from_table
        return await _gated(self._block, CONTINUATION, copy, table_name, **options)

    async def copy_to_table(self, table_name: str, **options: Any) -> str:
        copy = self._driver.copy_to_table
        return await _gated(self._block, _COPY_IN, copy, table_name, **options)

    async def copy_records_to_table(self, table_name: str, **options: Any) -> str:
        copy = self._driver.copy_records_to_table
        return await _gated(self._block, _COPY_IN, copy, table_name, **options)

    async def prepare(self, query: str, **options: Any) -> "PreparedStatement":
        prepared = await _gated(self._block, CONTINUATION, self._driver.prepare, query, **options)
        return PreparedStatement(self._block, self._block.read(query), prepared)

    def cursor(self, query: str, *args: Any, **options: Any) -> "Cursor":
        self._block.check_open()
        factory = self._driver.cursor(query, *args, **options)
        return Cursor(self._block, self._block.read(query), factory)

    def transaction(
        self, *, isolation: str | None = None, readonly: bool = False, deferrable: bool = False
    ) -> "Savepoint":
        """A savepoint. An error that leaves it undoes only its own statements.

        As in asyncpg's nested transactions, `isolation` must be the outer one's, and the other
        keywords have no effect.
        """
        if isolation and isolation not in ISOLATION_LEVELS:
            choices = ", ".join(sorted(ISOLATION_LEVELS))
            raise ValueError(f"isolation must be one of {choices}, not {isolation!r}.")
        return Savepoint(self, isolation)

    def __getattr__(self, name: str) -> Any:
        if name in _PLAIN:
            return getattr(self._driver, name)
        raise AttributeError(
            f"A transaction's connection has no {name!r}. txcoord opens and ends it; "
            "set codecs and listeners with Postgres(init=...)."
        )


class Savepoint:
    def __init__(self, connection: Connection, isolation: str | None) -> None:
        self._connection = connection
        self._isolation = isolation
        self._name = f"txcoord_{next(_savepoint_numbers)}"

    async def start(self) -> None:
        if self._isolation:
            outer = await self._connection.fetchval("SHOW transaction_isolation")
            if self._isolation != outer.replace(" ", "_"):
                raise asyncpg.InterfaceError(
                    f"nested transaction has a different isolation level: {self._isolation!r} in "
                    f"a branch that is {outer}. Set it with Postgres(url, isolation=...)."
                )
        await self._connection.execute(f"SAVEPOINT {self._name}")

    async def commit(self) -> None:
        await self._connection.execute(f"RELEASE {self._name}")

    async def rollback(self) -> None:
        await self._connection.execute(f"ROLLBACK TO {self._name};RELEASE {self._name}")

    async def __aenter__(self) -> None:
        await self.start()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            await self.commit()
        elif isinstance(error, Exception):
            await self.rollback()
        else:
            # A cancellation must go on, whatever becomes of the savepoint.
            try:
                await self.rollback()
            except Exception as failure:
                branch = self._connection._block.branch
                branch.doom = branch.doom or failure


@dataclass(eq=False, repr=False)
class PreparedStatement:
    _block: Block
    _statement: Statement
    _prepared: Any

    def cursor(self, *args: Any, **options: Any) -> "Cursor":
        return Cursor(self._block, self._statement, self._prepared.cursor(*args, **options))

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._prepared, name)
        if name in _PLAIN:
            return method
        return functools.partial(_gated, self._block, self._statement, method)


@dataclass(eq=False, repr=False)
class Cursor:
    """Iterate over it, or await it and then fetch."""

    _block: Block
    _statement: Statement
    _factory: Any
    _cursor: Any = None

    async def __aiter__(self) -> AsyncIterator[asyncpg.Record]:
        rows = aiter(self._factory)
        while (row := await _gated(self._block, self._statement, anext, rows, None)) is not None:
            yield row

    def __await__(self) -> Generator[Any, None, Self]:
        opening = _gated(self._block, self._statement, lambda: self._factory)
        self._cursor = yield from opening.__await__()
        return self

    def __getattr__(self, name: str) -> Any:
        return functools.partial(_gated, self._block, CONTINUATION, getattr(self._cursor, name))


class BlockingConnection:
    """The same query methods without `await`, for a thread."""

    def __init__(self, block: Block) -> None:
        self._connection = Connection(block)
        self._loop = block.database.loop

    def _run(self, call: Callable[..., Awaitable[T]], /, *args: Any, **options: Any) -> T:
        async def run() -> tuple[T, Any]:
            return await call(*args, **options), savepoints_variable.get()

        result, savepoints = loop_thread.run(run(), self._loop)
        savepoints_variable.set(savepoints)
        return result

    @contextlib.contextmanager
    def transaction(self, **options: Any) -> Iterator[None]:
        """A savepoint."""
        savepoint = self._connection.transaction(**options)
        self._run(savepoint.start)
        try:
            yield
        except BaseException as error:
            self._run(savepoint.__aexit__, None, error, None)
            raise
        self._run(savepoint.commit)

    def __getattr__(self, name: str) -> Any:
        if name in ("cursor", "prepare"):
            raise AttributeError(f"{name}() needs `async with db.connection()`. Use fetch() here.")
        method = getattr(self._connection, name)
        return method if name in _PLAIN else functools.partial(self._run, method)
