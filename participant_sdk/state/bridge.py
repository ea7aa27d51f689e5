"""State storage in any key-value store that can compare and swap one key."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

from participant_sdk.state._journaled.requests import repeat
from participant_sdk.state._journaled.rows import Conflict, Fence, Item, RowValues, all_of
from participant_sdk.state._journaled.storage import JournaledStorage

__all__ = ["Item", "KeyValueBridge", "KeyValueStore"]

T = TypeVar("T")

_MAX_CALLS = 32


class KeyValueStore(Protocol):
    """The keys of one state store: ASCII, up to 512 characters, with values of up to 64 KiB.

    Calls run side by side, and each sees every write that has returned. A write is durable before
    it returns or can be read. One that raises or is cancelled may have landed, or may land later.

    Raise ResourceUnusable for what waiting cannot mend, like a wrong password. The bridge retries
    after any other error, so do not send a write twice yourself. Keep secrets out of messages.
    """

    async def open(self) -> None:
        """Connects. May be called again after `close`."""

    async def get(self, key: str) -> Item | None: ...

    async def put(self, key: str, value: bytes, version: Any | None) -> Any | None:
        """Writes if the key has this version, or for None if it does not exist.

        Returns the new version, or None if it did not write.
        """

    async def delete(self, key: str, version: Any) -> bool:
        """Removes the key if it has this version, and says whether it did."""

    async def scan(self, start: str, end: str, limit: int) -> Sequence[Item]:
        """The first items with start <= key < end, in ASCII order.

        It may give fewer than `limit`, but none only if there are none.
        """

    async def close(self) -> None:
        """Never fails, also when `open` did or was never called."""


class KeyValueBridge(JournaledStorage):
    """A StateStorage in a KeyValueStore. Error messages call it `title`."""

    def __init__(self, store: KeyValueStore, *, title: str | None = None) -> None:
        super().__init__(_StampedRows(store), title or f"The state store in {type(store).__name__}")


class _StampedRows:
    """Keeps a write that arrives late from undoing a newer one, though no write can name the head.

    A row is written only at a version that was read before the fence was passed. Any later writer
    replays the same journal, and so changes that version. Two things could bring it back:

    - The row gets its old value again. So each value is stamped with the journal's position.
    - A row that did not exist is deleted again. So a row is first created as a blank, which reads
      as absent, and is then written like any other. A late creation leaves only a blank.
    """

    group_size = _MAX_CALLS

    def __init__(self, store: KeyValueStore) -> None:
        self._store = store
        self.close = store.close

    async def open(self) -> None:
        self._calls = asyncio.Semaphore(_MAX_CALLS)
        await self._store.open()

    async def _call(self, method: Callable[..., Awaitable[T]], *args: object) -> T:
        async with self._calls:
            return await method(*args)

    async def is_vacant(self) -> bool:
        return not await self._call(self._store.scan, "", "\x7f", 1)

    async def get(self, name: str) -> Item | None:
        return await self._call(self._store.get, name)

    async def put(self, name: str, value: bytes, version: Any | None) -> Any | None:
        return await self._call(self._store.put, name, value, version)

    async def read(self, names: Sequence[str]) -> RowValues:
        items = await all_of(repeat(self.get, name) for name in names)
        return {item.key: _unstamped(item) for item in items if item}

    async def scan(self, start: str, end: str, limit: int) -> RowValues:
        items = await self._call(self._store.scan, start, end, limit)
        return {item.key: _unstamped(item) for item in items}

    async def write(self, rows: RowValues, position: int, fence: Fence) -> None:
        versions = await all_of(repeat(self._version, *row) for row in rows.items())
        await fence()
        await all_of(
            self._replace(name, value, version, position)
            for (name, value), version in zip(rows.items(), versions, strict=True)
            if version is not None
        )

    async def _version(self, name: str, value: bytes | None) -> Any | None:
        if item := await self.get(name):
            return item.version
        if value is None:
            return None
        # No two blanks are alike, as their versions might be.
        version = await self.put(name, secrets.token_hex(8).encode(), None)
        if version is None:
            raise Conflict
        return version

    async def _replace(self, name: str, value: bytes | None, version: Any, position: int) -> None:
        if value is None:
            is_done = await repeat(self._call, self._store.delete, name, version)
        else:
            stamped = b"%d:%s" % (position, value)
            is_done = await repeat(self.put, name, stamped, version) is not None
        if not is_done:
            raise Conflict


def _unstamped(item: Item) -> bytes | None:
    _, is_stamped, value = item.value.partition(b":")
    return value if is_stamped else None
