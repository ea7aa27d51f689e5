import asyncio

import pytest

from participant_sdk import Call, Participant, ResourceUnusable, StateStore, sync
from participant_sdk._participant.participant import ready
from tests.support.waiting import until


def caller(world):
    participant = Participant("caller", address=world.address)

    @participant.method
    async def add_twice() -> int:
        await participant.client.call("a", "add", amount=1)
        return await participant.client.call("a", "add", amount=1)

    return participant


async def test_one_with_no_resource_has_replicas_and_restarts_freely(world, client):
    _, first, _ = await world.start(world.counter("a"), caller(world), caller(world))
    assert await client.transact([Call("caller", "add_twice")]) == [2]
    await world.stop(first)
    await world.start_daemon()
    await world.start(caller(world))
    await until(lambda: len(world.core.participants.records["caller"].attachments) == 2)
    assert await client.transact([Call("caller", "add_twice")]) == [4]


async def test_the_first_call_waits_for_a_started_participant(world, client):
    participant = world.counter("a")
    for value in (1, 2):
        participant.start()
        participant.start()
        try:
            await client.call("a", "set", value=value)
            with pytest.raises(RuntimeError, match="already running"):
                await participant.__aenter__()
        finally:
            await asyncio.to_thread(participant.stop)
        assert not participant.is_attached


async def test_a_store_that_will_not_open_fails_each_use_until_it_does(world):
    holder = await world.start(world.counter("a"))
    participant = Participant("a", StateStore(world.folder / "a"), address=world.address)
    participant.start()
    try:
        with pytest.raises(ResourceUnusable):
            await ready(participant)
        await world.stop(holder)
        await until(lambda: participant.is_attached)
    finally:
        await asyncio.to_thread(participant.stop)


async def test_async_code_on_another_loop_is_told_to_use_the_lifespan(world, client):
    participant = world.counter("a")
    participant.start()
    try:
        with pytest.raises(RuntimeError, match="ASGI lifespan"):
            async with client.transaction():
                await participant.numbers["k"].read()
    finally:
        await asyncio.to_thread(participant.stop)


async def test_a_blocking_call_to_a_participant_on_the_callers_loop_fails_at_once(world):
    await world.start(world.counter("a"))
    with sync.Client(world.address) as blocking:
        with pytest.raises(RuntimeError, match=r"asyncio\.to_thread"):
            blocking.call("a", "get")
        with pytest.raises(RuntimeError, match=r"asyncio\.to_thread"):
            blocking.transact([Call("a", "get")])
        assert await asyncio.to_thread(blocking.call, "a", "get") == 0


async def test_a_method_after_start_is_refused_however_soon_it_comes(world):
    participant = Participant("a", address=world.address)
    participant.start()
    try:
        with pytest.raises(RuntimeError, match='Declare "late" before'):
            participant.method(name="late")(lambda: None)
    finally:
        await asyncio.to_thread(participant.stop)
