"""Application code that leaves the beaten path without meaning to."""

import asyncio
import contextlib

import pytest

from participant_sdk import (
    Call,
    Overloaded,
    ResourceUnusable,
    TransactionAborted,
    TransactionEnded,
    TransactionOption,
    current_transaction,
)
from participant_sdk._participant import runner
from tests.support.waiting import until


async def test_a_second_participant_on_one_store_is_refused_and_the_first_goes_on(world, client):
    first = await world.start(world.counter("a"))
    second = world.participant("b", first.resource)
    with pytest.raises(ResourceUnusable) as caught:
        await world.start(second)
    assert await client.transact([Call("a", "add", {"amount": 1})], attempts=1) == [1]
    assert 'Participant "a" already runs on' in str(caught.value)


async def test_stopping_closes_the_store_although_a_method_is_slow_to_end(
    world, client, monkeypatch
):
    monkeypatch.setattr(runner, "_STOP_GRACE_S", 0)
    participant = world.counter("a")
    running, may_end = asyncio.Event(), asyncio.Event()

    @participant.method
    async def linger() -> None:
        running.set()
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await may_end.wait()

    await world.start(participant)
    call = asyncio.create_task(client.call("a", "linger"))
    await running.wait()
    await world.stop(participant)
    may_end.set()
    with pytest.raises(TransactionAborted):
        await call
    await world.start(world.counter("a"))


async def test_a_lost_reply_from_a_method_with_no_transaction_invites_no_retry(world, client):
    participant = world.counter("a")
    has_committed = asyncio.Event()

    @participant.method(TransactionOption.SUPPRESS)
    async def outside() -> None:
        await participant.client.call("a", "set", value=1)
        has_committed.set()
        await until(call.done)

    await world.start(participant)
    call = asyncio.create_task(client.call("a", "outside"))
    await has_committed.wait()
    client._connection._current.end("the test cut it")
    with pytest.raises(TransactionAborted, match="may have had effects") as caught:
        await call
    assert not caught.value.retryable


async def test_a_plain_method_that_raises_stop_iteration_aborts_at_once(world, client):
    participant = world.participant("a")

    @participant.method
    def first(items: list[int]) -> int:
        return next(iter(items))

    await world.start(participant)
    with pytest.raises(TransactionAborted, match="StopIteration"):
        await client.send(Call("a", "first", {"items": []}), timeout=3)


async def test_a_background_task_waits_for_the_lock_of_the_transaction_that_began_it(world, client):
    await world.start(world.counter("a"))
    async with client.transaction():
        await client.call("a", "add", amount=1)
        async with client.transaction(TransactionOption.SUPPRESS):
            background = asyncio.create_task(client.transact([Call("a", "add", {"amount": 1})]))
        await until(lambda: world.core.deadlocks.reports or background.done())
    assert await background == [2]


async def test_a_joined_block_that_outlives_its_transaction_does_not_end_as_if_committed(
    world, client
):
    await world.start(world.counter("a"))

    async def rows():
        async with client.transaction():
            yield 1

    async def consume():
        generator = rows()
        await anext(generator)
        async with client.transaction():
            await client.call("a", "add", amount=1)
            await asyncio.create_task(generator.aclose())

    with pytest.raises(TransactionEnded):
        await asyncio.create_task(consume())


async def test_abort_in_run_raises_nothing_whatever_it_returns(client):
    async def give_up() -> int:
        current_transaction().abort()

    assert await client.run(give_up, operation_id="order", request=None) is None


async def test_a_store_whose_file_cannot_be_opened_says_so(world):
    (world.folder / "a" / "state.sqlite").mkdir(parents=True)
    with pytest.raises(ResourceUnusable, match="Cannot write the state store"):
        await world.start(world.counter("a"))


async def test_methods_that_outlive_their_callers_are_bounded(world, client, monkeypatch):
    monkeypatch.setattr("participant_sdk._participant.invocations.MAX_RUNNING", 1)
    participant, go_on = world.participant("a"), asyncio.Event()

    @participant.method(TransactionOption.SUPPRESS)
    async def linger() -> None:
        await go_on.wait()

    await world.start(participant)
    with pytest.raises(TransactionAborted, match="timed out"):
        await client.send(Call("a", "linger"), timeout=0.5)
    with pytest.raises(Overloaded, match="still running"):
        await client.call("a", "linger")
    go_on.set()
