"""The bridge meets every fault at every single request."""

import math

import pytest

from tests.simulation.features.bridged_stores import BridgedStores
from tests.simulation.run import play
from tests.simulation.takeovers import FAULTS, Takeover

SECOND_OWNERS_REQUESTS = 80


def sweep(fault, *, released_at=math.inf):
    """The first damage that the fault does, if any."""
    damage = []

    async def script(_):
        calm = Takeover()
        await calm.run()
        assert len(calm.writes) > 40
        assert calm.second.count <= SECOND_OWNERS_REQUESTS
        # An owner may also freeze just after it has read.
        for at in range(1, calm.first.count + 1) if fault == "frozen" else calm.writes:
            try:
                await Takeover(fault, at, released_at).run()
            except AssertionError as error:
                damage.append(f"At request {at}: {error}")
                return

    play(script)
    return "".join(damage)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_request_leaves_whole_writes_and_no_other_rows(fault):
    assert sweep(fault) == ""


@pytest.mark.parametrize("fault", ["late", "frozen"])
@pytest.mark.parametrize(
    "released_at",
    [pytest.param(n + 1, marks=pytest.mark.matrix) for n in range(SECOND_OWNERS_REQUESTS)],
)
def test_an_old_owner_may_wake_at_any_request_of_the_new_one(fault, released_at):
    assert sweep(fault, released_at=released_at) == ""


@pytest.mark.parametrize("mutant", BridgedStores.mutants, ids=lambda mutant: mutant.name)
def test_each_guard_against_late_writes_is_needed(mutant):
    with mutant.applied():
        assert "The store holds" in sweep("frozen")
