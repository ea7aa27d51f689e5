import pytest

from coordinator.core import Stats
from coordinator.core.base.stats import Histogram
from coordinator.server.web import samples
from txcoord.wire.failures import reasons


def test_a_sample_covers_only_its_own_interval():
    stats = Stats(committed=5)
    stats.commit_s.observe(20)
    ring = samples.Samples(stats, 10)
    stats.committed += 100
    stats.aborts[reasons.REASON_DEADLOCK] += 2
    for _ in range(100):
        stats.commit_s.observe(0.007)
    ring.take(12)
    ring.take(14)
    assert list(ring.kept) == [
        samples.Sample(2, 100, {"deadlock": 2}, pytest.approx(0.0075), pytest.approx(0.00995)),
        samples.Sample(2, 0, {}, None, None),
    ]
    slow = Histogram()
    slow.observe(1000)
    assert samples.quantile_s(slow.counts, 0.5) == 30
