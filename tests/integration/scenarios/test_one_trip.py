"""Blocks that use participants in their own process."""

import asyncio
import contextvars

import pytest

from coordinator.core.transactions.local_branches import LocalBranches
from participant_sdk import AbortReason, Client, Outcome, Overloaded, TransactionAborted
from participant_sdk._base import untold
from participant_sdk._base.connection import Session
from participant_sdk._context.scope import ambient_transaction
from tests.support.waiting import until
from txcoord.wire.failures import Refused, reasons


def add(participant, amount, key="k"):
    def change(number):
        number.value += amount

    return participant.numbers[key].update(change)


@pytest.fixture
async def pair(world):
    return await world.start(world.counter("left"), world.counter("right"))


@pytest.fixture
def no_timer(monkeypatch):
    monkeypatch.setattr(untold, "_TICK_S", 600)


async def values(client):
    return [await client.call(name, "get") for name in ("left", "right")]


async def test_block_sends_one_request(world, client, pair, no_timer, monkeypatch):
    sent, tell = [], Session.tell
    monkeypatch.setattr(
        Session, "tell", lambda s, request: (sent.append(request), tell(s, request))
    )
    async with client.transaction():
        await add(pair[0], -1)
        await add(pair[1], 1)
    assert [kind for request in sent if (kind := request.WhichOneof("kind"))] == ["commit"]
    await world.settled()
    assert await values(client) == [-1, 1]
    assert not world.core.stats.confirmation_retries


async def test_block_that_lasts_shows_with_its_branches_and_can_be_aborted(world, client, pair):
    with pytest.raises(TransactionAborted) as raised:
        async with client.transaction():
            await add(pair[0], 1)
            undecided = world.core.transactions.open
            await until(lambda: any("left" in t.branches for t in undecided.values()))
            world.daemon.engine.epoch.step(
                world.daemon.engine.epoch.core.on_call_abandoned, next(iter(undecided))
            )
            await until(lambda: not pair[0]._host.branches.table)
    assert raised.value.reason is AbortReason.ORPHAN_CALL
    assert await client.call("left", "get") == 0


async def test_asking_about_ones_own_block_does_not_abort_it(client, pair, no_timer):
    async with client.transaction() as transaction:
        await add(pair[0], 1)
        assert await client.outcome(transaction.id) is Outcome.PENDING
    assert await values(client) == [1, 0]


async def test_call_and_header_reach_the_local_branch(client, pair, no_timer):
    async with client.transaction() as transaction:
        await add(pair[0], 1)
        assert await client.call("left", "add", amount=1) == 2
        await add(pair[1], 5)
        [header] = transaction.headers().values()
        async with pair[1].join(header):
            await add(pair[1], 5)
    assert await values(client) == [2, 10]


async def test_deadlock_is_found_without_waiting_for_the_timer(client, pair, no_timer):
    both_hold = asyncio.Barrier(2)

    async def cross(first, second):
        async with client.transaction():
            await add(first, 1)
            await both_hold.wait()
            await add(second, 1)

    older, younger = await asyncio.gather(cross(*pair), cross(*pair[::-1]), return_exceptions=True)
    assert (older, younger.reason) == (None, AbortReason.DEADLOCK)


async def test_refused_commit_undoes_its_prepared_branches(world, no_timer):
    await world.start_daemon(max_open=1)
    client = await world.client()
    left = await world.start(world.counter("left"))
    async with client.transaction() as holder:
        await until(lambda: holder.id in world.core.transactions.open)

        async def refused():
            async with client.transaction():
                await add(left, 1)

        with pytest.raises(Overloaded):
            await asyncio.create_task(refused(), context=contextvars.Context())
        assert not left._host.branches.table
    assert await client.call("left", "get") == 0


async def test_caller_that_is_cancelled_after_its_commit_still_applies_it(
    world, client, pair, monkeypatch
):
    tell = Session.tell

    def tell_and_cancel(session, request):
        tell(session, request)
        if request.HasField("commit"):
            task.cancel()

    async def transfer():
        async with client.transaction():
            await add(pair[0], -1)
            await add(pair[1], 1)

    monkeypatch.setattr(Session, "tell", tell_and_cancel)
    await asyncio.wait([task := asyncio.create_task(transfer())])
    await world.settled()
    assert task.cancelled() and not world.core.stats.confirmation_retries
    assert await values(client) == [-1, 1]


async def test_begin_is_answered_only_if_it_is_refused(world, client, pair, monkeypatch):
    heard, on_batch = [], Session._on_batch

    def note(session, batch):
        heard.extend(reply.WhichOneof("kind") for reply in batch.replies)
        on_batch(session, batch)

    monkeypatch.setattr(Session, "_on_batch", note)
    async with Client(world.address) as own, own.transaction():
        await own.call("left", "add", amount=1)
    assert list(filter(None, heard)) == ["call", "commit"]


async def test_refusal_of_begin_reaches_a_call_on_another_stream(world, client, pair, monkeypatch):
    def refuse(*_):
        raise Refused(reasons.REASON_OVERLOADED, "No room.")

    await values(client)
    monkeypatch.setattr(type(world.core.transactions), "check_room", refuse)
    with pytest.raises(Overloaded, match="No room"):
        async with client.transaction():
            await pair[1].client.call("left", "add", amount=1)


async def test_work_that_comes_just_as_its_branch_is_refused_reads_nothing(
    client, pair, monkeypatch
):
    def refuse(*_):
        raise Refused(reasons.REASON_PARTICIPANT_UNAVAILABLE, "It is on another replica.")

    async def read():
        await pair[0].numbers["k"].read(seen.append)

    async def read_at_the_refusal(root):
        while root._told is None or not root._told.done():
            await asyncio.sleep(0)
        await read()

    seen = []
    await client.call("left", "set", value=1)
    monkeypatch.setattr(LocalBranches, "_enlist", refuse)
    with pytest.raises(TransactionAborted, match="another replica"):
        async with client.transaction():
            await client.call("right", "add", amount=1)
            late = read_at_the_refusal(ambient_transaction())
            await asyncio.gather(read(), late, return_exceptions=True)
    assert not seen
