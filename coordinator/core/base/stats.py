"""Counts that outlive epochs. The metrics endpoint reads them."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from coordinator.core.base.disk import Disk

# Past this the oldest are dropped, as they all are where nothing exports them.
MAX_TRACES = 10_000
BOUNDS_S = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
)


class Histogram:
    """Of seconds, and cheap enough for the hot path."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.sum_s += seconds

    def buckets(self) -> list[tuple[str, float]]:
        """Cumulative counts by upper bound, as Prometheus wants them."""
        return list(zip([*map(str, BOUNDS_S), "+Inf"], accumulate(self.counts), strict=True))


class Trace(NamedTuple):
    """What is kept of a traced transaction, until it is made into spans."""

    traceparent: str
    transaction_id: str
    branches: int
    began_s: float
    # Each is 0 if it never came to that.
    prepare_began_s: float
    voted_s: float
    ended_s: float
    # Empty for a commit.
    abort_reason: str


class SagaTrace(NamedTuple):
    """The same for a saga or an enqueued call that has finished."""

    traceparent: str
    saga_id: str
    is_enqueued: bool
    began_s: float
    ended_s: float
    # Each with its signal's name, which a sleep lacks, and its beginning and end.
    waits: list[tuple[str, float, float]]
    # Why it turned back, if it did.
    reason: str


@dataclass
class Stats:
    committed: int = 0
    # Both by wire reason.
    aborts: Counter[int] = field(default_factory=Counter)
    refusals: Counter[int] = field(default_factory=Counter)
    confirmation_retries: int = 0
    log_failures: int = 0
    takeovers: int = 0
    log_promotions: int = 0
    sagas_completed: int = 0
    sagas_compensated: int = 0
    calls_delivered: int = 0
    calls_discarded: int = 0
    snapshots: int = 0
    # By wire reason, of those that ended before they were cut.
    snapshot_failures: Counter[int] = field(default_factory=Counter)
    hold_s: Histogram = field(default_factory=Histogram)
    disk: Disk = field(default_factory=Disk)
    commit_s: Histogram = field(default_factory=Histogram)
    prepare_s: Histogram = field(default_factory=Histogram)
    takeover_s: Histogram = field(default_factory=Histogram)
    log_write_s: Histogram = field(default_factory=Histogram)
    traces: deque[Trace | SagaTrace] = field(default_factory=lambda: deque(maxlen=MAX_TRACES))


@dataclass(frozen=True)
class Gauges:
    open: int = 0
    in_doubt: int = 0
    stuck: int = 0
    stalled: int = 0
    heuristic: int = 0
    oldest_age_s: float = 0.0
    attached: int = 0
    # Not counting the retired.
    detached: int = 0
    quarantined: int = 0


def is_sampled(traceparent: str) -> bool:
    """By the lowest bit of its flags, which are the last field."""
    return traceparent.endswith(tuple("13579bdf"))
