"""What the journal needs of the place that keeps its rows."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")

# By name. None is a row that does not exist, or is to be deleted.
RowValues = Mapping[str, bytes | None]
# Raises unless this process still owns the store. Returns the version of the head.
Fence = Callable[[], Awaitable[Any]]

HEAD = "head"
# A row holds this much, and a little to describe it.
PART_BYTES = 32 << 10


class Item(NamedTuple):
    """A key of a KeyValueStore, as it was read."""

    key: str
    value: bytes
    # Anything but None. A key must never have one version with two values, not even after it was
    # deleted. So an ETag, a hash or the value itself will do, but not a count that starts again.
    version: Any


class Conflict(Exception):
    """A row changed between reading and writing it."""

    def __str__(self) -> str:
        return "Another process keeps writing to it."


class Rows(Protocol):
    """Any call may raise, and be repeated. Only ResourceUnusable is final."""

    # The most rows in one `read` or `write`.
    group_size: int

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def is_vacant(self) -> bool:
        """Whether a new store may be made here."""

    # These two are for the rows that say who owns the store. They work as in KeyValueStore.

    async def get(self, name: str) -> Item | None: ...

    async def put(self, name: str, value: bytes, version: Any | None) -> Any | None: ...

    # These three are for all other rows.

    async def read(self, names: Sequence[str]) -> RowValues: ...

    async def scan(self, start: str, end: str, limit: int) -> RowValues:
        """The first rows from `start` to before `end`, in order. Empty only if there are none."""

    async def write(self, rows: RowValues, position: int, fence: Fence) -> None:
        """Need not be atomic. It must never undo a `write` that began later, whoever made that."""


async def all_of(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but leaves no call running when one has failed."""
    results: list[T] = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def split(data: bytes) -> list[bytes]:
    return [data[start : start + PART_BYTES] for start in range(0, len(data), PART_BYTES)]
