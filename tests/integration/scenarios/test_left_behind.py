"""A resource says that it cannot undo part of a branch."""

import pytest

from coordinator.core.transactions import left_behind
from participant_sdk import (
    Call,
    Command,
    SagaCompensated,
    TransactionAborted,
    TransactionOption,
    current_transaction,
)
from tests.integration.operating.console import cli, report
from tests.support.waiting import until

MESSAGE = "Table `notes` has no transactions."


@pytest.fixture
async def a(world):
    a = world.counter("a")
    a.runs = 0

    @a.method(TransactionOption.CREATE_OR_JOIN)
    async def spill() -> None:
        a.runs += 1
        await a.numbers["k"].update(lambda number: setattr(number, "value", 1))
        a._host.report_heuristic(current_transaction().id, MESSAGE)

    a.spill = spill
    return await world.start(a)


def reported(world):
    return [(h.transaction_id, h.participant) for h in world.core.confirmations.heuristics]


async def aborted_id(client):
    with pytest.raises(TransactionAborted) as caught:
        await client.transact([Call("a", "add", {"amount": 1, "then_raise": True})])
    return caught.value.transaction_id


@pytest.mark.parametrize("form", ["call", "transact", "run", "in its own process"])
async def test_the_caller_is_not_told_that_nothing_changed(world, client, a, form):
    async def call():
        await client.call("a", "spill")

    async def work_here():
        await a.spill()

    with pytest.raises(TransactionAborted, match="cannot undo") as caught:
        await {
            "call": call,
            "transact": lambda: client.transact([Call("a", "spill")]),
            "run": lambda: client.run(call),
            "in its own process": lambda: a.client.run(work_here),
        }[form]()
    assert (caught.value.external, caught.value.retryable, a.runs) == (True, False, 1)
    assert await client.call("a", "get") == 0
    await until(lambda: reported(world) == [(caught.value.transaction_id, "a")])


@pytest.mark.parametrize("calls_out", [False, True])
async def test_nor_if_the_blocks_begin_is_refused(world, a, calls_out):
    await a.client.call("a", "get")
    with pytest.raises(TransactionAborted, match="cannot undo") as caught:
        async with a.client.transaction() as transaction:
            # As when the report overtakes the Begin.
            world.core.outcomes.on_participant_question(transaction.id)
            await a.spill()
            await until(lambda: transaction._local.session.refusals)
            if calls_out:
                await a.client.call("a", "get")
    assert (caught.value.external, caught.value.retryable) == (True, False)


async def test_a_saga_does_not_repeat_such_a_step(client, a):
    with pytest.raises(SagaCompensated, match="cannot undo"):
        await (await client.start_saga([Command("a", "spill", compensate=None)])).result()
    assert a.runs == 1


async def test_it_shows_through_a_restart_until_an_operator_clears_it(world, client, a):
    transaction_id = await aborted_id(client)
    await world.stop_daemon()
    a._host.report_heuristic(transaction_id, MESSAGE)
    await world.start_daemon()
    await until(lambda: not a._host.left_behind.unnoted)
    await world.start_daemon()
    assert "could not undo" in (await cli(world, "status")).stdout
    shown = await report(world, "show", transaction_id)
    assert (shown["state"], shown["decision"]) == ("TRANSACTION_STATE_HEURISTIC", "abort")
    assert MESSAGE in shown["advice"] and "applied" not in shown["advice"]
    assert (await cli(world, "clear", transaction_id, "-y")).exit_code == 0
    await world.start_daemon()
    assert not reported(world)


async def test_a_report_disturbs_no_commit_and_no_transaction_of_others(world, client, a):
    b = await world.start(world.counter("b"))
    async with client.transaction() as transaction:
        await client.call("a", "set", value=5)
        b._host.report_heuristic(transaction.id, MESSAGE)
        await until(lambda: not b._host.left_behind.unnoted)
    a._host.report_heuristic(transaction.id, MESSAGE)
    await until(lambda: not a._host.left_behind.unnoted)
    assert (await client.call("a", "get"), reported(world)) == (5, [])


async def test_reports_past_the_bound_wait_at_their_participant(world, client, a, monkeypatch):
    monkeypatch.setattr(left_behind, "MAX_LEFT_BEHIND_PER_PARTICIPANT", 1)
    first, second = await aborted_id(client), await aborted_id(client)
    for transaction_id in (first, second):
        a._host.report_heuristic(transaction_id, "é" * 10_000)
    await until(lambda: list(a._host.left_behind.unnoted) == [second])
    [heuristic] = world.core.confirmations.heuristics
    assert len(heuristic.left_behind.encode()) == 300
    await cli(world, "clear", first, "-y")
    await until(lambda: reported(world) == [(second, "a")])
