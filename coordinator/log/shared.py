"""What a log adds to the seam if several daemons can use it at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from coordinator.core import Entry, Recovered
from coordinator.log import DecisionLog


class Deposed(Exception):
    """Another daemon leads."""


@dataclass(frozen=True)
class Lease:
    """The newest epoch as a standby sees it. Each write of that epoch renews its lease."""

    epoch_id: str
    position: int
    # The daemon that opened it, for people.
    holder: str
    duration_s: float
    # False once the holder's connection has ended, so that nobody need wait.
    is_held: bool
    # How many epochs in a row, just before it, were replaced before they had written.
    false_starts: int = 0
    # The database was promoted or copied since the epoch opened.
    has_moved: bool = False
    # The entries that `watch` was asked for.
    entries: Sequence[Entry] = ()


@runtime_checkable
class SharedLog(DecisionLog, Protocol):
    """Once a newer epoch exists, `write` and every look-up raise Deposed, and `prune` does nothing.

    Look-ups must, since this epoch would take what its successor wrote for missing history.
    """

    # Whether the last write waited for a replica.
    is_synchronous: bool

    async def watch(self, kind: str) -> Lease:
        """Reads the lease, and every entry of one kind. It needs no epoch, and disturbs none."""

    async def take_over(
        self,
        seen: Lease,
        epoch_id: str,
        new_log_id: str,
        *,
        holder: str,
        duration_s: float,
        restored: bool = False,
    ) -> Recovered:
        """`open`, unless the lease has been renewed or taken since: then it raises Deposed.

        The same write marks the replaced epoch as not whole if its tail may have been lost.
        """
