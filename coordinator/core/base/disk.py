"""How much room the log has, and so which work it can still take (rule 27).

New work stops at the reserve. Work that was admitted may use the upper part of that, and the rest
is kept for what frees space: acknowledgements and pruning, which both write.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from txcoord.wire.failures import Refused, reasons

MIN_RESERVE_BYTES = 32 << 20
_MAX_RESERVE_BYTES = 1 << 30
_FLOOR_BYTES = 16 << 20
# So that it does not stop and start with every prune.
_RESUME_BYTES = 2 << 20
_MEASURE_BYTES = 256 << 10


class Space(NamedTuple):
    """What a log says of itself."""

    size_bytes: int = 0
    # What it can still store, also in its own unused pages. Infinite if it cannot tell.
    free_bytes: float = math.inf


@dataclass
class Disk:
    space: Space = field(default_factory=Space)
    # Sent to the log since it was measured.
    written_bytes: int = 0
    is_full: bool = False

    def measured(self, space: Space) -> None:
        self.space, self.written_bytes = space, 0
        self.is_full = space.free_bytes < self.reserve_bytes + _RESUME_BYTES * self.is_full

    @property
    def reserve_bytes(self) -> float:
        return max(MIN_RESERVE_BYTES, min(sum(self.space) / 8, _MAX_RESERVE_BYTES))

    @property
    def needs_measuring(self) -> bool:
        return self.written_bytes > _MEASURE_BYTES and self.space.free_bytes < math.inf

    @property
    def takes_steps(self) -> bool:
        """Sagas stop well above the floor, so that a step which has run is not aborted there."""
        return not self.is_full or self.space.free_bytes > (self.reserve_bytes + _FLOOR_BYTES) / 2

    def check_new_work(self) -> None:
        if self.is_full:
            raise Refused(reasons.REASON_OVERLOADED, self.complaint())

    def check_write(self, size_bytes: int) -> None:
        # It is written twice: to the journal, and then to its place.
        if self.space.free_bytes - 2 * (self.written_bytes + size_bytes) < _FLOOR_BYTES:
            raise Refused(reasons.REASON_OVERLOADED, self.complaint())

    def complaint(self) -> str:
        size, free, reserve = (int(n) >> 20 for n in (*self.space, self.reserve_bytes))
        return (
            f"The log's disk is full: the log takes {size:,} MiB, and {free:,} MiB is left, with a "
            f"reserve of {reserve:,} MiB. New work is refused until records expire or the disk has "
            "more room, and then resumes by itself."
        )
