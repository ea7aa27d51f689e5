import asyncio
import contextlib
import threading

import pytest

from participant_sdk import (
    AbortReason,
    Call,
    TransactionAborted,
    TransactionEnded,
    current_transaction,
    sync,
)
from tests.support.waiting import until


async def test_callbacks_run_in_order_after_the_commit_and_outside_it(world, client, caplog):
    await world.start(world.counter("a"))
    heard = []

    async def read():
        heard.append((current_transaction(), await client.call("a", "get")))

    async with client.transaction() as tx:
        tx.on_commit(read)
        tx.on_commit(lambda: {}["from the callback"])
        await asyncio.to_thread(tx.on_commit, read)
        tx.on_commit(lambda: heard.append(asyncio.get_running_loop()))
        await client.call("a", "add", amount=1)
        assert not heard
    assert heard == [(None, 1), (None, 1), asyncio.get_running_loop()]
    assert "from the callback" in caplog.text
    with pytest.raises(TransactionEnded):
        tx.on_commit(read)


async def test_no_callback_runs_after_an_abort(client):
    heard = []
    async with client.transaction() as tx:
        tx.on_commit(lambda: heard.append("aborted"))
        tx.abort()
    with contextlib.suppress(KeyError):
        async with client.transaction() as tx:
            tx.on_commit(lambda: heard.append("raised"))
            raise KeyError
    with pytest.raises(TransactionAborted, match="takes a function, not None"):
        async with client.transaction() as tx:
            tx.on_commit(lambda: heard.append("doomed"))
            with contextlib.suppress(TypeError):
                tx.on_commit(None)
    assert not heard


async def test_blocking_code_hears_on_its_own_thread_and_only_of_the_last_attempt(world):
    a, heard, attempts = world.counter("a"), [], []

    @a.method
    async def fail_once() -> None:
        if len(attempts) == 1:
            raise TransactionAborted(AbortReason.DEADLOCK, "once")

    await world.start(a)

    def program():
        def attempt():
            attempts.append(number := len(attempts))
            current_transaction().on_commit(lambda: heard.append((number, threading.get_ident())))
            client.call("a", "fail_once")

        with sync.Client(world.address) as client:
            client.run(attempt)
            with client.transaction():
                attempt()
        assert heard == [(1, threading.get_ident()), (2, threading.get_ident())]

    await asyncio.to_thread(program)


@pytest.mark.parametrize("writes", [True, False])
async def test_a_method_or_a_joined_handler_hears_of_its_callers_commit(world, client, writes):
    a, heard = world.counter("a"), []

    @a.method
    def work(what: str) -> None:
        current_transaction().on_commit(lambda: heard.append(what))
        if writes:
            sync.wait(a.numbers["k"].update(lambda number: setattr(number, "value", 1)))

    await world.start(a)
    for commits in (False, True):
        async with client.transaction() as tx:
            await client.call("a", "work", what="called")
            async with a.join(tx.headers()["txcoord-context"]) as joined:
                joined.on_commit(lambda: heard.append("joined"))
            assert not heard
            if not commits:
                tx.abort()
    await until(lambda: len(heard) == 2)
    await client.transact([Call("a", "work", {"what": "listed"})])
    await until(lambda: heard == ["called", "joined", "listed"])


async def test_a_method_that_missed_the_decision_asks_for_it(world, client):
    a, heard = world.counter("a"), []

    @a.method
    async def work() -> None:
        current_transaction().on_commit(lambda: heard.append("committed"))

    await world.start(a, world.counter("b"))
    a._host.branches.on_commit = lambda *_: a._runner.attacher.attachment.end("cut")
    await client.transact([Call("a", "work"), Call("b", "add", {"amount": 1})])
    await until(lambda: heard == ["committed"])


async def test_a_blocking_client_that_holds_up_an_event_loop_still_hears(world):
    heard = []

    async def notebook_cell():
        with sync.Client(world.address) as client, client.transaction() as tx:
            tx.on_commit(lambda: heard.append("committed"))

    await asyncio.to_thread(asyncio.run, notebook_cell())
    assert heard == ["committed"]
