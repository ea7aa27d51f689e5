"""Long spans of time and jumps of the clock, in the simulator."""

import asyncio

from participant_sdk import Outcome
from tests.simulation.cluster import Cluster
from tests.simulation.run import simulate
from tests.support.workloads import Mix, Workload, install
from tests.support.workloads.history import Told

DAY_S = 24 * 3600


def play(script, seeds=1):
    async def direct(world):
        cluster = Cluster(world)
        cluster.installers.append(install)
        for name in "ab":
            cluster.add_state_participant(name)
        for node in cluster.nodes.values():
            node.start()
        await asyncio.sleep(1)
        workload = Workload("ab", world.new_random(), Mix(keys=1))
        async with cluster.client(asyncio.get_running_loop()) as client:
            await script(world, cluster, client, workload)
            await workload.verify(client)
        world.count("finished")

    for seed in range(seeds):
        result = simulate(seed, direct)
        assert (result.explanation, result.counts["finished"]) == ("", 1)


def test_the_wall_clock_steps_a_day_forward_and_back():
    async def script(world, cluster, client, workload):
        transaction_ids = []
        for step_s in (DAY_S, -DAY_S, -DAY_S, DAY_S):
            async with client.transaction() as transaction:
                await client.call("a", "rows", keys=["held"])
                world.wall_offset_s += step_s
                # Time for the timers, and for pruning, to run.
                await asyncio.sleep(3)
                request = workload.planner.transfer("block", "ab", amount=1)
                assert (await workload.send(client, request)).told is Told.COMMITTED
            transaction_ids.append(transaction.id)
        assert len(set(transaction_ids)) == 4
        for transaction_id in transaction_ids:
            assert await client.outcome(transaction_id) is Outcome.COMMITTED

    play(script)


def test_a_commit_is_confirmed_within_5_s_after_a_minute_of_silence():
    async def script(world, cluster, client, workload):
        network, node = cluster.network, cluster.nodes["b"]
        world.traps["participant link: decide sent"] = lambda *_: network.cut_off(node, 60)
        request = workload.planner.transfer("transact", "ab", amount=1)
        assert (await workload.send(client, request)).told is Told.COMMITTED
        await asyncio.sleep(59)
        assert cluster.coordinator.process.engine.gauges().stuck == 1
        await asyncio.sleep(1 + 5)
        assert cluster.coordinator.process.engine.gauges().open == 0

    play(script, seeds=10)
