import asyncio
from random import Random

import pytest

from participant_sdk.state._open_store import OpenStore
from tests.support.workloads import Violated, Workload, install

NAMES = ("a", "b", "c")


async def run(world, client, requests_per_caller):
    for name in NAMES:
        participant = world.participant(name)
        install(participant, participant.resource)
        await world.start(participant)
    workload = Workload(NAMES, Random(1))

    async def caller():
        for _ in range(requests_per_caller):
            await workload.step(client)

    await asyncio.gather(*(caller() for _ in range(4)))
    return workload


async def test_random_transactions_are_strictly_serializable(world, client):
    workload = await run(world, client, 60)
    await workload.verify(client)
    await world.settled()
    for form in ("block", "run", "transact", "call"):
        assert workload.counts[f"{form} committed"]
    for cause in ("duplicate", "requested", "application_error"):
        assert workload.counts[cause]


async def test_a_store_that_forgets_is_caught(world, client, monkeypatch):
    peek = OpenStore.peek
    monkeypatch.setattr(OpenStore, "peek", lambda *arguments: peek(*arguments) and "")
    workload = await run(world, client, 10)
    with pytest.raises(Violated):
        await workload.verify(client)
