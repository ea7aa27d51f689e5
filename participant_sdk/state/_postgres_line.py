"""One connection to PostgreSQL for a state store, which is dialled again when it is lost."""

import asyncio

import asyncpg
from asyncpg.connect_utils import SessionAttribute

from participant_sdk._errors import ResourceUnusable
from txcoord.database_url import describe_error, without_password

_CONNECT_TIMEOUT_S = 5.0
_STATEMENT_TIMEOUT_S = 30.0

# These override whatever the server, the database, the role or the URL has set.
_SETTINGS = {
    "application_name": "txcoord state store",
    "synchronous_commit": "on",
    # The fence must see the newest row, and stores that share the tables must not conflict.
    "default_transaction_isolation": "read committed",
    "statement_timeout": f"{_STATEMENT_TIMEOUT_S:g}s",
    "lock_timeout": "0",
    # A plan made while a table was small would go on scanning it once it is large.
    "enable_seqscan": "off",
    "jit": "off",
}
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.exceptions.TargetServerAttributeNotMatched,
    # asyncpg raises these when a connection ends between two statements.
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)


class Unreachable(ConnectionError):
    """The database is down, restarting, full or a standby. That may pass."""


class Line:
    def __init__(self, url: str) -> None:
        self._url = url
        self._turn = asyncio.Lock()
        self._connection: asyncpg.Connection[asyncpg.Record] | None = None

    async def fetch(self, statement: str, *values: object) -> list[asyncpg.Record]:
        async with self._turn:
            try:
                if self._connection is None or self._connection.is_closed():
                    self._connection = await self._connect()
                return await self._connection.fetch(statement, *values)
            except BaseException as error:
                # Waiting for a silent server to confirm a cancellation could take for ever.
                self._hang_up()
                if isinstance(error, _OUTAGES):
                    advice = "Check that it is running, and that the host and port are right."
                    raise Unreachable(self._explain(error, advice)) from None
                raise

    async def _connect(self) -> "asyncpg.Connection[asyncpg.Record]":
        try:
            return await asyncpg.connect(
                self._url,
                timeout=_CONNECT_TIMEOUT_S,
                command_timeout=_STATEMENT_TIMEOUT_S,
                server_settings=_SETTINGS,
                # Of several hosts, only the primary will do.
                target_session_attrs=SessionAttribute.read_write,
            )
        except Exception as error:
            if isinstance(error, _OUTAGES) and not isinstance(error, ValueError):
                raise
            advice = "Check the URL's user, password, database and options."
            raise ResourceUnusable(self._explain(error, advice)) from None

    def _explain(self, error: BaseException, advice: str) -> str:
        cause = describe_error(error, self._url).rstrip(".")
        return f"PostgreSQL at {without_password(self._url)} failed: {cause}. {advice}"

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.terminate()

    def close(self) -> None:
        self._hang_up()
        # The next use may be on another event loop.
        self._turn = asyncio.Lock()
