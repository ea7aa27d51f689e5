import asyncio
import contextlib
import threading

import pytest

from participant_sdk import (
    AbortReason,
    Call,
    Client,
    InvalidRequest,
    OperationIdConflict,
    Participant,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
    TransactionNotAllowed,
    TransactionOption,
    TransactionRequired,
    UnknownMethod,
    UnknownSaga,
    current_transaction,
    sync,
)
from tests.support.waiting import until


def do(what):
    return Call("desk", "do", {"what": what})


async def delivered(world, desk):
    """The journal, once nothing is left to deliver."""
    await until(lambda: not world.core.sagas.table.size_bytes)
    return [line.removeprefix("do ") for line in await desk.journal()]


async def test_a_call_happens_once_and_only_if_its_transaction_commits(world, desk, client):
    desk.script["do kept"] = [ValueError("not yet")]
    async with client.transaction() as tx:
        tx.enqueue(do("aborted"))
        tx.abort()
    with contextlib.suppress(KeyError):
        async with client.transaction() as tx:
            tx.enqueue(do("raised"))
            raise KeyError
    async with client.transaction() as tx:
        tx.enqueue(do("kept"))
    assert await delivered(world, desk) == ["kept"]
    first, second = desk.seen("do kept")
    assert first.idempotency_key == second.idempotency_key
    with pytest.raises(TransactionEnded):
        tx.enqueue(do("late"))


async def test_methods_handlers_and_bare_threads_can_enqueue(world, desk, client):
    a = world.counter("a")

    @a.method
    def send(what: str) -> None:
        current_transaction().enqueue(do(what), order_key="k")

    await world.start(a)
    for commits in (False, True):
        async with client.transaction() as tx:
            await client.call("a", "send", what="method")
            async with a.join(tx.headers()["txcoord-context"]) as joined:
                joined.enqueue(do("handler"), order_key="k")
            thread = threading.Thread(target=lambda: tx.enqueue(do("thread"), order_key="k"))
            thread.start()
            thread.join()
            if not commits:
                tx.abort()
    await client.transact([Call("a", "send", {"what": "listed"})])
    assert await delivered(world, desk) == ["method", "handler", "thread", "listed"]
    with pytest.raises(TransactionRequired):
        await client.call("a", "send", what="alone")


async def test_only_the_attempt_that_commits_enqueues(world, desk):
    desk.script["do first"] = [TransactionAborted(AbortReason.DEADLOCK, "once")]

    def program():
        def attempt():
            current_transaction().enqueue(do(f"attempt {len(desk.calls)}"))
            client.call("desk", "do", what="first")

        with sync.Client(world.address) as client:
            client.run(attempt, operation_id="once", request=None)
            client.run(attempt, operation_id="once", request=None)

    await asyncio.to_thread(program)
    assert await delivered(world, desk) == ["first", "attempt 1"]


async def test_a_failing_call_holds_up_only_its_key(world, desk, client):
    desk.script["do a1"] = [ValueError("down")] * 100
    for what in ("a1", "b1", "a2", "b2"):
        async with client.transaction() as tx:
            tx.enqueue(do(what), order_key=what[0])
    await until(lambda: desk.seen("do b2"))
    assert not desk.seen("do a2")
    desk.script.clear()
    assert await delivered(world, desk) == ["b1", "b2", "a1", "a2"]


async def test_each_namespace_has_order_keys_of_its_own(world, desk):
    shop = Participant("shop", address=world.address, namespace="shop")

    @shop.method
    async def send(what: str) -> None:
        current_transaction().enqueue(do(what), order_key="order-17")

    await world.start(shop)
    desk.script["do first"] = [ValueError("down")] * 100
    async with shop.client.transaction() as tx:
        tx.enqueue(do("first"), order_key="order-17")
    async with Client(world.address, namespace="billing") as billing:
        await billing.transact([Call("shop", "send", {"what": "second"})])
        async with billing.transaction() as tx:
            tx.enqueue(do("bill"), order_key="order-17")
    await until(desk.journal)
    desk.script.clear()
    assert await delivered(world, desk) == ["bill", "first", "second"]


async def test_a_delay_outlasts_a_restart(world, desk, client):
    began_s = asyncio.get_running_loop().time()
    async with client.transaction() as tx:
        tx.enqueue(do("later"), delay=0.6)
    await world.start_daemon()
    await until(lambda: desk.calls)
    assert asyncio.get_running_loop().time() - began_s >= 0.6
    assert await delivered(world, desk) == ["later"]


