"""State storage in any key-value store that can compare and swap one key."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

__all__ = ["Item", "KeyValueStore"]


class Item(NamedTuple):
    key: str
    value: bytes
    # Anything but None. A key must never have one version with two values, not even after it was
    # deleted. So an ETag, a hash or the value itself will do, but not a count that starts again.
    version: Any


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
