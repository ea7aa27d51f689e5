"""A process's own output is on the full disk too, as it is on a small server."""

import asyncio
import subprocess
import sys
from itertools import count
from random import Random

import pytest

from participant_sdk import Overloaded
from tests.faults.cluster import COORDINATOR, Cluster
from tests.support.waiting import until
from tests.support.workloads import Mix, Workload
from tests.support.workloads.history import Told

MIB = 1 << 20


async def is_full(cluster):
    return (await cluster.metrics(COORDINATOR)).get("log_full") == 1


async def has_room(cluster):
    return (await cluster.metrics(COORDINATOR)).get("log_full") == 0


def status(cluster):
    command = ["status", "--address", f"127.0.0.1:{cluster.ports[COORDINATOR]}"]
    program = [sys.executable, "-m", "coordinator", *command]
    return subprocess.run(
        program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


@pytest.mark.parametrize("name", [COORDINATOR, "b"])
async def test_a_full_disk_commits_nothing_and_work_resumes_without_a_restart(cluster, name):
    workload = Workload(cluster.participants, Random(0), Mix(timeout_s=0.5))

    async def transfer():
        request = workload.planner.transfer("transact", cluster.participants, amount=1)
        told = (await workload.send(cluster.client, request)).told
        cluster.check_alive()
        return told

    async def meets_the_full_disk():
        assert await transfer() is not Told.COMMITTED
        return cluster.traps[name].write_failed.exists() or await is_full(cluster)

    cluster.limit_disk(name, 0)
    await until(meets_the_full_disk)
    cluster.limit_disk(name, None)
    await cluster.settle()
    await until(lambda: has_room(cluster))
    workload.mix = Mix(timeout_s=30)
    assert await transfer() is Told.COMMITTED
    await workload.verify(cluster.client)


async def test_a_log_that_fills_its_disk_refuses_early_and_resumes_by_itself(tmp_path):
    async with Cluster(tmp_path, (), serve_options=("--operation-retention", "4s")) as cluster:
        cluster.limit_disk(COORDINATOR, 40 * MIB)
        numbers, log = count(), tmp_path / COORDINATOR / "log.sqlite"

        async def large():
            return "x" * 900_000

        async def commit():
            await cluster.client.run(
                large, operation_id=f"op{next(numbers)}", request=1, attempts=1
            )

        with pytest.raises(Overloaded, match="disk is full"):
            while True:
                await commit()
        await until(lambda: has_room(cluster))
        await commit()
        await until(lambda: log.stat().st_size < 6 * MIB)
        assert (await cluster.metrics())["log_failures"] == 0


async def test_status_says_why_a_log_is_not_open(tmp_path):
    # A trap keeps the daemon from measuring its disk before the write fails.
    async with Cluster(tmp_path, ()) as cluster:

        async def small():
            return 1

        cluster.set_trap(COORDINATOR, "before write decision", "SIGSTOP")
        running = asyncio.create_task(cluster.client.run(small, operation_id="op", request=1))
        await cluster.sprung(COORDINATOR)
        cluster.limit_disk(COORDINATOR, 0)

        async def is_down():
            cluster.thaw(COORDINATOR)
            return (await cluster.metrics(COORDINATOR)).get("ready") == 0

        await until(is_down)
        assert "The log's disk is full. Make 32 MiB" in await asyncio.to_thread(status, cluster)
        assert await is_full(cluster)
        cluster.limit_disk(COORDINATOR, None)
        await until(lambda: has_room(cluster))
        await asyncio.gather(running, return_exceptions=True)
