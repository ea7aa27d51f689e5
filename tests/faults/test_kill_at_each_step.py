"""One transfer at a time, with a process killed or failed at one exact step of its commit."""

import asyncio
from random import Random

import pytest

from tests.faults.cluster import COORDINATOR
from tests.faults.traps import coordinator_steps, participant_steps
from tests.support.workloads import Mix, Workload
from tests.support.workloads.history import Told

FORMS = pytest.mark.parametrize("form", ["block", "transact"], ids=["interactive", "one-shot"])


async def transfer_into_traps(cluster, victim, form, steps, action):
    """Returns what the caller was told at each step."""
    workload = Workload(cluster.participants, Random(0), Mix(keys=1, timeout_s=30))
    told = {}
    for step, count in steps:
        print(f"{action} for {victim}: {step} #{count}")
        cluster.set_trap(victim, step, action, count)
        request = workload.planner.transfer(form, cluster.participants, amount=1)
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(workload.send(cluster.client, request))
            await cluster.sprung(victim)
            if action == "SIGKILL":
                cluster.restart(victim)
        told[step, count] = sending.result().told
        await cluster.settle()
        await workload.verify(cluster.client)
        await cluster.settle()
    assert Told.UNKNOWN not in told.values()
    return told


@FORMS
async def test_the_coordinator_is_killed_at_each_step(cluster, form):
    steps = coordinator_steps(form)
    told = await transfer_into_traps(cluster, COORDINATOR, form, steps, "SIGKILL")
    assert told["before write decision", 1] is Told.ABORTED
    assert told["after write decision", 1] is Told.COMMITTED


@FORMS
async def test_a_participant_is_killed_at_each_step(cluster, form):
    told = await transfer_into_traps(cluster, "b", form, participant_steps(form), "SIGKILL")
    assert told["before send vote", 1] is Told.ABORTED
    assert told["after receive decide", 1] is Told.COMMITTED


@FORMS
async def test_a_log_error_before_and_after_each_write(cluster, form):
    steps = [step for step in coordinator_steps(form) if " write " in step[0]]
    told = await transfer_into_traps(cluster, COORDINATOR, form, steps, "raise")
    assert told.pop(("before write decision", 1)) is Told.ABORTED
    assert set(told.values()) == {Told.COMMITTED}
    assert (await cluster.metrics())["log_failures"] == len(steps)


@FORMS
async def test_a_store_error_before_and_after_each_write(cluster, form):
    steps = [step for step in participant_steps(form) if " write " in step[0]]
    told = await transfer_into_traps(cluster, "b", form, steps, "raise")
    for (step, _), answer in told.items():
        assert answer is (Told.ABORTED if step.endswith("prepare") else Told.COMMITTED)
