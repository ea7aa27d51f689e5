"""The contract between a StateStore and the place that keeps its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from participant_sdk.resource import LogMark

__all__ = ["Changes", "StateStorage", "Stored"]


@dataclass(frozen=True)
class Stored:
    """All that a store loads at start. It does not grow with the number of keys."""

    store_id: str
    position: int
    log: LogMark
    # By transaction id: the record of a prepared branch, or None for one that was applied.
    branches: Mapping[str, str | None]


@dataclass
class Changes:
    """One atomic write. Records and values are opaque text."""

    position: int = 0
    log: LogMark = field(default_factory=LogMark)
    # Set first. As in `Stored.branches`.
    branches: dict[str, str | None] = field(default_factory=dict)
    # Then removed.
    ended: list[str] = field(default_factory=list)
    # By key. None deletes.
    values: dict[str, str | None] = field(default_factory=dict)


class StateStorage(Protocol):
    """One `write` at a time, with reads beside it.

    Any call may raise, and ResourceUnusable is final. A write that raises may have landed, or may
    land later, but never after a later `open` has read the store.
    """

    async def open(self, new_store_id: str) -> Stored:
        """Becomes the one owner: refuses if there is another, or fences it so that all its calls
        raise ResourceUnusable. An empty store takes `new_store_id`.

        Leaves the position alone, or restarts would carry an older copy past its quarantine.
        """

    async def write(self, changes: Changes) -> None:
        """Makes all of it durable, or none."""

    async def read(self, keys: Sequence[str]) -> Mapping[str, str]:
        """The values of the keys that exist. With no keys, it only checks ownership."""

    async def keys(self, start: str, limit: int) -> Sequence[str]:
        """The first keys from `start` on, inclusive, in the order of their UTF-8 bytes."""

    async def close(self) -> None:
        """Never fails, also when `open` did. The storage can be opened again."""
