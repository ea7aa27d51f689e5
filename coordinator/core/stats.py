"""Counts that outlive epochs. The metrics endpoint reads them."""

from collections import Counter, deque
from dataclasses import dataclass, field

from coordinator.core.histogram import Histogram
from coordinator.core.traces import MAX_TRACES, Trace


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
