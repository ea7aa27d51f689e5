"""The ranges of keys that undecided transactions have listed. Pure.

A transaction that lists holds a lock of its own, exclusively. Whoever would create or delete a key
in one of its ranges asks for that lock, shared, and so waits for the decision like any other
waiter. Listers never conflict with each other, nor do writers of different keys.
"""

from bisect import bisect_left, bisect_right

# Past this many, a transaction's ranges become one that spans them all.
_MAX_RANGES = 1024
# Sorts after whatever a key of 256 bytes can end in.
PAST_ALL_KEYS = "\U0010ffff" * 65


def lock_of(owner: str) -> str:
    """No stored key starts with "/", as a state has a name."""
    return f"/keys listed by {owner}"


class Listings:
    def __init__(self) -> None:
        # By owner, in order: the start of a range, its exclusive end, the next start, and so on.
        self.bounds: dict[str, list[str]] = {}

    def add(self, owner: str, start: str, end: str) -> None:
        bounds = self.bounds.setdefault(owner, [])
        first, last = bisect_left(bounds, start), bisect_right(bounds, end)
        # An odd place is in a range that is already there, which this one extends.
        bounds[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)
        if len(bounds) > 2 * _MAX_RANGES:
            del bounds[1:-1]

    def other_lister(self, owner: str, key: str) -> str | None:
        for lister, bounds in self.bounds.items():
            if lister != owner and bisect_right(bounds, key) % 2:
                return lister
        return None
