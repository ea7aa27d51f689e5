"""The randomised cases of Orleans' transaction test kit."""

import asyncio
from random import Random

import pytest

from tests.faults.cluster import COORDINATOR, Cluster
from tests.faults.trial import run_trial
from tests.support.workloads import Mix, Workload, install

SIZES = pytest.mark.parametrize(
    ("names", "keys"), [("ab", 1), ("abc", 10), ("abcd", 250)], ids=["2", "30", "1000"]
)


@pytest.mark.parametrize(
    ("names", "keys"), [("abcdefgh", 1), ("abcd", 2), ("a", 8)], ids=["8x1", "4x2", "1x8"]
)
async def test_marks_on_pairs_of_keys_match_the_answers_through_kills(tmp_path, names, keys):
    """Each transfer leaves its own element on two keys, and the checker looks for both."""
    schedule = [[("kill", name)] for name in (COORDINATOR, names[-1])]
    async with Cluster(tmp_path, names) as cluster:
        report = await run_trial(cluster, 0, schedule, mix=Mix(transfers=1, keys=keys))
    assert report.kills == 2


async def start(world, names, mix):
    for name in names:
        participant = world.participant(name)
        install(participant, participant.resource)
        await world.start(participant)
    return Workload(names, Random(0), mix)


async def repeat(work, callers, times):
    async def call():
        for _ in range(times):
            await work()

    await asyncio.gather(*(call() for _ in range(callers)))


@SIZES
async def test_random_nested_fan_out_is_serializable(world, client, names, keys):
    mix = Mix(transfers=0, nesting=0.4, parallel=0.5, keys=keys, appends_per_key=10_000)
    workload = await start(world, names, mix)
    await repeat(lambda: workload.step(client), callers=4, times=15)
    rows = await workload.verify(client)
    assert any(row.elements for row in rows.values())
    await world.settled()


@SIZES
async def test_access_in_one_order_without_upgrades_never_aborts(world, client, names, keys):
    workload = await start(world, names, Mix(keys=keys, appends_per_key=10_000, timeout_s=60))
    await repeat(lambda: workload.send(client, workload.planner.ordered()), callers=8, times=10)
    await workload.verify(client)
    assert workload.counts == {"block committed": 80}
    assert not world.daemon.engine.stats.aborts
