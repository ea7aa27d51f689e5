import asyncio
import subprocess
import sys

import pytest

from participant_sdk import (
    AbortReason,
    Call,
    Client,
    Outcome,
    TransactionAborted,
    TransactionInDoubt,
    TransactionOption,
)
from participant_sdk.testing import LocalCoordinator
from tests.support.waiting import until
from tests.support.world import World


@pytest.fixture
async def local():
    async with LocalCoordinator() as local:
        yield local


@pytest.fixture
async def client(local, tmp_path):
    world = World(tmp_path)
    world.address = local.address
    counter = world.counter("a")

    @counter.method(TransactionOption.SUPPRESS)
    async def ping() -> str:
        return "pong"

    @counter.method
    async def nested() -> None:
        await counter.client.call("a", "set", value=1)

    await world.start(counter)
    async with Client(local.address) as client:
        yield client
    await world.close()


async def in_block(client):
    async with client.transaction():
        await client.call("a", "set", value=1)


FORMS = {
    "block": in_block,
    "run": lambda client: client.run(lambda: client.call("a", "set", value=1), attempts=1),
    "transact": lambda client: client.transact([Call("a", "set", {"value": 1})], attempts=1),
    "nesting transact": lambda client: client.transact([Call("a", "nested")], attempts=1),
    "call": lambda client: client.call("a", "set", value=1),
}


async def test_every_form_can_be_aborted_for_any_reason(local, client):
    for form in FORMS.values():
        for reason in set(AbortReason) - {AbortReason.NEEDS_SEPARATE_PREPARE}:
            fault = local.abort_next(reason, retryable=False)
            with pytest.raises(TransactionAborted) as raised:
                await form(client)
            assert raised.value.reason is reason
            assert fault.transaction_ids == [raised.value.transaction_id]
            assert await client.outcome(raised.value.transaction_id) is Outcome.ABORTED
    assert await client.call("a", "get") == 0


@pytest.mark.parametrize("form", FORMS)
async def test_an_outcome_can_be_put_in_doubt_either_way(local, client, form):
    for committed, truth in ((False, Outcome.ABORTED), (True, Outcome.COMMITTED)):
        local.doubt_next(committed=committed)
        with pytest.raises(TransactionInDoubt) as raised:
            await FORMS[form](client)
        assert await client.outcome(raised.value.transaction_id) is truth
        assert await client.call("a", "get") == committed


@pytest.mark.parametrize("committed", [True, False])
async def test_an_operation_in_doubt_applies_once_when_repeated(local, client, committed):
    local.doubt_next(committed=committed)
    calls = [Call("a", "add", {"amount": 5})]
    with pytest.raises(TransactionInDoubt):
        await client.transact(calls, operation_id="order-1")
    assert await client.transact(calls, operation_id="order-1") == [5]


async def test_retries_use_up_a_forced_abort(local, client):
    fault = local.abort_next(AbortReason.DEADLOCK, times=2)
    assert await client.call("a", "ping") == "pong"
    assert fault.transaction_ids == []
    assert await client.run(lambda: client.call("a", "add", amount=5)) == 5
    assert len(fault.transaction_ids) == 2


def test_misuse_is_named():
    local = LocalCoordinator()
    with pytest.raises(RuntimeError, match="not running"):
        _ = local.address
    with pytest.raises(ValueError, match="AbortReason"):
        local.abort_next("deadlock")
    with pytest.raises(ValueError, match="times"):
        local.doubt_next(committed=True, times=0)


def test_a_coordinator_prints_nothing_and_needs_no_pytest():
    script = """
import asyncio, logging, sys, structlog
from participant_sdk import Client, sync
from participant_sdk.testing import LocalCoordinator, contracts
async def on_a_loop_of_its_own():
    # gRPC may report an earlier loop's last event here, which is beyond the SDK's reach.
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    async with Client(local.address) as client, client.transaction():
        pass
with LocalCoordinator() as local, sync.Client(local.address) as client:
    client.run(lambda: None)
    for _ in range(20):
        asyncio.run(on_a_loop_of_its_own())
assert not (logging.root.handlers or structlog.is_configured() or "pytest" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


async def test_a_store_of_a_real_coordinator_is_refused_and_left_as_it_was(local, world):
    real_address = world.address
    await world.stop(await world.start(world.counter("a")))
    world.address = local.address
    stray = await world.start(world.counter("a"), attached=False)
    with pytest.raises(TransactionAborted, match="belongs to a real coordinator"):
        await stray.client.call("a", "set", value=1)
    await world.stop(stray)
    world.address = real_address
    assert (await world.start(world.counter("a"), attached=False)).is_attached


async def test_a_branch_that_an_earlier_test_left_prepared_is_aborted(local, world):
    async def never(_):
        prepared.set()
        await asyncio.Event().wait()

    prepared = asyncio.Event()
    async with LocalCoordinator() as earlier:
        world.address = earlier.address
        killed = await world.start(world.counter("a"))
        killed.resource.commit = never
        calling = asyncio.create_task(killed.client.call("a", "set", value=1))
        await prepared.wait()
        calling.cancel()
    await until(lambda: not killed.is_attached)
    await world.stop(killed)
    world.address = local.address
    later = await world.start(world.counter("a"))
    assert await later.client.transact([Call("a", "add", {"amount": 5})], attempts=1) == [5]
