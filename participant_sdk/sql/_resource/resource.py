"""The Resource protocol on a SQL database, whichever driver reaches it."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from participant_sdk._base.errors import (
    AbortReason,
    ResourceUnusable,
    TransactionAborted,
    TransactionRequired,
)
from participant_sdk.resource import Host, Inventory, LogMark, Work
from participant_sdk.sql._base.connection import Pool
from participant_sdk.sql._dialects.dialect import ISOLATION_LEVELS, Dialect
from participant_sdk.sql._resource import snapshots
from participant_sdk.sql._resource.block import Block
from participant_sdk.sql._resource.open_database import OpenDatabase, Settings
from txcoord.storage.database_url import without_password
from txcoord.wire import limits
from txcoord.wire.limits import MAX_TIMEOUT_S

S = TypeVar("S")
A = TypeVar("A")


class DatabaseError(Exception):
    """The database failed, and may work later. The text holds no password."""


class SqlResource(abc.ABC):
    shared = True

    def __init__(self, url: str, isolation: str | None, lock_acquire_timeout: float) -> None:
        level = " ".join((isolation or "").replace("_", " ").upper().split())
        if level and level not in ISOLATION_LEVELS:
            choices = ", ".join(ISOLATION_LEVELS).lower()
            raise ValueError(f"isolation must be one of {choices}, not {isolation!r}.")
        timeout_s = lock_acquire_timeout
        if not (isinstance(timeout_s, int | float) and 0 < timeout_s <= MAX_TIMEOUT_S):
            raise ValueError(
                f"lock_acquire_timeout is in seconds, above 0 and up to a day, not {timeout_s!r}."
            )
        self._settings = Settings(url, level, timeout_s)
        self._host: Host | None = None
        self._open: OpenDatabase | None = None
        self._position = 0
        # A `close` follows each of these, and must not disturb the participant that has it.
        self._refused_opens = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {without_password(self._settings.url)}>"

    @abc.abstractmethod
    def _new_dialect(self) -> Dialect: ...

    @abc.abstractmethod
    def _new_pool(self) -> Pool: ...

    def _block(self) -> Block:
        if self._host is None:
            raise TransactionRequired(
                f"{self!r} can be used only inside a transaction, while its participant runs."
            )
        if self._open is None:
            # Work that is made and never entered dooms its transaction, even if this is caught.
            self._host.work()
        return Block(self._opened())

    def _opened(self) -> OpenDatabase:
        if self._open is None:
            raise TransactionAborted(AbortReason.RESOURCE_ERROR, f"{self!r} is not open.")
        return self._open

    @contextlib.contextmanager
    def _described(self) -> Iterator[OpenDatabase]:
        database = self._opened()
        try:
            yield database
        except Exception as error:
            raise DatabaseError(database.explainer.describe(error)) from None

    # The Resource protocol

    @property
    def prepare_keeps_locks(self) -> bool:
        return self._new_dialect().prepare_keeps_locks

    @property
    def position(self) -> int:
        return self._position if self._open is None else self._open.store.position

    async def open(self, host: Host) -> None:
        if self._open is not None:
            self._refused_opens += 1
            raise ResourceUnusable(
                f'{self!r} already serves participant "{self._open.name}". '
                "Make one for each participant."
            )
        pools = [self._new_pool() for _ in range(3)]
        database = OpenDatabase(host, self._settings, self._new_dialect(), pools)
        try:
            await database.open()
        except BaseException as error:
            await database.close()
            if not isinstance(error, Exception):
                raise
            # Once it has worked, the participant waits for it to work again.
            kind = DatabaseError if host is self._host else ResourceUnusable
            raise kind(database.explainer.describe(error, connecting=True)) from None
        self._host, self._open = host, database

    async def scan(self) -> Inventory:
        with self._described() as database:
            return await database.scan()

    async def bind(self, log: LogMark) -> None:
        with self._described() as database:
            await database.store.bind(log)

    async def prepare(self, transaction_id: str) -> bool:
        return await self._opened().prepare(_checked(transaction_id))

    async def commit(self, transaction_ids: Sequence[str]) -> Mapping[str, bool]:
        return await self._opened().commit([_checked(t) for t in transaction_ids])

    async def rollback(self, transaction_id: str) -> None:
        with self._described() as database:
            await database.rollback(_checked(transaction_id))

    async def forget(self, transaction_ids: Sequence[str]) -> None:
        self._opened().store.forget([_checked(t) for t in transaction_ids])

    async def open_snapshot(self, work: Work) -> None:
        _checked(work.transaction_id)
        await snapshots.open_snapshot(self._opened(), work)

    async def take_snapshot(self, transaction_id: str) -> None:
        await snapshots.take_snapshot(self._opened(), transaction_id)

    async def close(self) -> None:
        if self._refused_opens:
            self._refused_opens -= 1
            return
        self._position = self.position
        database, self._open = self._open, None
        if database is not None:
            await database.close()


@dataclass(eq=False, repr=False)
class EitherBlock(Generic[S, A]):
    """For `with` on a sync engine, and for `async with` on an async one."""

    _new_blocking: Callable[[], contextlib.AbstractContextManager[S]]
    _new_awaiting: Callable[[], contextlib.AbstractAsyncContextManager[A]]

    def __enter__(self) -> S:
        self._blocking = self._new_blocking()
        return self._blocking.__enter__()

    def __exit__(self, *details: Any) -> None:
        self._blocking.__exit__(*details)

    async def __aenter__(self) -> A:
        self._awaiting = self._new_awaiting()
        return await self._awaiting.__aenter__()

    async def __aexit__(self, *details: Any) -> None:
        await self._awaiting.__aexit__(*details)


def _checked(transaction_id: str) -> str:
    """Ids go into SQL as they are."""
    limits.check_transaction_id(transaction_id)
    return transaction_id
