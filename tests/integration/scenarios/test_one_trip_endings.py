"""What may still happen to a block with local branches once it has asked to commit."""

import asyncio
import shutil

import pytest

from participant_sdk import TransactionAborted, TransactionEnded
from participant_sdk._base.connection import Session
from participant_sdk._client import interactive
from tests.integration.scenarios.test_one_trip import add, values
from tests.support.waiting import until


async def test_work_that_comes_after_the_request_does_not_turn_a_commit_into_an_abort(
    world, client, monkeypatch
):
    left = await world.start(world.counter("left"))
    asked, heard, tell = asyncio.Event(), [], Session.tell

    def tell_and_signal(session, request):
        tell(session, request)
        if request.HasField("commit"):
            asked.set()

    async def straggle():
        await asked.wait()
        with pytest.raises(TransactionEnded):
            await add(left, 10)

    monkeypatch.setattr(Session, "tell", tell_and_signal)
    async with client.transaction() as transaction:
        await add(left, 1)
        transaction.on_commit(lambda: heard.append("committed"))
        straggler = asyncio.create_task(straggle())
    await straggler
    assert await client.call("left", "get") == 1
    assert heard == ["committed"]


async def test_older_copy_of_the_log_cannot_undo_a_prepared_branch_through_its_caller(
    world, client, monkeypatch
):
    left = await world.start(world.counter("left"))
    await client.call("left", "set", value=0)
    await world.settled()
    shutil.copytree(world.folder / "log", world.folder / "older")
    for _ in range(3):
        await client.call("left", "set", value=0)
    await world.settled()
    ask, resolve, may_attach = Session.ask, interactive.resolve, asyncio.Event()
    scan = left._host.resource.scan

    async def lose_reply(asked):
        assert (await asked).HasField("commit")
        await world.stop_daemon()

    async def restore_and_resolve(*given):
        shutil.rmtree(world.folder / "log")
        shutil.copytree(world.folder / "older", world.folder / "log")
        await world.start_daemon()
        return await resolve(*given)

    async def scan_later():
        await may_attach.wait()
        return await scan()

    def ask_in_vain(session, request, deadline_s):
        asked = ask(session, request, deadline_s)
        is_commit = request.HasField("commit")
        return asyncio.create_task(lose_reply(asked)) if is_commit else asked

    monkeypatch.setattr(Session, "ask", ask_in_vain)
    monkeypatch.setattr(interactive, "resolve", restore_and_resolve)
    monkeypatch.setattr(left._host.resource, "scan", scan_later)
    # Nothing has yet shown this log that it is behind.
    with pytest.raises(TransactionAborted) as raised:
        async with client.transaction():
            await add(left, 1)
    may_attach.set()
    await until(lambda: world.core.participants.records["left"].quarantined)
    assert raised.value.transaction_id in (await scan()).prepared


async def test_commit_that_never_arrives_frees_its_prepared_branches(world, client, monkeypatch):
    left, right = await world.start(world.counter("left"), world.counter("right"))
    tell = Session.tell

    def lose_commit(session, request):
        if request.HasField("commit"):
            session.end("cut")
        else:
            tell(session, request)

    monkeypatch.setattr(Session, "tell", lose_commit)
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            await add(left, -1)
            await add(right, 1)
    await world.settled()
    assert await values(client) == [0, 0]
