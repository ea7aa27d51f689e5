import asyncio
import random

import pytest

from participant_sdk import (
    AbortReason,
    Call,
    TransactionAborted,
    TransactionOption,
    current_transaction,
)
from tests.support.tasks import elsewhere
from tests.support.waiting import until

# So long that only detection can end a wait.
PATIENT = {"lock_timeout": 3600, "lock_acquire_timeout": 3600}


@pytest.fixture
async def pair(world):
    await world.start_daemon(transaction_timeout_s=3600, prepare_timeout_s=3600)
    return await world.start(world.counter("a", **PATIENT), world.counter("b", **PATIENT))


async def test_the_youngest_aborts_and_its_error_names_the_keys_and_the_other(client, pair):
    ids, both_hold = [], asyncio.Barrier(2)

    async def lock(first, second):
        async with client.transaction() as transaction:
            ids.append(transaction.id)
            await client.call(first, "add", key=f"{first}-key", amount=1)
            await both_hold.wait()
            await client.call(second, "add", key=f"{second}-key", amount=1)

    await client.call("a", "get")
    old, young = await asyncio.gather(lock("a", "b"), lock("b", "a"), return_exceptions=True)
    assert old is None
    assert (young.reason, young.retryable) == (AbortReason.DEADLOCK, True)
    for text in ("'numbers/a-key' at a", "'numbers/b-key' at b", ids[0]):
        assert text in str(young)


async def test_a_retry_keeps_its_age(world, client, pair):
    ages = []

    async def work():
        await client.call("a", "get")
        ages.append(world.core.transactions.open[current_transaction().id].age)
        if len(ages) == 1:
            await client.call("a", "lose")

    async def lose() -> None:
        raise TransactionAborted(AbortReason.DEADLOCK, "forced")

    await world.stop(pair[0])
    pair[0].method(lose)
    await world.start(pair[0])
    await client.run(work)
    assert len(ages) == 2
    assert ages[0] == ages[1]


async def test_32_workers_locking_in_random_order_all_finish(world, client, pair):
    cells = [(name, key) for name in "ab" for key in "xy"]

    async def worker(seed):
        order = random.Random(seed).sample(cells, len(cells))

        async def add_to_all():
            for name, key in order:
                await client.call(name, "add", key=key, amount=1)

        await client.run(add_to_all)

    await asyncio.gather(*map(worker, range(32)))
    assert [await client.call(name, "get", key=key) for name, key in cells] == [32] * 4
    assert world.daemon.engine.stats.aborts.total() > 0
    await world.settled()


async def test_ordered_access_and_one_shots_never_abort(world, client, pair):
    async def ordered():
        async with client.transaction():
            await client.call("a", "add", amount=1)
            await client.call("b", "add", amount=1)

    await asyncio.gather(*(ordered() for _ in range(50)))
    calls = [Call("a", "add", {"amount": 1}), Call("b", "add", {"amount": 1})]
    await asyncio.gather(*(client.transact(calls[:: (-1) ** i], attempts=1) for i in range(50)))
    assert await client.transact([Call("a", "get"), Call("b", "get")]) == [100, 100]


async def test_a_child_that_waits_for_its_parent_fails_at_once_and_for_good(client, pair):
    async with client.transaction() as parent:
        await client.call("a", "add", amount=1)
        with pytest.raises(TransactionAborted, match=parent.id) as caught:
            await client.run(lambda: client.call("a", "get"), option=TransactionOption.CREATE)
    assert (caught.value.reason, caught.value.retryable) == (AbortReason.DEADLOCK, False)
    assert await client.call("a", "get") == 1


async def test_a_long_wait_without_a_cycle_aborts_nobody(world, client, pair):
    other = await world.client()
    async with client.transaction():
        await client.call("a", "add", amount=1)
        waiter = elsewhere(lambda: other.call("a", "get"))
        await until(lambda: world.core.deadlocks.reports)
    assert await waiter == 1


@pytest.mark.parametrize("parked", ["add", "set"], ids=["a joining call", "a child"])
async def test_a_cycle_through_a_stopping_participant_is_broken_at_once(
    world, client, pair, parked, monkeypatch
):
    monkeypatch.setattr("participant_sdk._participant.runner._STOP_GRACE_S", 3600)
    both_hold, is_leaving = asyncio.Barrier(3), asyncio.Event()

    async def holds_a():
        async with client.transaction():
            await client.call("a", "add", amount=1)
            await both_hold.wait()
            await client.call("b", "add", amount=1)

    async def holds_b():
        async with client.transaction():
            await client.call("b", "add", amount=1)
            await both_hold.wait()
            await is_leaving.wait()
            if parked == "add":
                await client.call("a", "add", key="other", amount=1)
            else:
                async with client.transaction(option=TransactionOption.CREATE):
                    await client.call("a", "set", key="other", value=1)

    old, young = asyncio.create_task(holds_a()), asyncio.create_task(holds_b())
    await both_hold.wait()
    stopping = asyncio.create_task(world.stop(pair[0]))
    await until(lambda: world.core.participants.records["a"].pick() is None)
    is_leaving.set()
    await asyncio.gather(old, stopping)
    await world.start(pair[0])
    with pytest.raises(TransactionAborted, match='"a" to restart') as caught:
        await young
    assert (caught.value.reason, caught.value.retryable) == (AbortReason.DEADLOCK, True)
