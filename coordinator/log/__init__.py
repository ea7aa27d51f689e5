"""The decision log seam."""

from collections.abc import Sequence
from typing import Protocol

from coordinator.core import Entry, Findings, Listing, LogWrite, Recovered, Space


class LogUnusable(Exception):
    """The log cannot be used, and trying again will not help. The message says why."""


class LogFull(OSError):
    """It failed for want of disk space. The message is fit for any caller to read."""


class DecisionLog(Protocol):
    """Used by one task, one call at a time.

    Any call may raise. A write that raises may have landed, or may land later, but never after a
    later `open` has read the log.
    """

    async def open(self, epoch_id: str, new_log_id: str, *, restored: bool = False) -> Recovered:
        """Durably starts an epoch, and only then reads. An empty log takes `new_log_id`.

        With `restored`, the epoch that was newest is marked as not whole in the same write.
        """

    async def write(self, write: LogWrite) -> None:
        """Makes all of it durable or none, and only if this epoch is still the newest."""

    async def find(self, transaction_ids: Sequence[str], operation_ids: Sequence[str]) -> Findings:
        """Reads the decisions, and the watermarks of the transactions' epochs."""

    async def find_entries(self, names: Sequence[str]) -> list[Entry]:
        """Reads the entries whose key or alias is among the names, each once, in any order."""

    async def weigh(
        self, transaction_ids: Sequence[str], operation_ids: Sequence[str], names: Sequence[str]
    ) -> int:
        """About how many bytes `find` and `find_entries` would read."""

    async def list_entries(self, listing: Listing) -> list[Entry]:
        """Leaves the bodies empty, since they may be large. Keys compare as bytes."""

    async def prune(self, elapsed_ms: int, limit: int) -> int:
        """Deletes up to `limit` expired decisions and raises their epochs' watermarks, atomically.

        Expired entries take up what is left of the limit.
        Returns how many of both went. Writes nothing if none has expired.
        """

    async def shrink(self) -> bool:
        """Gives some unused space back, briefly. Returns whether it did."""

    async def measure(self) -> Space: ...

    async def close(self) -> None:
        """Never fails, also when `open` did. The log can be opened again."""
