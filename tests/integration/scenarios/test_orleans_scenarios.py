"""Behaviour that users of Orleans transactions rely on, on each kind of storage."""

import asyncio
import secrets

import pytest

from participant_sdk import AbortReason, StateStore, TransactionAborted, TransactionOption
from participant_sdk.state.azure import AzureTableStorage
from participant_sdk.state.bridge import KeyValueBridge
from tests.support.key_values import MemoryKeyValues
from tests.support.waiting import until

# Redis goes through the bridge too.
SLOW = [pytest.param(kind, marks=pytest.mark.matrix) for kind in ("bridge", "azure")]


@pytest.fixture(params=["folder", "redis", *SLOW])
async def place(request, tmp_path):
    """Given a participant's name, where its store is."""
    if request.param == "azure":
        async with request.getfixturevalue("azurite").client(f"t{secrets.token_hex(6)}") as table:
            yield lambda name: AzureTableStorage(table, name)
    elif request.param == "redis":
        redis = request.getfixturevalue("redis")
        yield lambda _: redis.url()
    elif request.param == "bridge":
        yield lambda _: KeyValueBridge(MemoryKeyValues({}))
    else:
        yield lambda name: tmp_path / name


@pytest.fixture
def world(place, world):
    counter = world.counter
    world.counter = lambda name: counter(name, StateStore(place(name)))
    return world


@pytest.fixture(params=[(8, 1), (4, 2), (1, 8)], ids=lambda shape: "{}x{}".format(*shape))
async def cells(request, world):
    """Eight integers, as (participant, key) pairs."""
    participants, keys = request.param
    await world.start(*(world.counter(f"p{p}") for p in range(participants)))
    return [(f"p{p}", f"k{k}") for p in range(participants) for k in range(keys)]


async def values(client, cells):
    async with client.transaction(read_only=True):
        return [await client.call(name, "get", key=key) for name, key in cells]


async def test_ten_doublings_reach_5120_everywhere(world, client, cells):
    async def double(name, key):
        await client.call(name, "add", key=key, amount=await client.call(name, "get", key=key))

    async with client.transaction():
        await asyncio.gather(*(client.call(name, "set", key=key, value=5) for name, key in cells))
    for _ in range(10):
        async with client.transaction():
            await asyncio.gather(*(double(*cell) for cell in cells))
    assert await values(client, cells) == [5120] * 8
    await world.settled()


async def test_parallel_adds_to_one_key_all_count(world, client):
    await world.start(world.counter("a"))
    async with client.transaction():
        seen = await asyncio.gather(*(client.call("a", "add", amount=5) for _ in range(3)))
    assert sorted(seen) == [5, 10, 15]
    assert await client.call("a", "get") == 15


async def test_a_transaction_sees_its_own_writes(world, client):
    await world.start(world.counter("a"))
    async with client.transaction():
        seen = [await client.call("a", "get")]
        await client.call("a", "add", amount=5)
        seen.append(await client.call("a", "get"))
        await client.call("a", "add", amount=5)
    assert seen == [0, 5]
    assert await client.call("a", "get") == 10


async def test_overlapping_pairs_all_commit_with_retries(world, client, cells):
    def add_to(pair):
        return lambda: asyncio.gather(*(client.call(n, "add", key=k, amount=5) for n, k in pair))

    await asyncio.gather(*(client.run(add_to(cells[i : i + 2])) for i in range(4)))
    assert await values(client, cells[:5]) == [5, 10, 10, 10, 5]
    await world.settled()


async def test_ten_upgraders_without_retries_lose_no_update(world, client):
    await world.start(world.counter("a"))
    all_have_read = asyncio.Barrier(10)

    async def read_then_add():
        async with client.transaction():
            value = await client.call("a", "get")
            await all_have_read.wait()
            await client.call("a", "set", value=value + 5)

    endings = await asyncio.gather(*(read_then_add() for _ in range(10)), return_exceptions=True)
    assert [e.reason for e in endings if e is not None] == [AbortReason.LOCK_UPGRADE] * 9
    assert await client.call("a", "get") == 5


