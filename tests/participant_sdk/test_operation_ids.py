import asyncio
from decimal import Decimal

import pytest

from participant_sdk import (
    AlreadyCommitted,
    Call,
    InvalidRequest,
    OperationIdConflict,
    OperationInProgress,
    Outcome,
    TransactionAborted,
    TransactionOption,
)
from tests.support.waiting import until

ADD = [Call("a", "add", {"amount": 1, "key": "k"})]


@pytest.fixture(autouse=True)
async def counter(world):
    return await world.start(world.counter("a"))


async def test_concurrent_duplicates_apply_once_and_replay_after_a_restart(world, client):
    clients = [client, await world.client()]
    results = await asyncio.gather(
        *(clients[i % 2].transact(ADD, operation_id="op") for i in range(50))
    )
    assert results == [[1]] * 50
    await world.start_daemon()
    reordered = [Call("a", "add", {"key": "k", "amount": 1})]
    assert await client.transact(reordered, operation_id="op") == [1]
    assert await client.outcome(operation_id="op") is Outcome.COMMITTED
    assert await client.call("a", "get") == 1


async def test_run_replays_its_typed_result_and_runs_nothing(client):
    async def charge() -> Decimal:
        return Decimal("0.10") * await client.call("a", "add", amount=1)

    results = await asyncio.gather(*(client.run(charge, operation_id="op") for _ in range(5)))
    assert results == [Decimal("0.10")] * 5
    with pytest.raises(AlreadyCommitted) as caught:
        async with client.transaction(operation_id="op"):
            pytest.fail("the block ran")
    assert await client.outcome(caught.value.transaction_id) is Outcome.COMMITTED


async def test_an_id_is_bound_to_its_request(client):
    await client.transact(ADD, operation_id="listed")
    with pytest.raises(OperationIdConflict):
        await client.transact([Call("a", "add", {"amount": 2})], operation_id="listed")
    await client.run(lambda: client.call("a", "get"), operation_id="run", request={"n": 1})
    with pytest.raises(OperationIdConflict):
        await client.run(lambda: client.call("a", "get"), operation_id="run", request={"n": 2})
    assert await client.call("a", "get") == 1


async def test_an_abort_frees_the_id_for_a_duplicate_that_waits(world, client):
    other = await world.client()
    async with client.transaction(operation_id="op") as first:
        async with client.transaction(TransactionOption.SUPPRESS):
            assert await other.outcome(operation_id="op") is Outcome.PENDING
            with pytest.raises(OperationInProgress):
                await other.run(lambda: asyncio.sleep(0), operation_id="op", wait=False)
            duplicate = asyncio.create_task(other.transact(ADD, operation_id="op"))
        await until(lambda: len(world.core.transactions.open) == 2)
        first.abort()
    assert await duplicate == [1]


async def test_a_duplicate_that_times_out_is_not_called_aborted(client):
    async with client.transaction(operation_id="op"):
        async with client.transaction(TransactionOption.SUPPRESS):
            with pytest.raises(OperationInProgress) as caught:
                await client.transact(ADD, operation_id="op", timeout=0.2)
        await client.call("a", "add", amount=1)
    assert not isinstance(caught.value, TransactionAborted)


async def test_a_result_that_cannot_be_stored_aborts(client):
    async def work():
        await client.call("a", "add", amount=1)
        return object()

    with pytest.raises(InvalidRequest):
        await client.run(work, operation_id="op")
    assert await client.call("a", "get") == 0


async def test_a_block_that_joins_cannot_take_an_id(client):
    with pytest.raises(InvalidRequest, match="begins a transaction"):
        async with client.transaction(), client.transaction(operation_id="op"):
            pytest.fail("the block ran")


async def test_an_id_outlives_plain_outcomes_and_then_expires(world, client):
    await world.start_daemon(retention_s=0.001, operation_retention_s=3600)
    await client.transact(ADD, operation_id="kept")
    async with client.transaction() as plain:
        await client.call("a", "add", amount=1)

    async def is_pruned():
        return await client.outcome(plain.id) is Outcome.UNKNOWN

    await until(is_pruned)
    assert await client.outcome(operation_id="kept") is Outcome.COMMITTED
