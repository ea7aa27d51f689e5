"""When a one-shot's votes need a round of their own, and whom a one-shot may follow."""

import asyncio

import pytest

from participant_sdk import Call, StateStore, TransactionAborted, TransactionOption
from tests.support.waiting import until
from tests.unit.coordinator.server.rpc.conftest import Api
from txcoord.wire.credentials import Credentials
from txcoord.wire.grpc_link import open_channel

ADD = Call("a", "add", {"amount": 1})


def gated(world, name):
    """A counter whose method `wait` returns once `gate` is set."""
    counter = world.counter(name)
    counter.gate = asyncio.Event()

    @counter.method(TransactionOption.JOIN)
    async def wait(then_raise: bool = False) -> None:
        await counter.gate.wait()
        if then_raise:
            raise ValueError("refused")

    return counter


@pytest.mark.parametrize("keeps_locks", [True, False])
async def test_a_branch_prepares_ahead_of_its_siblings_only_if_it_keeps_its_locks(
    world, client, keeps_locks
):
    store = StateStore(world.folder / "a")
    if not keeps_locks:
        store.prepare_keeps_locks = False
    _, b = await world.start(world.counter("a", store), gated(world, "b"))
    sending = asyncio.create_task(client.transact([ADD, Call("b", "wait")]))
    await until(lambda: world.core.transactions.open)
    [transaction] = world.core.transactions.open.values()
    await until(lambda: transaction.results_json[:1] == ["1"])
    assert bool((await store.scan()).prepared) == keeps_locks
    b.gate.set()
    assert await sending == [1, None]


async def test_a_rerun_in_two_rounds_still_does_not_wait_for_a_duplicate(world):
    a, entered = gated(world, "a"), []

    @a.method(TransactionOption.JOIN)
    async def nest() -> None:
        entered.append(None)
        await until(lambda: len(world.core.transactions.open) == 2 or len(entered) > 1)
        await a.client.call("a", "wait")

    await world.start(a)
    async with open_channel(world.address, Credentials(None, None)) as channel:
        api = Api(channel)
        request = {"calls": [{"participant": "a", "method": "nest"}], "operation_id": "x"}
        first = asyncio.create_task(api.status("Transact", **request, options={"no_wait": True}))
        await until(lambda: entered)
        # It takes the id over when the first attempt is given up.
        second = api("Transact", **request, separate_prepare=True)
        assert await asyncio.wait_for(first, 3) == "UNAVAILABLE/OPERATION_IN_PROGRESS"
        a.gate.set()
        await second


@pytest.mark.parametrize("followers", [0, 1])
async def test_nobody_follows_a_branch_that_is_known_to_have_aborted(world, client, followers):
    a, b = await world.start(world.counter("a"), gated(world, "b"))
    storage, may_write = a.resource._storage, asyncio.Event()
    write, store = storage.write, a.resource._opened()

    async def write_late(changes):
        await may_write.wait()
        await write(changes)

    storage.write = write_late
    attempts = []
    for calls in ([ADD, Call("b", "wait", {"then_raise": True})], *[[ADD]] * followers):
        attempts.append(asyncio.create_task(client.transact(calls, attempts=1)))
        await until(lambda: len(store.prepared) == len(attempts))
    b.gate.set()
    with pytest.raises(TransactionAborted, match="refused"):
        await attempts[0]
    again = asyncio.create_task(client.transact([ADD], attempts=1))
    await until(lambda: store.locks.waits or len(store.prepared) > len(attempts))
    may_write.set()
    assert await again == [1]
    await asyncio.gather(*attempts, return_exceptions=True)
