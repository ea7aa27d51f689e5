"""StateStore: transactional state as a participant's resource."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random, SystemRandom
from typing import TypeVar

from participant_sdk._base.errors import AbortReason, TransactionAborted, TransactionRequired
from participant_sdk.resource import Host, Inventory, LogMark, Origin
from participant_sdk.state._locations import Location, locate
from participant_sdk.state._move_mark import check_usable, take_mark
from participant_sdk.state._open_store import OpenStore
from participant_sdk.state._sqlite import SqliteStorage
from participant_sdk.state._state import State
from participant_sdk.state._waiting import LockSettings
from txcoord.storage.sqlite_copy import CopyFailed
from txcoord.wire import ids

T = TypeVar("T")


class StateStore:
    """Named states in a folder, a postgresql:// or redis:// URL, or any StateStorage.

    Timeouts are seconds.
    """

    shared = False

    def __init__(
        self,
        location: Location,
        *,
        lock_timeout: float = 8.0,
        lock_acquire_timeout: float = 10.0,
        max_lock_group_size: int = 20,
        early_release: bool = True,
        cache_bytes: int = 48 << 20,
        random: Random | None = None,
    ) -> None:
        for name, value in (
            ("lock_timeout", lock_timeout),
            ("lock_acquire_timeout", lock_acquire_timeout),
            ("max_lock_group_size", max_lock_group_size),
            ("cache_bytes", cache_bytes),
        ):
            if not (isinstance(value, int | float) and value > 0):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
        self._storage_for = functools.cache(locate(location).storage_for)
        self._lock_settings = LockSettings(
            lock_timeout, lock_acquire_timeout, max_lock_group_size, early_release
        )
        self._cache_bytes = cache_bytes
        self._random = random or SystemRandom()
        self._host: Host | None = None
        self._open: OpenStore | None = None
        self._kinds: dict[str, type] = {}
        self._last_position = 0
        self._origins: Sequence[Origin] = ()

    def state(self, name: str, kind: type[T]) -> State[T]:
        """Values of one class, by key. A key that was never written reads as `kind()`."""
        state = State(name, kind, self._hosted, self._opened)
        if self._kinds.setdefault(name, kind) is not kind:
            raise ValueError(f'State "{name}" is already declared as {self._kinds[name]!r}.')
        return state

    async def backup(self, folder: str | os.PathLike[str]) -> None:
        """Copies the store into a new folder while its participant runs. Raises OSError."""
        if self._open is None:
            raise OSError("A state store can be backed up only while its participant runs.")
        if not isinstance(self._storage, SqliteStorage):
            raise OSError("This store is on a server. Use that server's tools, like pg_dump.")
        try:
            await self._storage.backup(Path(folder).expanduser())
        except CopyFailed as error:
            raise OSError(str(error)) from None

    def _hosted(self) -> Host:
        if self._host is None:
            raise TransactionRequired(
                "State can be used only inside a transaction, while its participant runs."
            )
        return self._host

    def _opened(self) -> OpenStore:
        if self._open is None:
            raise TransactionAborted(AbortReason.RESOURCE_ERROR, "The state store is not open.")
        return self._open

    # The Resource protocol

    @property
    def position(self) -> int:
        return self._last_position if self._open is None else self._open.journal.position

    async def open(self, host: Host) -> None:
        self._host = host
        self._storage = self._storage_for(host.name)
        stored, mark = take_mark(await self._storage.open(ids.new_identity(self._random)))
        check_usable(mark, host.name)
        self._origins = mark.origins if mark else ()
        self._open = OpenStore(self._storage, stored, host, self._lock_settings, self._cache_bytes)

    async def scan(self) -> Inventory:
        return dataclasses.replace(await self._opened().scan(), origins=self._origins)

    async def bind(self, log: LogMark) -> None:
        await self._opened().bind()

    async def prepare(self, transaction_id: str) -> bool:
        return await self._opened().prepare(transaction_id)

    async def commit(self, transaction_ids: Sequence[str]) -> Mapping[str, bool]:
        return await self._opened().commit(transaction_ids)

    def doom(self, transaction_id: str) -> None:
        if self._open is not None:
            self._open.locks.doom(transaction_id)

    async def rollback(self, transaction_id: str) -> None:
        self._opened().rollback(transaction_id)

    async def forget(self, transaction_ids: Sequence[str]) -> None:
        self._opened().forget(transaction_ids)

    async def close(self) -> None:
        self._last_position = self.position
        store, self._open = self._open, None
        try:
            if store is not None:
                await store.close()
        finally:
            if self._host is not None:
                await self._storage.close()
