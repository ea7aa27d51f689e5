"""A process's own output is on the full disk too, as it is on a small server."""

from random import Random

import pytest

from tests.faults.cluster import COORDINATOR
from tests.support.waiting import until
from tests.support.workloads import Mix, Workload
from tests.support.workloads.history import Told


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
        return cluster.traps[name].write_failed.exists()

    cluster.limit_disk(name, 0)
    await until(meets_the_full_disk)
    cluster.limit_disk(name, None)
    await cluster.settle()
    workload.mix = Mix(timeout_s=30)
    assert await transfer() is Told.COMMITTED
    await workload.verify(cluster.client)
