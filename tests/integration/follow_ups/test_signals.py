import contextlib

import pytest

from participant_sdk import (
    Call,
    Query,
    SagaFinished,
    TransactionAborted,
    TransactionOption,
    Wait,
)


async def test_a_signal_is_sent_exactly_if_its_transaction_commits(world, client):
    await world.start(world.counter("a"))
    saga = await client.start_saga([Wait("n"), Query("a", "get"), Wait("n"), Wait("n")])
    async with client.transaction() as tx:
        await saga.signal("n", "aborted")
        tx.abort()
    async with client.transaction():
        await saga.signal("n", 1, signal_id="first")
        await saga.signal("n", 1, signal_id="first")
        await client.call("a", "add", amount=5)
        assert (await saga.report()).results == []
    await world.start_daemon()
    async with client.transaction():
        for value, signal_id in [(1, "first"), (2, None), (3, None)]:
            await saga.signal("n", value, signal_id=signal_id)
    assert await saga.result() == [1, 5, 2, 3]


async def test_a_method_can_signal_and_so_can_the_transaction_that_starts_the_saga(world, client):
    a = world.participant("a")

    @a.method(TransactionOption.CREATE_OR_JOIN, compensate=None)
    async def approve(order: str) -> None:
        await (await a.client.saga(operation_id=order)).signal("go", order)

    await world.start(a)
    async with client.transaction():
        short = await client.start_saga([Wait("go")])
        await short.signal("go", "at once")
        steps = [Wait("first"), Call("a", "approve", {"order": "own"}), Wait("go")]
        saga = await client.start_saga(steps, operation_id="own")
        await saga.signal("first")
    assert (await short.result(), await saga.result()) == (["at once"], [None, None, "own"])


async def test_a_signal_that_is_refused_aborts_its_transaction(world, client):
    await world.start(world.counter("a"))
    saga = await client.start_saga([Wait("go")])
    with pytest.raises(TransactionAborted, match="no wait for"):
        async with client.transaction():
            await client.call("a", "add", amount=1)
            await saga.signal("go", "refused with the next")
            await saga.signal("other")
    with pytest.raises(TransactionAborted, match="READ_ONLY_VIOLATED"):
        async with client.transaction(read_only=True):
            await saga.signal("go")
    with pytest.raises(TransactionAborted, match="SAGA_FINISHED"):
        async with client.transaction():
            await client.call("a", "add", amount=1)
            await saga.signal("go", "too late")
            async with client.transaction(TransactionOption.SUPPRESS):
                await saga.signal("go", "sooner")
    with pytest.raises(TransactionAborted, match="already completed"):
        async with client.transaction():
            with contextlib.suppress(SagaFinished):
                await saga.signal("go")
    assert (await saga.result(), await client.call("a", "get")) == (["sooner"], 0)
