"""Each timeout can be set, and has its own reason and series."""

import asyncio

import httpx
import pytest
from prometheus_client import REGISTRY

from participant_sdk import AbortReason, Call, TransactionAborted
from tests.support.tasks import elsewhere
from tests.support.waiting import until


async def exported(world, series):
    async with httpx.AsyncClient(trust_env=False) as http:
        text = (await http.get(f"http://{world.daemon.http_address}/metrics")).text
    [line] = [line for line in text.splitlines() if line.startswith(series + " ")]
    return float(line.split()[-1])


async def assert_counted(world, error, reason, kind):
    assert (error.reason, error.retryable) == (reason, True)
    assert await exported(world, f'txcoord_timeouts_total{{kind="{kind}"}}') == 1
    assert await exported(world, f'txcoord_aborts_total{{reason="{reason}"}}') == 1
    assert await exported(world, 'txcoord_transactions_total{outcome="aborted"}') == 1


@pytest.mark.parametrize("set_on", ["daemon", "transaction"])
async def test_transaction_timeout(world, client, set_on):
    if set_on == "daemon":
        await world.start_daemon(transaction_timeout_s=0.1)
    assert await exported(world, 'txcoord_timeouts_total{kind="transaction"}') == 0
    await client.outcome(operation_id="connect first")
    with pytest.raises(TransactionAborted) as caught:
        async with client.transaction(timeout=0.1 if set_on == "transaction" else None):
            await until(lambda: world.daemon.engine.stats.aborts)
    await assert_counted(world, caught.value, AbortReason.TRANSACTION_TIMEOUT, "transaction")


@pytest.mark.parametrize("form", ["block", "transact"])
async def test_prepare_timeout_and_the_late_prepare_is_undone(world, client, form):
    await world.start_daemon(prepare_timeout_s=0.1)
    counter, go_on = await world.start(world.counter("a")), asyncio.Event()
    prepare = counter.resource.prepare

    async def slow_prepare(transaction_id):
        await go_on.wait()
        return await prepare(transaction_id)

    counter.resource.prepare = slow_prepare
    with pytest.raises(TransactionAborted, match='No vote from "a"') as caught:
        if form == "transact":
            await client.transact([Call("a", "add", {"amount": 1})], attempts=1)
        async with client.transaction():
            await client.call("a", "add", amount=1)
    await assert_counted(world, caught.value, AbortReason.PREPARE_TIMEOUT, "prepare")
    go_on.set()
    await until(lambda: not counter.resource._open.locks.table.locks)
    assert await client.transact([Call("a", "get")], timeout=60) == [0]


async def test_lock_timeout_aborts_a_holder_once_it_blocks_someone(world, client):
    await world.start(world.counter("held", lock_timeout=0.001))
    await client.call("held", "set", value=1)
    with pytest.raises(TransactionAborted, match="'numbers/k' at held") as caught:
        async with client.transaction():
            await client.call("held", "add", amount=1)
            assert await elsewhere(lambda: client.transact([Call("held", "get")])) == [1]
    await assert_counted(world, caught.value, AbortReason.LOCK_TIMEOUT, "lock")
    labels = {"participant": "held", "kind": "lock"}
    assert REGISTRY.get_sample_value("txcoord_participant_lock_timeouts_total", labels) == 1


async def test_lock_acquire_timeout_aborts_the_waiter(world, client):
    await world.start(world.counter("wanted", lock_acquire_timeout=0.01))
    async with client.transaction():
        await client.call("wanted", "add", amount=1)
        with pytest.raises(TransactionAborted, match="'numbers/k' at wanted") as caught:
            await elsewhere(lambda: client.transact([Call("wanted", "get")], attempts=1))
    await assert_counted(world, caught.value, AbortReason.LOCK_ACQUIRE_TIMEOUT, "lock_acquire")
    assert await client.call("wanted", "get") == 1


async def test_confirmation_is_retried_reported_as_stuck_and_never_given_up(world, client):
    await world.start_daemon(confirmation_retry_delay_s=0.01, confirmation_retry_limit=2)
    counter = await world.start(world.counter("sticky", lock_timeout=0.001))
    commit = counter.resource.commit

    async def refuse(_):
        raise OSError("not now")

    counter.resource.commit = refuse
    await client.call("sticky", "set", value=1)
    reader = asyncio.create_task(client.send(Call("sticky", "get"), timeout=60))
    await until(lambda: exported(world, "txcoord_stuck_transactions"))
    assert await exported(world, "txcoord_confirmation_retries_total") >= 2
    labels = {"participant": "sticky"}
    await until(lambda: REGISTRY.get_sample_value("txcoord_participant_in_doubt_branches", labels))
    counter.resource.commit = commit
    assert await reader == 1
    await world.settled()
    assert await exported(world, "txcoord_stuck_transactions") == 0