@pytest.mark.parametrize("on", ["transaction", "method"])
async def test_ten_exclusive_readers_never_abort(world, client, on):
    counter = world.counter("a")

    @counter.method(TransactionOption.JOIN, exclusive=on == "method")
    async def peek() -> int:
        return await counter.numbers["k"].read(lambda number: number.value)

    await world.start(counter)
    table, started = counter.resource._open.locks.table, asyncio.Event()

    async def read_then_add():
        async with client.transaction(exclusive=on == "transaction"):
            value = await client.call("a", "peek")
            await until(lambda: started.is_set() or len(table.keys) == 10)
            started.set()
            await client.call("a", "set", value=value + 5)

    await asyncio.gather(*(read_then_add() for _ in range(10)))
    assert await client.call("a", "get") == 50


async def test_three_failures_of_eight_change_nothing_and_report_one_cause(world, client, cells):
    with pytest.raises(TransactionAborted) as caught:
        async with client.transaction():
            endings = await asyncio.gather(
                *(
                    client.call(name, "add", key=key, amount=5, then_raise=i >= 5)
                    for i, (name, key) in enumerate(cells)
                ),
                return_exceptions=True,
            )
    assert (caught.value.reason, caught.value.error_type) == (
        AbortReason.APPLICATION_ERROR,
        "ValueError",
    )
    assert {str(e) for e in endings if isinstance(e, Exception)} == {str(caught.value)}
    assert await values(client, cells) == [0] * 8
    await world.settled()


@pytest.mark.parametrize("root", ["block", "method"])
async def test_a_read_only_root_cannot_call_a_writer(world, client, root):
    reader = world.counter("reader")

    @reader.method(read_only=True)
    async def sneak() -> None:
        await reader.client.call("a", "add", amount=1)

    await world.start(reader, world.counter("a"))
    with pytest.raises(TransactionAborted) as caught:
        if root == "method":
            await client.call("reader", "sneak")
        async with client.transaction(read_only=True):
            await client.call("a", "add", amount=1)
    assert caught.value.reason is AbortReason.READ_ONLY_VIOLATED
    assert not caught.value.retryable
    assert await client.call("a", "get") == 0


@pytest.mark.parametrize("root", ["block", "method"])
async def test_a_root_that_ends_before_its_call_is_an_orphan(world, client, root):
    counter, running, strays = world.counter("a"), asyncio.Event(), []

    @counter.method(TransactionOption.JOIN)
    async def hang() -> None:
        running.set()
        await asyncio.Event().wait()

    async def leave_early(caller):
        await caller.call("a", "add", amount=1)
        strays.append(asyncio.create_task(caller.call("a", "hang")))
        await running.wait()

    @counter.method(TransactionOption.CREATE_OR_JOIN)
    async def hasty() -> None:
        await leave_early(counter.client)

    await world.start(counter)
    with pytest.raises(TransactionAborted) as caught:
        if root == "method":
            await client.call("a", "hasty")
        async with client.transaction():
            await leave_early(client)
    assert caught.value.reason is AbortReason.ORPHAN_CALL
    with pytest.raises(TransactionAborted):
        await strays[0]
    assert await client.call("a", "get") == 0
    await world.settled()


async def test_a_failed_inner_create_does_not_doom_the_outer(world, client):
    counter = world.counter("a")

    @counter.method(TransactionOption.CREATE)
    async def inner() -> None:
        await counter.client.call("a", "set", value=1)
        raise RuntimeError("inner")

    @counter.method(TransactionOption.CREATE)
    async def outer() -> str:
        try:
            await counter.client.call("a", "inner")
        except TransactionAborted as error:
            await counter.client.call("a", "set", value=57)
            return error.error_type

    await world.start(counter)
    assert await client.call("a", "outer") == "RuntimeError"
    assert await client.call("a", "get") == 57
