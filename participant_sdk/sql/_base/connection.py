"""Database connections as the SDK itself uses them, whichever driver is behind them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

T = TypeVar("T")
Notes = dict[Any, Any]
Rows = Sequence[Sequence[Any]]

# How long one of the SDK's own statements may take before its connection is given up.
PATIENCE_S = 15.0
# In a connection's notes: True once PostgreSQL has stopped waiting for its synchronous standby, and
# False after a warning that may have meant this.
UNREPLICATED = "is_unreplicated"
# In a new connection's notes: each SetUpStatement that the application ran on it.
SET_UP = "set_up"
# What its dialect has learnt from those, which then takes their place.
SESSION = "session"
# Behind a pooler: what must be awaited after each BEGIN, to repeat the pool's checkout events.
ON_BEGIN = "on_begin"


class SetUpStatement(NamedTuple):
    sql: str
    parameters: object
    repeat: Callable[[], Coroutine[Any, Any, object]]


def note_warning(notes: Notes, source_file: str | None) -> None:
    # It has no code of its own, and its text depends on the server's language.
    if source_file == "syncrep.c":
        notes[UNREPLICATED] = True


def note_asyncpg_warnings(notes: Notes, driver: Any) -> None:
    driver.add_log_listener(
        lambda _, message: note_warning(notes, message.as_dict().get("server_source_filename"))
    )


class SqlConnection(Protocol):
    """One connection, in autocommit. Statements take no parameters."""

    @property
    def notes(self) -> Notes:
        """Lives as long as the connection does. Empty on a new one."""

    @property
    def server_pid(self) -> int:
        """On PostgreSQL, the process id that the driver was told."""

    def reported(self, setting: str) -> str:
        """On PostgreSQL, the value that the server last announced."""

    async def run(self, sql: str) -> object:
        """On PostgreSQL, takes several statements."""

    async def rows(self, sql: str) -> Rows: ...

    def is_lost(self, error: BaseException) -> bool:
        """Whether this error from it means that the connection is gone."""

    def sever(self) -> None:
        """Fails the statement that is running, without the server's help, if the driver can."""

    async def reset(self) -> None:
        """On MariaDB and MySQL, has the server clear the session. Raises if the driver cannot."""

    async def release(self) -> None:
        """Back to the pool."""

    def discard(self) -> None:
        """Closes it, even in mid-statement, and frees its place in the pool."""


async def learn_once(
    learn: Callable[[SqlConnection], Awaitable[T]], connection: SqlConnection
) -> T:
    """How the connection was set up. The first call must come right after the set-up."""
    if SESSION not in connection.notes:
        connection.notes[SESSION] = await learn(connection)
        connection.notes.pop(SET_UP, None)
    return cast(T, connection.notes[SESSION])


class Pool(Protocol):
    # The most connections that it gives out at once. May be infinite.
    size: float
    # Its connections can be used on a thread that has no event loop.
    is_blocking: bool

    async def acquire(self) -> SqlConnection: ...

    def acquire_idle(self) -> SqlConnection | None:
        """One that is open and free, if there is any. If the pool blocks, from any thread."""

    async def close(self) -> None: ...


class Reserved:
    """One connection that no branch can take, and that its users share in turn."""

    def __init__(self, pool: Pool, set_up: Callable[[SqlConnection], Awaitable[None]]) -> None:
        self._pool = pool
        self._set_up = set_up
        self._turn = asyncio.Lock()
        self._connection: SqlConnection | None = None

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[SqlConnection]:
        """After any error, the next user gets a new connection."""
        async with self._turn:
            try:
                async with asyncio.timeout(PATIENCE_S):
                    if self._connection is None:
                        self._connection = await self._pool.acquire()
                        await self._set_up(self._connection)
                    yield self._connection
            except BaseException:
                if self._connection is not None:
                    self._connection.discard()
                self._connection = None
                raise

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and self._turn.locked():
            connection.discard()
        elif connection is not None:
            await connection.release()
        await self._pool.close()
