"""Postgres: a PostgreSQL database, through asyncpg, as a participant's resource."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

from participant_sdk.sql._dialects.postgresql import Postgresql
from participant_sdk.sql._drivers.asyncpg import AsyncpgPool, Driver
from participant_sdk.sql._postgres.connection import BlockingConnection, Connection
from participant_sdk.sql._resource.block import Block
from participant_sdk.sql._resource.resource import EitherBlock, SqlResource
from txcoord.storage.database_url import connect_asyncpg, without_password

_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)


class Postgres(SqlResource):
    """Each open transaction takes one of `pool_size` connections, and txcoord keeps two more.

    `init` is awaited with each new asyncpg connection, to set it up. Other keywords go to
    `asyncpg.connect`. The timeout is in seconds.
    """

    def __init__(
        self,
        url: str,
        *,
        pool_size: int = 20,
        isolation: str | None = None,
        lock_acquire_timeout: float = 5.0,
        init: Callable[[Driver], Awaitable[object]] | None = None,
        **connect_options: Any,
    ) -> None:
        if not isinstance(url, str):
            raise TypeError(f"Postgres takes a postgresql:// URL, not {type(url).__name__}.")
        if not (scheme := _SCHEME.match(url := url.strip())):
            raise ValueError(f"Postgres takes a postgresql:// URL, not {without_password(url)!r}.")
        if not (isinstance(pool_size, int) and pool_size > 0):
            raise ValueError(f"pool_size must be a whole number above 0, not {pool_size!r}.")
        super().__init__(f"postgresql://{url[scheme.end() :]}", isolation, lock_acquire_timeout)
        self._pool_size = pool_size
        self._init = init
        self._connect_options = connect_options

    def connection(self) -> EitherBlock[BlockingConnection, Connection]:
        """The ambient transaction's connection, for `async with`, or for `with` in a thread."""
        return EitherBlock(self._connection, self._async_connection)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[BlockingConnection]:
        with self._block().blocking() as block:
            yield BlockingConnection(block)

    def _async_connection(self) -> "_Connecting":
        return _Connecting(self._block())

    def _new_dialect(self) -> Postgresql:
        return Postgresql()

    def _new_pool(self) -> AsyncpgPool:
        return AsyncpgPool(self._connect, self._pool_size, self._init)

    async def _connect(self) -> Driver:
        """A method, so that the simulator can override it."""
        driver: Driver = await connect_asyncpg(self._settings.url, **self._connect_options)
        return driver


class _Connecting:
    """Not an async generator, which the event loop would have to keep track of."""

    def __init__(self, block: Block) -> None:
        self._block = block

    async def __aenter__(self) -> Connection:
        return Connection(await self._block.__aenter__())

    def __aexit__(self, *ending: Any) -> Coroutine[Any, Any, None]:
        return self._block.__aexit__(*ending)
