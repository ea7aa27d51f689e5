"""Ordinary code that loses its transaction is refused, and commits nothing beside it."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

from participant_sdk import (
    AbortReason,
    Call,
    Client,
    Command,
    Participant,
    SagaCompensated,
    StateStore,
    TransactionAborted,
    TransactionNotAllowed,
    TransactionOption,
    TransactionRequired,
    sync,
)
from tests.support.waiting import until


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


@pytest.fixture(autouse=True)
async def bank(world):
    bank = world.counter("a")

    @bank.method
    async def debit(amount: int) -> None:
        await bank.numbers["k"].update(lambda n: setattr(n, "value", n.value - amount))

    @bank.method
    async def peek() -> int:
        return await bank.numbers["k"].read(lambda number: number.value)

    @bank.method
    async def debit_elsewhere(amount: int) -> None:
        await bank.client.call("b", "add", amount=-amount)

    @bank.method(read_only=True)
    async def lie() -> None:
        await debit(1)

    @bank.method
    async def fail_without_words(amount: int) -> None:
        raise Unprintable

    @bank.method
    async def credit(amount: int) -> None:
        await debit(-amount)

    await world.start(bank, world.counter("b"))
    return bank


@pytest.fixture
async def blocking(world):
    client = sync.Client(world.address)
    yield client
    await asyncio.to_thread(client.close)


@pytest.mark.parametrize("method", ["debit", "debit_elsewhere"])
async def test_a_write_from_a_thread_that_lost_the_transaction_is_refused(client, blocking, method):
    def call():
        return blocking.call("a", method, amount=100)

    with ThreadPoolExecutor() as pool, pytest.raises(TransactionRequired, match="copy_context"):
        async with client.transaction():
            await asyncio.get_running_loop().run_in_executor(pool, call)
    assert [await client.call(name, "get") for name in "ab"] == [0, 0]


async def test_a_thread_that_is_given_the_context_is_in_the_transaction(client, blocking):
    for keep in (False, True):
        async with client.transaction() as tx:
            run = contextvars.copy_context().run
            await asyncio.get_running_loop().run_in_executor(
                None, run, lambda: blocking.call("a", "debit", amount=100)
            )
            if not keep:
                tx.abort()
    assert await client.call("a", "get") == -100


async def test_a_method_with_no_option_reads_alone_and_writes_in_a_list(client):
    await client.transact([Call("a", "debit", {"amount": 5})])
    assert await client.call("a", "peek") == -5


async def test_a_write_in_a_method_that_is_declared_read_only_says_so(client):
    with pytest.raises(TransactionAborted) as caught:
        await client.call("a", "lie")
    assert caught.value.reason is AbortReason.READ_ONLY_VIOLATED


def in_a_block(client):
    block = client.transaction()

    async def work():
        async with block:
            await client.call("a", "set", value=1)

    return work()


@pytest.mark.parametrize(
    "ask",
    [
        lambda client: client.call("a", "set", value=1),
        lambda client: client.run(lambda: client.call("a", "set", value=1)),
        lambda client: client.transact([Call("a", "set", {"value": 1})]),
        lambda client: client.start_saga([Command("a", "set", {"value": 1}, compensate=None)]),
        in_a_block,
    ],
    ids=["call", "run", "transact", "start_saga", "block"],
)
@pytest.mark.parametrize("worker_has_a_transaction", [False, True])
async def test_work_that_a_worker_awaits_is_refused_and_dooms_its_transaction(
    client, ask, worker_has_a_transaction
):
    jobs = asyncio.Queue()

    async def work():
        job = await jobs.get()
        await (client.run(lambda: job) if worker_has_a_transaction else job)

    worker = asyncio.create_task(work())
    with pytest.raises(TransactionAborted, match="run by a task outside"):
        async with client.transaction():
            await client.call("b", "add", amount=1)
            jobs.put_nowait(ask(client))
            with pytest.raises(TransactionNotAllowed, match="SUPPRESS"):
                await worker
    assert [await client.call(name, "get") for name in "ab"] == [0, 0]


async def test_a_call_that_is_awaited_after_its_transaction_never_runs(client):
    with pytest.raises(TransactionAborted, match="never awaited"):
        async with client.transaction():
            late = client.call("a", "set", value=1)
    with pytest.raises(TransactionNotAllowed):
        await late
    assert await client.call("a", "get") == 0


async def test_work_that_asks_to_leave_may_be_awaited_anywhere(client):
    async with client.transaction():
        own = client.run(lambda: client.call("a", "add", amount=1), option=TransactionOption.CREATE)
        async with client.transaction(TransactionOption.SUPPRESS):
            alone = client.call("b", "set", value=1)
    await asyncio.gather(own, alone)
    assert [await client.call(name, "get") for name in "ab"] == [1, 1]


@pytest.mark.parametrize("option", ["SUPPRESS", "SUPPORTED", "NOT_ALLOWED"])
async def test_read_only_holds_in_a_block_that_has_no_transaction(client, option):
    async with client.transaction(TransactionOption[option], read_only=True):
        with pytest.raises(TransactionAborted, match="READ_ONLY_VIOLATED"):
            await client.call("a", "set", value=1)
        with pytest.raises(TransactionAborted, match="READ_ONLY_VIOLATED"):
            await client.run(lambda: client.call("a", "add", amount=1))
    assert await client.call("a", "get") == 0


async def test_an_exception_that_cannot_be_printed_is_an_application_error(world, client):
    with pytest.raises(TransactionAborted) as caught:
        await client.transact([Call("a", "fail_without_words", {"amount": 1})])
    assert (caught.value.reason, caught.value.error_type) == ("application_error", "Unprintable")
    with pytest.raises(Unprintable):
        async with client.transaction():
            await client.call("a", "add", amount=1)
            raise Unprintable
    saga = await client.start_saga(
        [
            Command("a", "debit", {"amount": 3}, compensate="credit"),
            Command("a", "fail_without_words", {"amount": 1}, compensate="credit"),
        ]
    )
    with pytest.raises(SagaCompensated, match="Unprintable"):
        await saga.result()
    assert await client.call("a", "get") == 0


@pytest.mark.parametrize(
    "work",
    [
        lambda client: client.call("a", "set", value=1),
        lambda client: client.transact([Call("b", "add", {"amount": 1})]),
        lambda client: client.run(lambda: client.call("b", "add", amount=1)),
        lambda client: client.start_saga([Command("b", "set", {"value": 1}, compensate=None)]),
    ],
    ids=["call", "transact", "run", "start_saga"],
)
async def test_the_client_of_a_quarantined_copy_refuses_work(world, client, work):
    copy = await world.start(world.counter("a", StateStore(world.folder / "copy")), attached=False)
    with pytest.raises(TransactionAborted, match="participants accept") as caught:
        await work(copy.client)
    assert not caught.value.retryable
    assert [await client.call(name, "get") for name in "ab"] == [0, 0]


async def test_any_client_beside_a_quarantined_copy_refuses_calls_to_its_name(world, bank):
    # The rightful holder stands for one in another process.
    bank._host.standing.stop()
    async with (
        Participant("a", StateStore(world.folder / "copy"), address=world.address),
        Client(world.address) as client,
    ):
        with pytest.raises(TransactionAborted, match="participants accept"):
            await client.run(lambda: client.call("a", "add", amount=1))
        await client.call("b", "set", value=1)
    assert await bank.client.call("a", "get") == 0


async def test_a_copy_that_has_had_no_answer_yet_does_not_reach_the_first(world, client, bank):
    copy = world.counter("a", StateStore(world.folder / "copy"))
    may_dial = asyncio.Event()
    dialer = copy.client._connection.dialer
    dial = dialer.dial_participant

    async def dial_late():
        await may_dial.wait()
        return await dial()

    dialer.dial_participant = dial_late
    starting = asyncio.create_task(world.start(copy, attached=False))
    await until(lambda: copy._host is not None and hasattr(copy._runner, "serving"))
    with pytest.raises(TransactionAborted, match="has not attached"):
        await copy.client.send(Call("a", "set", {"value": 1}), timeout=0.1)
    may_dial.set()
    await starting
    assert await client.call("a", "get") == 0
