"""The keys that transactions waited for most, lately."""

import math
from collections import Counter

from txcoord.v1.participant_pb2 import Waits
from txcoord.wire.limits import abridged

MAX_KEYS = 1_000
GENERATION_S = 300.0


class Contention:
    def __init__(self) -> None:
        # Both by participant and key.
        self._young: Counter[tuple[str, str]] = Counter()
        self._old: Counter[tuple[str, str]] = Counter()
        self._rotate_s = -math.inf

    def observe(self, name: str, report: Waits, previous: Waits | None, now_s: float) -> None:
        """Counts each wait once, however many reports repeat it."""
        self._age(now_s)
        known = {(w.transaction_id, w.key) for w in previous.waits} if previous else ()
        for wait in report.waits:
            if (wait.transaction_id, key := wait.key) not in known:
                self._young[name, abridged(key)] += 1
        if len(self._young) > MAX_KEYS:
            self._young = Counter(dict(self._young.most_common(MAX_KEYS // 2)))

    def top(self, count: int, now_s: float) -> list[tuple[tuple[str, str], int]]:
        self._age(now_s)
        return (self._young + self._old).most_common(count)

    def _age(self, now_s: float) -> None:
        if now_s >= self._rotate_s:
            self._old = self._young if now_s < self._rotate_s + GENERATION_S else Counter()
            self._young = Counter()
            self._rotate_s = now_s + GENERATION_S
