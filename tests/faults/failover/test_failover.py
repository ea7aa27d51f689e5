"""Failovers of real daemons, and of a real PostgreSQL, under load."""

import asyncio
from random import Random

import pytest

from tests.faults.failover.cluster import FailoverCluster
from tests.faults.failover.nemesis import FAILOVERS, FailoverNemesis, failovers
from tests.faults.nemesis import FAULTS
from tests.faults.trial import run_trial
from tests.support.databases import installed
from tests.support.replication import replicated
from tests.support.waiting import until
from tests.support.workloads import Mix, Workload
from tests.support.workloads.history import Told
from throwaway import PostgresServer


@pytest.fixture(scope="module")
def postgres_server():
    """`serve` refuses the shared one, which does not sync."""
    with installed(PostgresServer)() as server:
        yield server


@pytest.mark.parametrize(
    ("step", "told"),
    [("before write decision", Told.ABORTED), ("after write decision", Told.COMMITTED)],
)
async def test_a_leader_that_is_frozen_replaced_and_thawed_changes_nothing(
    tmp_path, postgres, step, told
):
    async with FailoverCluster(tmp_path, postgres.url, lease="2s") as cluster:
        workload = Workload(cluster.participants, Random(0), Mix(keys=1, timeout_s=30))
        request = workload.planner.transfer("transact", cluster.participants, amount=1)
        for name in cluster.coordinators:
            cluster.set_trap(name, step, "SIGSTOP")
        sending = asyncio.create_task(workload.send(cluster.client, request))
        old = await until(
            lambda: next((n for n, t in cluster.traps.items() if t.sprung.exists()), 0)
        )
        for trap in cluster.traps.values():
            trap.disarm()
        await cluster.leader(besides=old)
        cluster.thaw(old)
        assert (await sending).told is told
        await until(lambda: "standing by" in cluster.output(old).rpartition("epoch opened")[2])
        decisions = postgres.value("select count(*) from txcoord_log_decisions")
        assert decisions == (told is Told.COMMITTED)
        await cluster.settle()
        await workload.verify(cluster.client)


async def test_every_kind_of_failover_loses_and_duplicates_nothing(tmp_path, postgres_schema):
    async with FailoverCluster(tmp_path, postgres_schema) as cluster:
        report = await run_trial(
            cluster, 1, failovers(Random(1)), kills=len(FAILOVERS), nemesis_kind=FailoverNemesis
        )
    assert {fault for fault, _ in report.fired} == set(FAILOVERS)


async def test_promoting_a_synchronous_standby_loses_and_distrusts_nothing(tmp_path, monkeypatch):
    with replicated(synchronous=True) as pair:
        async with FailoverCluster(tmp_path, pair.url, lease="4s") as cluster:

            async def promote(nemesis, name, random):
                await asyncio.to_thread(pair.fail_over)
                return True

            monkeypatch.setitem(FAULTS, "promote", promote)
            await run_trial(cluster, 2, [[("promote", "first")]])
            assert '"history": "whole"' in "".join(map(cluster.output, cluster.coordinators))
        assert pair.replica.query("select bool_and(whole) from txcoord_log_epochs") == [(True,)]
