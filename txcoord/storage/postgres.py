"""The connection of a decision log or a state store to PostgreSQL: durable, and to the primary."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping
from typing import TypeAlias
from urllib.parse import urlsplit

import asyncpg
from asyncpg.connect_utils import SessionAttribute

from txcoord.process.racing import first_success
from txcoord.storage.database_url import connect_asyncpg, describe_error, without_password

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

_CONNECT_TIMEOUT_S = 5.0
_STATEMENT_TIMEOUT_S = 30.0

# These override whatever the server, the database, the role or the URL has set.
_SETTINGS = {
    "synchronous_commit": "on",
    # A commit that stopped waiting for its standby says so only in a warning.
    "client_min_messages": "warning",
    # The fence must see the newest row, and stores that share the tables must not conflict.
    "default_transaction_isolation": "read committed",
    "statement_timeout": f"{_STATEMENT_TIMEOUT_S:g}s",
    "lock_timeout": "0",
    # A plan made while a table was small would go on scanning it once it is large.
    "enable_seqscan": "off",
    "enable_indexscan": "on",
    "enable_tidscan": "on",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "idle_in_transaction_session_timeout": "0",
    # So that the session of a lost machine ends, with whatever it holds.
    "tcp_keepalives_idle": "3",
    "tcp_keepalives_interval": "1",
    "tcp_keepalives_count": "3",
}
# Older servers lack these, and would turn away a connection that asked for them as it starts.
_NEWER_SETTINGS = {"idle_session_timeout": "0", "transaction_timeout": "0"}
# The version of the stored format that a session writes.
FORMAT_SETTING = "txcoord.format"
# It repeats the others too, since a proxy may drop what a connection asks for as it starts.
_APPLY = f"""
select set_config(name, value, false) from unnest($1::text[], $2::text[]) wanted (name, value)
where current_setting(name, true) is not null or name = '{FORMAT_SETTING}'
"""
_READ_ONLY = (
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.exceptions.TargetServerAttributeNotMatched,
)
_OUTAGES = (
    *_READ_ONLY,
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    # asyncpg raises these when a connection ends between two statements.
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
_HOSTS = re.compile(r"(\w+://(?:[^/?#]*@)?)([^/?#@]*)([^@]*)", re.DOTALL)


class Unreachable(ConnectionError):
    """The database is down, restarting, full or a standby. That may pass."""


class TurnedAway(Exception):
    """The URL is malformed, or the server does not accept it."""


class Database:
    """A database on one connection, which is dialled again if lost. No error shows the password."""

    def __init__(self, url: str, settings: Mapping[str, str], format_version: int = 0) -> None:
        self._url = url.strip()
        self._settings = {**_SETTINGS, **settings}
        self._format = {FORMAT_SETTING: str(format_version)}
        self._turn = asyncio.Lock()
        self._connection: Connection | None = None
        self._is_unreplicated = False

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.is_closed()

    async def fetch(self, statement: str, *values: object) -> list[asyncpg.Record]:
        async with self.connection() as connection:
            return await connection.fetch(statement, *values, timeout=_STATEMENT_TIMEOUT_S)

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """If the block ends without an error, what it committed is durable and replicated."""
        async with self._turn:
            try:
                if self._connection is None or self._connection.is_closed():
                    self._connection = await self._connect()
                    self._connection.add_log_listener(self._on_warning)
                    wanted = _NEWER_SETTINGS | self._settings | self._format
                    await self._connection.execute(
                        _APPLY, list(wanted), list(wanted.values()), timeout=_CONNECT_TIMEOUT_S
                    )
                self._is_unreplicated = False
                yield self._connection
                if self._is_unreplicated:
                    raise ConnectionError("a commit stopped waiting for its synchronous standby")
            except BaseException as error:
                # Waiting for a silent server to confirm a cancellation could take for ever.
                self._hang_up()
                if isinstance(error, _OUTAGES):
                    raise Unreachable(self._explain(error)) from None
                raise

    def _on_warning(self, _: object, message: asyncpg.PostgresLogMessage) -> None:
        # It has no code of its own, and its text depends on the server's language.
        if message.as_dict().get("server_source_filename") == "syncrep.c":
            self._is_unreplicated = True

    async def _connect(self) -> Connection:
        try:
            # asyncpg would try them in turn under one timeout, which a lost first host uses up.
            return await first_success(map(self._dial, _one_per_host(self._url)), _terminate)
        except ExceptionGroup as group:
            errors = group.exceptions
        for error in errors:
            if isinstance(error, ValueError) or not isinstance(error, _OUTAGES):
                advice = "Check the URL's user, password, database and options."
                raise TurnedAway(self._explain(error, advice)) from None
        raise next((error for error in errors if isinstance(error, _READ_ONLY)), errors[0])

    async def _dial(self, url: str) -> Connection:
        # asyncpg would let a port over 65535 wrap around to another.
        urlsplit(url).port  # noqa: B018
        return await connect_asyncpg(
            url,
            timeout=_CONNECT_TIMEOUT_S,
            server_settings=self._settings,
            # Of several hosts, only the primary will do.
            target_session_attrs=SessionAttribute.read_write,
        )

    def _explain(self, error: BaseException, advice: str = "") -> str:
        cause = " ".join(describe_error(error, self._url).split()).rstrip(".")
        if isinstance(error, _READ_ONLY):
            cause, advice = "it is read-only", "Name the primary, or every host of the cluster."
        elif isinstance(error, TimeoutError):
            cause = "no answer"
        advice = advice or "Check that it is running, and that the host and port are right."
        return f"PostgreSQL at {without_password(self._url)} failed: {cause}. {advice}"

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.terminate()

    def close(self) -> None:
        self._hang_up()
        # The next use may be on another event loop.
        self._turn = asyncio.Lock()


def to_bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode()


def _one_per_host(url: str) -> list[str]:
    match = _HOSTS.fullmatch(url)
    return [match[1] + host.strip() + match[3] for host in match[2].split(",")] if match else [url]


async def _terminate(connection: Connection) -> None:
    connection.terminate()
