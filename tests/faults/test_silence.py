from random import Random

from tests.support.waiting import until
from tests.support.workloads import Mix, Workload
from tests.support.workloads.history import Told


async def test_a_silent_link_is_given_up_and_its_commit_confirmed_after_healing(cluster):
    workload = Workload(cluster.participants, Random(0), Mix(timeout_s=30))
    request = workload.planner.transfer("transact", cluster.participants, amount=1)
    cluster.set_trap("b", "after receive decide", "SIGSTOP")
    assert (await workload.send(cluster.client, request)).told is Told.COMMITTED
    await cluster.sprung("b")
    [proxy] = cluster.proxies["b"]
    proxy.stall()

    async def is_detached():
        cluster.thaw("b")
        return (await cluster.metrics()).get("attached_participants") == 1

    await until(is_detached)
    assert (await cluster.metrics())["open_transactions"] == 1
    proxy.heal()
    await cluster.settle()
    await workload.verify(cluster.client)
