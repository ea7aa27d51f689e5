"""Each thing that the core counts as it goes is noticed when it is wrong."""

from types import SimpleNamespace

import pytest

from coordinator.core import BrokenInvariant
from tests.support.insides import Insides


@pytest.fixture
def busy(s):
    """A saga's step is running, `t2` depends on `t1`, and `t3` is parked."""
    s.saga("a.add")
    s.one_shot("t1", s.a)
    s.one_shot("t2", s.a)
    s.a.vote("t2", uses=["t1"]).expect_nothing()
    s.b.disconnect()
    s.client.transact("t3", "b.add", operation_id="pay").expect_nothing()
    core = Insides(s.harness._core)
    links = {t.id: own for t, own in core.transactions.early_release.links.items()}
    return SimpleNamespace(
        core=core,
        t1=core.transactions.open[s.id("t1")],
        t1_links=links[s.id("t1")],
        t2_links=links[s.id("t2")],
        **core.participants.records,
    )


DAMAGE = {
    "open bytes": lambda x: setattr(x.t1, "size_bytes", 0),
    "standalone calls": lambda x: setattr(x.core.transactions, "standalone_calls", 1),
    "claims": lambda x: x.core.operations.attempts.clear(),
    "edges": lambda x: x.t1_links.dependents.clear(),
    "a held failure": lambda x: setattr(x.t2_links, "held_failure", object()),
    "votes missing": lambda x: setattr(x.t1, "votes_missing", 2),
    "the load on a": lambda x: setattr(x.a, "load", 0),
    "work parked on b": lambda x: x.b.parked.clear(),
    "saga bytes": lambda x: setattr(x.core.sagas.table, "size_bytes", 0),
    "running steps": lambda x: setattr(x.core.sagas.lanes, "running", 0),
}


@pytest.mark.parametrize("what", DAMAGE)
def test_a_wrong_count_is_named(busy, what):
    busy.core.check_invariants()
    DAMAGE[what](busy)
    with pytest.raises(BrokenInvariant, match=f"for {what},"):
        busy.core.check_invariants()
