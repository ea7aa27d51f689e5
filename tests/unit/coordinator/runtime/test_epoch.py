import asyncio

import pytest

from coordinator.core import ByteLimits
from coordinator.runtime import epoch
from participant_sdk import Call, Overloaded, TransactionAborted, TransactionOption
from participant_sdk._participant import invocations
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import ExchangeRequest, GetOutcomeRequest, Request
from txcoord.wire.grpc_link import GrpcDialer
from txcoord.wire.link import LinkClosed


async def test_a_flood_of_questions_reaches_the_log_in_small_groups(world):
    log, groups = world.daemon.engine.log, []
    find = log.find

    async def count_and_find(transaction_ids, operation_ids):
        groups.append(len(operation_ids))
        return await find(transaction_ids, operation_ids)

    log.find = count_and_find
    link = await GrpcDialer(world.address).dial_client()
    question = GetOutcomeRequest(operation_id="op")
    requests = [Request(number=n + 1, get_outcome=question) for n in range(5000)]
    await link.send(ExchangeRequest(requests=requests))
    answered = 0
    while answered < len(requests):
        answered += len((await link.receive()).replies)
    await link.close()
    assert sum(groups) == len(requests)
    assert max(groups) < 512


async def test_results_that_await_a_decision_count_as_open_bytes(world, client):
    big, slow, go_on = world.counter("big"), world.counter("slow"), asyncio.Event()
    big.method(name="text")(lambda: "x" * 500_000)
    slow.method(name="wait")(lambda: go_on.wait())
    await world.start(big, slow)
    task = asyncio.create_task(client.transact([Call("big", "text"), Call("slow", "wait")]))
    await until(lambda: world.core.transactions.open_bytes > 500_000)
    go_on.set()
    await task
    assert world.core.transactions.open_bytes == 0


async def store_large_result(world):
    large = world.counter("large")
    large.method(name="text")(lambda: "x" * 600_000)
    await world.start(large)
    client = await world.client()
    await client.transact([Call("large", "text")], operation_id="op")
    return client


async def test_stored_results_are_read_a_few_at_a_time(world):
    await world.start_daemon(bytes=ByteLimits(found=2 << 20))
    client, log, groups = await store_large_result(world), world.daemon.engine.log, []
    ids = [f"op{number}" for number in range(12)]
    for operation_id in ids:
        await client.transact([Call("large", "text")], operation_id=operation_id)
    find = log.find

    async def count_and_find(transaction_ids, operation_ids):
        groups.append(len(operation_ids))
        return await find(transaction_ids, operation_ids)

    log.find = count_and_find
    repeats = (client.transact([Call("large", "text")], operation_id=each) for each in ids)
    assert await asyncio.gather(*repeats) == [["x" * 600_000]] * len(ids)
    assert (sum(groups), max(groups)) == (len(ids), 3)


class Deaf:
    """A client's link that asks for the stored result, and takes no reply until it is told to."""

    def __init__(self, *batch_sizes):
        self.batch_sizes, self.replies, self.hears = list(batch_sizes), 0, asyncio.Event()

    async def receive(self):
        await asyncio.sleep(0.01)
        if not self.batch_sizes:
            await asyncio.Event().wait()
        request = Request(number=1, get_outcome=GetOutcomeRequest(operation_id="op"))
        return ExchangeRequest(requests=[request] * self.batch_sizes.pop(0))

    async def send(self, batch):
        await self.hears.wait()
        self.replies += len(batch.replies)
        if self.replies == 30:
            raise LinkClosed

    async def close(self):
        pass


async def test_a_client_that_does_not_read_is_not_read_either(world, monkeypatch):
    monkeypatch.setattr(epoch, "SLOW_READER_BYTES", 2 << 20)
    client, link = await store_large_result(world), Deaf(*[3] * 10)
    serving = asyncio.create_task(world.daemon.engine.serve_client(link))
    streams = world.daemon.engine.epoch._clients.values()
    await until(lambda: any(stream._shrunk._waiters for stream in streams))
    assert await client.send(Call("large", "get")) == 0
    assert link.batch_sizes
    link.hears.set()
    await serving
    assert link.replies == 30


async def test_of_clients_that_do_not_read_the_worst_loses_its_stream(world, monkeypatch):
    monkeypatch.setattr(epoch, "MAX_UNSENT_BYTES", 9 << 20)
    client, engine = await store_large_result(world), world.daemon.engine
    lesser, worse = (asyncio.create_task(engine.serve_client(Deaf(size))) for size in (8, 16))
    await worse
    assert await client.send(Call("large", "get")) == 0
    assert not lesser.done()
    lesser.cancel()


async def test_a_participant_refuses_results_that_it_has_no_room_to_send(world, monkeypatch):
    monkeypatch.setattr(invocations, "MAX_OWED_BYTES", 2 << 20)
    large = world.counter("large")

    @large.method
    async def text() -> str:
        return "x" * 600_000

    await world.start(large)
    client = await world.client()
    burst = (client.transact([Call("large", "text")], attempts=1) for _ in range(20))
    endings = await asyncio.gather(*burst, return_exceptions=True)
    assert {type(ending) for ending in endings} == {list, Overloaded}
    await world.settled()
    assert await client.transact([Call("large", "text")]) == ["x" * 600_000]


@pytest.mark.parametrize("is_external", [True, False], ids=["external", "no-transaction"])
async def test_a_method_whose_effects_stay_is_never_said_to_have_changed_nothing(
    world, monkeypatch, is_external
):
    monkeypatch.setattr(invocations, "MAX_OWED_BYTES", 0)
    large, runs = world.counter("large"), []
    option = TransactionOption.CREATE_OR_JOIN if is_external else TransactionOption.SUPPRESS

    @large.method(option, external=is_external)
    async def send() -> str:
        runs.append(1)
        return "x" * 20_000

    await world.start(large)
    client = await world.client()
    with pytest.raises(TransactionAborted, match="yet to send") as raised:
        await client.call("large", "send")
    assert (raised.value.retryable, runs) == (False, [1])
