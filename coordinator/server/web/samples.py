"""The last few minutes of throughput, latency and aborts, for the status page's charts."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from itertools import accumulate

import msgspec

from coordinator.core import BOUNDS_S, Stats
from txcoord.wire.failures import reason_name, reasons

INTERVAL_S = 2.0
KEPT = 150


class Sample(msgspec.Struct):
    # How long it covers.
    span_s: float
    committed: int
    # By reason.
    aborts: dict[str, int]
    # None where nothing committed.
    commit_p50_s: float | None
    commit_p99_s: float | None


class Samples:
    def __init__(self, stats: Stats, now_s: float) -> None:
        self._stats = stats
        # Oldest first.
        self.kept: deque[Sample] = deque(maxlen=KEPT)
        # Of all that were ever taken, so that a chart can group them the same way each time.
        self.count = 0
        self._mark(now_s)

    def _mark(self, now_s: float) -> None:
        self._time_s = now_s
        self._committed = self._stats.committed
        self._aborts = Counter(self._stats.aborts)
        self._counts = list(self._stats.commit_s.counts)

    def take(self, now_s: float) -> None:
        stats = self._stats
        counts = [now - then for now, then in zip(stats.commit_s.counts, self._counts, strict=True)]
        sample = Sample(
            now_s - self._time_s,
            stats.committed - self._committed,
            {
                reason_name(reasons.Reason.ValueType(r)).lower(): n
                for r, n in (stats.aborts - self._aborts).items()
            },
            quantile_s(counts, 0.5),
            quantile_s(counts, 0.99),
        )
        self.kept.append(sample)
        self.count += 1
        self._mark(now_s)


def quantile_s(counts: Sequence[int], share: float) -> float | None:
    """Interpolated within its bucket, as Prometheus does."""
    totals = list(accumulate(counts))
    if not totals[-1]:
        return None
    rank = share * totals[-1]
    bucket = bisect_left(totals, rank)
    if bucket == len(BOUNDS_S):
        return BOUNDS_S[-1]
    low_s = BOUNDS_S[bucket - 1] if bucket else 0.0
    return BOUNDS_S[bucket] - (BOUNDS_S[bucket] - low_s) * (totals[bucket] - rank) / counts[bucket]
