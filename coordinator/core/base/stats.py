"""Counts that outlive epochs. The metrics endpoint reads them."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.core.base.histogram import Histogram

# Past this the oldest are dropped, as they all are where nothing exports them.
MAX_TRACES = 10_000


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
    commit_s: Histogram = field(default_factory=Histogram)
    prepare_s: Histogram = field(default_factory=Histogram)
    takeover_s: Histogram = field(default_factory=Histogram)
    log_write_s: Histogram = field(default_factory=Histogram)
    traces: deque[Trace] = field(default_factory=lambda: deque(maxlen=MAX_TRACES))


@dataclass(frozen=True)
class Gauges:
    open: int = 0
    in_doubt: int = 0
    stuck: int = 0
    heuristic: int = 0
    oldest_age_s: float = 0.0
    attached: int = 0
    # Not counting the retired.
    detached: int = 0
    quarantined: int = 0
