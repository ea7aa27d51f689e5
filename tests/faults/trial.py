"""One run of the workload under faults, and its audit."""

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

from tests.faults.nemesis import FAULTS, Nemesis
from tests.support.waiting import until
from tests.support.workloads import Workload

_CALLERS = 12
# Commits that must come between one fault's end and the next one's start.
_PROGRESS = 10


@dataclass
class Report:
    kills: int
    # By fault, and the role of its victim.
    fired: Counter
    # The workload's counts of answers and causes.
    answers: Counter


def each_fault_once(cluster, faults=FAULTS):
    return [[(f, name)] for f in faults for name in (cluster.names[0], cluster.participants[0])]


def random_faults(cluster, random, faults=FAULTS):
    """Mostly one victim at a time, sometimes several or all."""
    while True:
        count = random.choice((1, 1, 1, 2, 2, len(cluster.names)))
        yield [(random.choice(list(faults)), name) for name in random.sample(cluster.names, count)]


async def run_trial(
    cluster,
    seed,
    schedule=None,
    *,
    kills=math.inf,
    duration_s=math.inf,
    long_chance=0.0,
    mix=None,
    serializable=True,
    nemesis_kind=Nemesis,
):
    """Raises AssertionError for a violation, a crash, or work that stops or is left behind.

    `schedule` yields lists of (fault, victim) that strike together; by default, at random. The
    trial ends with it, or at `kills` or `duration_s`.
    """
    workload = Workload(cluster.participants, Random(f"work {seed}"), mix)
    nemesis = nemesis_kind(cluster, long_chance)
    random = Random(f"faults {seed}")
    deadline_s = time.monotonic() + duration_s
    is_over = False

    async def call():
        while not is_over:
            await workload.step(cluster.client)

    def commits():
        return sum(workload.counts[f"{form} committed"] for form in ("run", "transact"))

    async def recover():
        await cluster.attached()
        goal = commits() + _PROGRESS
        await until(lambda: cluster.check_alive() or commits() >= goal)

    async with asyncio.TaskGroup() as callers:
        for _ in range(_CALLERS):
            callers.create_task(call())
        await recover()
        for strikes in schedule or random_faults(cluster, random):
            if nemesis.kills >= kills or time.monotonic() > deadline_s:
                break
            cluster.note(f"faults: {strikes}")
            async with asyncio.TaskGroup() as group:
                for fault, name in strikes:
                    group.create_task(nemesis.strike(fault, name, Random(random.random())))
            await recover()
        is_over = True
    await cluster.settle()
    assert await workload.ask_about_doubts(cluster.client) == [], "Outcomes stay unknown."
    rows = await workload.verify(cluster.client, serializable=serializable)
    # All that was read so far may have come from memory.
    for name in cluster.names:
        cluster.restart(name)
    await cluster.settle()
    assert await workload.read_rows(cluster.client) == rows, "The data changed in a restart."
    return Report(nemesis.kills, nemesis.fired, workload.counts)
