"""How long to pause before trying again. It reads no clock and does no I/O."""

from random import Random
from typing import NamedTuple

# More doublings than any cap needs, and too few to overflow a float.
_MAX_DOUBLINGS = 30


class Backoff(NamedTuple):
    """Pauses that start at `first_s`, and double up to `max_s`."""

    first_s: float
    max_s: float
    #: The least share of a pause that jitter leaves.
    least: float = 0.5

    def delay_s(self, doublings: int, random: Random | None = None) -> float:
        """With `random` it is jittered, so that those who failed together do not retry together."""
        delay_s = min(self.first_s * 2.0 ** min(doublings, _MAX_DOUBLINGS), self.max_s)
        return delay_s if random is None else delay_s * random.uniform(self.least, 1)
