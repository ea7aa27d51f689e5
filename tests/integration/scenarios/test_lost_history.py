"""Real processes come back with a log or a store that is empty, or older than it was."""

import asyncio
import shutil
from random import Random

import pytest

from tests.faults.cluster import COORDINATOR, Cluster
from tests.integration.failover.site import command
from tests.support.waiting import until
from tests.support.workloads import Mix, Workload
from tests.support.workloads.history import Told, label_of
from txcoord.v1 import operator_pb2 as wire
from txcoord.v1.operator_pb2_grpc import OperatorStub
from txcoord.wire.grpc_link import open_channel


class Scene:
    def __init__(self, cluster):
        self.cluster = cluster
        self.workload = Workload(cluster.participants, Random(0), Mix(keys=1, timeout_s=30))

    def transfer(self):
        request = self.workload.planner.transfer("transact", self.cluster.participants, amount=1)
        return asyncio.create_task(self.workload.send(self.cluster.client, request))

    async def transfer_until_killed(self, victim, step):
        self.cluster.set_trap(victim, step)
        sending = self.transfer()
        await self.cluster.sprung(victim)
        self.cluster.kill(victim)
        return sending

    def copy(self, name):
        """Of an idle process's folder, as a snapshot of its volume would be."""
        shutil.copytree(self.cluster.folder / name, self.cluster.folder / "copy")

    def swap_folder(self, name):
        """With the copy, or with an empty one."""
        folder = self.cluster.folder
        (folder / "copy").mkdir(exist_ok=True)
        for old, new in ((name, "spare"), ("copy", name), ("spare", "copy")):
            (folder / old).rename(folder / new)

    async def shows(self, **gauges):
        async def is_shown():
            return gauges.items() <= (await self.cluster.metrics()).items()

        await until(is_shown)

    async def operate(self, method, request):
        async with open_channel(f"127.0.0.1:{self.cluster.ports[COORDINATOR]}") as channel:
            return await getattr(OperatorStub(channel), method)(request)

    async def status(self):
        response = await self.operate("ListParticipants", wire.ListParticipantsRequest())
        return {status.name: status for status in response.participants}

    async def audit(self, transfers):
        await self.cluster.settle()
        rows = await self.workload.verify(self.cluster.client)
        assert [len(row.elements) for row in rows.values()] == [transfers] * 2


@pytest.fixture
async def scene(tmp_path):
    async with Cluster(tmp_path) as cluster:
        yield Scene(cluster)


async def test_a_confirmation_that_meets_a_stopping_participant_applies_once(scene):
    cluster = scene.cluster
    cluster.set_trap("b", "after send vote", "SIGTERM")
    assert (await scene.transfer()).told is Told.COMMITTED
    await until(lambda: cluster.processes["b"].poll() is not None)
    assert cluster.kill("b") == 0
    cluster.start("b")
    await scene.audit(1)


async def test_an_empty_store_with_the_same_name_cannot_confirm(scene):
    cluster = scene.cluster
    sending = await scene.transfer_until_killed("b", "after receive decide")
    assert (await sending).told is Told.COMMITTED
    scene.swap_folder("b")
    cluster.start("b")
    await scene.shows(quarantined_participants=1)
    assert (await scene.status())["b"].unconfirmed == 1
    cluster.kill("b")
    scene.swap_folder("b")
    cluster.start("b")
    await scene.shows(attached_participants=2, open_transactions=0, quarantined_participants=0)
    await scene.audit(1)


@pytest.mark.parametrize("log", ["empty", "restored"])
async def test_a_log_without_the_history_leaves_the_branch_in_doubt(scene, log):
    cluster = scene.cluster
    if log == "restored":
        scene.copy(COORDINATOR)
    sending = await scene.transfer_until_killed(COORDINATOR, "after write decision")
    scene.swap_folder(COORDINATOR)
    if log == "restored":
        assert (await command("mark-restored", str(cluster.folder / COORDINATOR))).exit_code == 0
    cluster.start(COORDINATOR)
    answer = await sending
    assert answer.told is Told.UNKNOWN

    async def both_are_in_doubt():
        status = await scene.status()
        return [[label_of(t) for t in s.in_doubt] for s in status.values()] == [[answer.label]] * 2

    await scene.shows(in_doubt_transactions=1)
    await until(both_are_in_doubt)
    # Nothing was guessed, so an operator who knows the truth can still finish it.
    for name, status in (await scene.status()).items():
        if status.quarantine:
            await scene.operate("AcceptParticipant", wire.AcceptParticipantRequest(name=name))
    [transaction_id] = status.in_doubt
    await scene.operate("Resolve", wire.ResolveRequest(transaction_id=transaction_id, commit=True))
    await scene.audit(1)


async def test_a_copy_without_the_prepared_branch_is_a_heuristic_outcome(scene):
    scene.copy("b")
    answer = await (await scene.transfer_until_killed("b", "after receive decide"))
    scene.swap_folder("b")
    scene.cluster.start("b")
    await scene.shows(quarantined_participants=1)
    await scene.operate("AcceptParticipant", wire.AcceptParticipantRequest(name="b"))
    await scene.shows(heuristic_transactions=1, open_transactions=0)
    named = {name: [*map(label_of, s.heuristic)] for name, s in (await scene.status()).items()}
    assert named == {"a": [], "b": [answer.label]}
    with pytest.raises(AssertionError, match="half commit"):
        await scene.workload.verify(scene.cluster.client)