BAD = [
    (Call("desk", "nope"), {}, UnknownMethod, "nope"),
    (Call("nobody", "do"), {}, UnknownMethod, "nobody"),
    (do(1), {}, InvalidRequest, "do not fit desk.do"),
    (do(object()), {}, InvalidRequest, "JSON"),
    (("desk", "do"), {}, InvalidRequest, "Expected a Call"),
    (do("a"), {"delay": -1}, InvalidRequest, "delay is in seconds"),
    (do("a"), {"delay": float("nan")}, InvalidRequest, "delay is in seconds"),
    (do("a"), {"order_key": 17}, InvalidRequest, "order key must be a string"),
]


@pytest.mark.parametrize("in_method", [False, True])
async def test_a_bad_call_aborts_its_transaction(world, desk, client, in_method):
    a = world.counter("a")

    @a.method
    async def send(index: int) -> None:
        with contextlib.suppress(InvalidRequest):
            current_transaction().enqueue(BAD[index][0], **BAD[index][1])

    await world.start(a)
    for index, (_, _, error, text) in enumerate(BAD):
        with pytest.raises((error, TransactionAborted), match=text):
            async with client.transaction() as tx:
                await client.call("a", "add", amount=1)
                tx.enqueue(do("good"))
                await (client.call("a", "send", index=index) if in_method else send(index))
    assert (await client.call("a", "get"), await delivered(world, desk)) == (0, [])


@pytest.mark.parametrize(
    ("call", "fitting"), [(do("a"), 1_000), (do("a" * 400_000), 2)], ids=["count", "size"]
)
async def test_past_the_limits_it_is_refused_at_once(desk, client, call, fitting):
    with pytest.raises(TransactionAborted):
        async with client.transaction() as tx:
            for _ in range(fitting):
                tx.enqueue(call)
            with pytest.raises(InvalidRequest, match="1,000 calls and sagas, 1 MiB"):
                tx.enqueue(call)
    assert not desk.calls


async def test_read_only_work_cannot_enqueue(desk, client):
    with pytest.raises(TransactionAborted, match="READ_ONLY_VIOLATED"):
        async with client.transaction(read_only=True) as tx:
            tx.enqueue(do("a"))
    with pytest.raises(TransactionAborted, match="READ_ONLY_VIOLATED"):
        async with client.transaction(), client.transaction(read_only=True):
            await client.start_saga([desk.step("a")])


async def test_an_older_coordinator_gets_nothing_that_it_would_ignore(world, desk, client):
    a = world.participant("a")
    a.method(name="send")(lambda: current_transaction().enqueue(do("a")))
    await world.start(a)
    a._host.branches.takes_follow_ups = False
    with pytest.raises(TransactionAborted, match="newer coordinator"):
        await client.transact([Call("a", "send")])
    with pytest.raises(TransactionAborted, match="newer coordinator"):
        async with client.transaction() as tx:
            await client.call("desk", "read")
            tx.enqueue(do("a"))
            tx._local.session.latest.takes_follow_ups = False


async def test_a_saga_exists_exactly_if_its_transaction_commits(desk, client):
    async with client.transaction() as tx:
        aborted = await client.start_saga([desk.step("a")], operation_id="order")
        tx.abort()
    with pytest.raises(UnknownSaga):
        await aborted.result()
    async with client.transaction():
        saga = await client.start_saga([desk.step("b")], operation_id="order")
        promised_id = saga.id
        with pytest.raises(TransactionNotAllowed, match="until its transaction commits"):
            await saga.result()
    assert (await saga.result(), saga.id) == (["do b"], promised_id)
    async with client.transaction():
        repeat = await client.start_saga([desk.step("b")], operation_id="order")
    assert (await repeat.result(), repeat.id) == (["do b"], saga.id)
    with pytest.raises((OperationIdConflict, TransactionAborted), match="order"):
        async with client.transaction():
            await client.start_saga([desk.step("c")], operation_id="order")
    assert await desk.journal() == ["do b"]


async def test_a_method_can_start_a_saga_and_name_it(world, desk, client):
    a = world.participant("a")

    @a.method(TransactionOption.CREATE_OR_JOIN)
    async def order(method: str) -> str:
        return (await a.client.start_saga([desk.step("a", compensate=method)])).id

    await world.start(a)
    with pytest.raises(TransactionError, match="nope"):
        await client.call("a", "order", method="nope")
    saga = await client.saga(await client.call("a", "order", method="undo"))
    assert await saga.result() == await desk.journal() == ["do a"]
