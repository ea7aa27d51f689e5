import asyncio

from participant_sdk import Call
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import ExchangeRequest, GetOutcomeRequest, Request
from txcoord.wire.grpc_link import GrpcDialer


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
