"""Overload ends when its cause does (rule 27). The rates are rows of `make targets`."""

import asyncio
import random
from functools import partial, wraps

import pytest

from participant_sdk import AbortReason, Call, TransactionAborted, TransactionOption, sync
from participant_sdk._client.block import _code_of
from participant_sdk._participant.participant import host_of
from participant_sdk.resource import Wait
from participant_sdk.state import _waiting
from tests.support.tasks import elsewhere
from tests.support.waiting import until

PATIENT = {"lock_timeout": 3600, "lock_acquire_timeout": 3600}


@pytest.fixture
async def pair(world):
    """Not yet started. Only detection can end a wait."""
    await world.start_daemon(transaction_timeout_s=3600, prepare_timeout_s=3600)
    return world.counter("a", **PATIENT), world.counter("b", **PATIENT)


def waits_at(participant):
    return participant.resource._opened().locks.waits


async def test_no_block_aborts_beside_one_shots_that_list_the_same_order(world, client, pair):
    await world.start(*pair)

    async def block():
        async with client.transaction():
            for name in "ab":
                await client.call(name, "add", amount=1)

    async def repeat(operation):
        for _ in range(5):
            await operation()

    one_shot = partial(client.transact, [Call(name, "add", {"amount": 1}) for name in "ab"])
    await asyncio.gather(*map(repeat, [block, one_shot] * 4))
    assert [await client.call(name, "get") for name in "ab"] == [40, 40]


async def test_a_lone_call_is_run_again_after_a_lock_upgrade(world, client, pair):
    a, both_read, runs = pair[0], asyncio.Barrier(2), []

    @a.method(TransactionOption.CREATE_OR_JOIN)
    async def read_then_update() -> None:
        value = await a.numbers["k"].read(lambda number: number.value)
        runs.append(value)
        if len(runs) <= 2:
            await both_read.wait()
        await a.numbers["k"].update(lambda number: setattr(number, "value", value + 1))

    await world.start(a)
    await asyncio.gather(*(client.call("a", "read_then_update") for _ in range(2)))
    assert (runs, await client.call("a", "get")) == ([0, 0, 1], 2)


@pytest.mark.parametrize(
    ("option", "external"),
    [(TransactionOption.CREATE, True), (TransactionOption.SUPPRESS, False)],
    ids=["external", "no transaction"],
)
async def test_a_lone_call_that_may_have_had_effects_is_run_once(
    world, client, pair, option, external
):
    runs = []

    @pair[0].method(option, external=external)
    async def lose() -> None:
        runs.append(None)
        raise TransactionAborted(AbortReason.LOCK_UPGRADE, "forced")

    await world.start(pair[0])
    with pytest.raises(TransactionAborted):
        await client.call("a", "lose")
    assert len(runs) == 1


async def test_a_lock_serves_one_who_holds_something_before_new_work(
    world, client, pair, monkeypatch
):
    monkeypatch.setattr("participant_sdk._base.places._HEAD_START", 10**9)
    await world.start(*pair)

    async def visit(names):
        return [await client.call(name, "add", amount=1) for name in names][-1]

    async with client.transaction():
        await visit("b")
        new = elsewhere(lambda: client.run(partial(visit, "b")))
        await until(lambda: len(waits_at(pair[1])) == 1)
        holder = elsewhere(lambda: client.run(partial(visit, "ab")))
        await until(lambda: len(waits_at(pair[1])) == 2)
    assert (await holder, await new) == (2, 3)


async def test_only_the_front_of_a_line_that_moves_is_reported(world, client, pair, monkeypatch):
    monkeypatch.setattr(_waiting, "_STOPPED_S", 3600)
    await world.start(pair[0])
    may_commit = asyncio.Semaphore(0)

    async def add():
        await client.call("a", "add", amount=1)
        await may_commit.acquire()

    def reported():
        return sum(len(report.waits) for report in world.core.deadlocks.reports.values())

    runs = asyncio.gather(*(client.run(add) for _ in range(40)))
    await until(lambda: reported() == 39)
    may_commit.release()
    await until(lambda: reported() == _waiting._FRONT)
    monkeypatch.setattr(_waiting, "_STOPPED_S", 0)
    await until(lambda: reported() == 38)
    for _ in range(39):
        may_commit.release()
    await runs


async def test_a_function_that_keeps_deadlocking_takes_turns_and_delays_no_other(
    world, client, pair
):
    await world.start(*pair)
    shuffle = random.Random(0)

    async def crossing():
        for name in shuffle.sample("ab", 2):
            await client.call(name, "add", amount=1)

    await asyncio.gather(*(client.run(crossing) for _ in range(24)))
    [window] = client._connection.pacing.windows.values()
    assert window.width < 8

    everyone = asyncio.Barrier(20)

    async def other():
        assert not window.places.waiting
        await everyone.wait()

    await asyncio.gather(*(client.run(other) for _ in range(20)))


async def test_new_calls_cannot_take_every_thread_of_a_blocking_method(
    world, client, pair, monkeypatch
):
    monkeypatch.setattr("participant_sdk._participant.methods._MAX_THREADS", 2)
    a = pair[0]

    @a.method
    def touch(key: str) -> None:
        sync.wait(a.numbers[key].update(lambda number: None))

    await world.start(a)
    async with client.transaction():
        await client.call("a", "touch", key="k")
        calls = [Call("a", "touch", {"key": "k"})]
        waiters = [elsewhere(lambda: client.transact(calls, attempts=1)) for _ in range(2)]
        await until(lambda: len(waits_at(a)) == 2)
        await client.call("a", "touch", key="other")
    assert await asyncio.gather(*waiters) == [[None], [None]]


async def test_a_long_report_names_every_holder_of_a_full_pool(world, pair):
    await world.start(pair[0])
    holders = [f"holder {n}" for n in range(100)]
    waits = [Wait(f"waiter {n}", holders, "the pool", any_one=True) for n in range(300)]
    host_of(pair[0]).report_waits(waits)
    await until(lambda: world.core.deadlocks.reports)
    [report] = world.core.deadlocks.reports.values()
    assert [list(wait.blockers) for wait in report.waits] == [holders] * 200


def test_functions_with_one_decorator_do_not_take_turns_with_each_other():
    def decorate(function):
        return wraps(function)(lambda: function())

    first, second = decorate(lambda: 1), decorate(lambda: 2)
    assert _code_of(partial(first)) != _code_of(partial(second))
    assert _code_of(decorate(first)) == _code_of(partial(first))
