import asyncio
import uuid
from dataclasses import replace
from decimal import Decimal

import pytest

from coordinator.log.sqlite import SqliteLog
from participant_sdk import (
    AbortReason,
    Command,
    OperationIdConflict,
    Query,
    SagaCompensated,
    SagaEventKind,
    SagaStatus,
    TransactionAborted,
    UnknownSaga,
    current_step,
)
from tests.integration.sagas.desk import HANG, Desk, reaches
from tests.support.waiting import until


def hiccup(message="busy"):
    return TransactionAborted(AbortReason.RESOURCE_ERROR, message)


async def test_steps_run_in_order_and_see_earlier_results(desk, client):
    saga = await client.start_saga([desk.step("a"), Query("desk", "read"), desk.step("b")])
    assert await saga.result() == ["do a", ["do a"], "do b"]
    [step] = desk.seen("do b")
    assert (step.saga_id, step.index, step.results) == (saga.id, 2, ["do a", ["do a"]])
    assert step.undoes is None
    assert await saga.status() is SagaStatus.COMPLETED


async def test_results_are_typed_and_exact(world, client):
    prices = world.participant("prices")

    @prices.method
    async def quote() -> Decimal:
        return Decimal("0.10")

    await world.start(prices)
    saga = await client.start_saga([Query("prices", "quote", returns=Decimal)])
    assert await saga.result() == [Decimal("0.10")]


async def test_a_failed_step_is_not_compensated_and_earlier_ones_are_in_reverse(desk, client):
    desk.script["do c"] = [ValueError("no stock")]
    steps = [desk.step("a"), Query("desk", "read"), desk.step("b"), desk.step("c")]
    saga = await client.start_saga(steps)
    with pytest.raises(SagaCompensated, match=r"step 3. ValueError: no stock") as caught:
        await saga.result()
    assert (caught.value.step, caught.value.reason) == (3, "APPLICATION_ERROR")
    assert await desk.journal() == ["do a", "do b", "undo b", "undo a"]
    [step], [undo] = desk.seen("do b"), desk.seen("undo b")
    assert undo.undoes.idempotency_key == step.idempotency_key != undo.idempotency_key
    assert (undo.undoes.result, undo.undoes.committed) == ("do b", True)
    assert undo.results == step.results


async def test_a_query_cannot_write(desk, client):
    saga = await client.start_saga([Query("desk", "do", {"what": "a"})])
    with pytest.raises(SagaCompensated, match=r"READ_ONLY_VIOLATED"):
        await saga.result()
    assert await desk.journal() == []


async def test_a_retried_step_applies_once_and_history_has_each_attempt(desk, client):
    desk.script["do a"] = [hiccup(), hiccup(), hiccup("still busy")]
    saga = await client.start_saga([desk.step("a")])
    await saga.result()
    assert await desk.journal() == ["do a"]
    [key] = {step.idempotency_key for step in desk.seen("do a")}
    assert str(uuid.UUID(key)) == key
    history = (await saga.report()).history
    assert [(e.kind, e.attempts, e.error and e.error.message, e.result) for e in history] == [
        (SagaEventKind.FAILED, 2, "busy", None),
        (SagaEventKind.FAILED, 1, "still busy", None),
        (SagaEventKind.COMMITTED, 1, None, "do a"),
    ]


async def test_history_is_bounded(world, desk, client):
    await world.start_daemon(confirmation_retry_delay_s=0.001)
    desk.script["do b"] = [hiccup(f"number {n}") for n in range(30)]
    saga = await client.start_saga([desk.step("a"), desk.step("b")])
    await saga.result()
    history = (await saga.report()).history
    assert [e.error.message for e in history[1:-1]] == [f"number {n}" for n in range(10, 30)]


async def test_the_deadline_compensates_a_saga_that_waits_for_a_participant(world, desk, client):
    away = Desk(world, "away")
    await world.stop(await world.start(away.participant))
    saga = await client.start_saga([away.step("b")], timeout=0.1)
    with pytest.raises(SagaCompensated, match=r'SAGA_TIMEOUT.*"away" is not attached'):
        await saga.result()


async def test_past_a_step_that_cannot_be_undone_it_only_goes_forward(world, desk, client):
    await world.start_daemon(confirmation_retry_delay_s=0.02)
    desk.script["do c"] = [ValueError("no")] * 10_000
    saga = await client.start_saga([desk.step("a"), desk.step("b", None), desk.step("c")])
    await reaches(saga, SagaStatus.STUCK)
    assert (await saga.report()).obstacle == "ValueError: no"
    desk.script.clear()
    await saga.result()
    assert await desk.journal() == ["do a", "do b", "do c"]


async def test_a_step_that_cannot_be_undone_may_itself_fail(desk, client):
    desk.script["do b"] = [ValueError("no")]
    saga = await client.start_saga([desk.step("a"), desk.step("b", None)])
    with pytest.raises(SagaCompensated):
        await saga.result()
    assert await desk.journal() == ["do a", "undo a"]


async def test_a_compensation_that_waits_long_for_its_participant_is_stuck(world, desk, client):
    runner = world.core.sagas.runner
    runner.settings = replace(runner.settings, transaction_timeout_s=0.01)
    first = Desk(world, "first")
    await world.start(first.participant)
    desk.script["do b"] = [hiccup()] * 10_000
    saga = await client.start_saga([first.step("a"), desk.step("b")])
    await until(lambda: desk.seen("do b"))
    await world.stop(first.participant)
    desk.script["do b"] = [ValueError("no")] * 100
    await reaches(saga, SagaStatus.STUCK)
    await world.start(first.participant)
    with pytest.raises(SagaCompensated):
        await saga.result()
    assert await first.journal() == ["do a", "undo a"]


async def test_a_step_may_make_nested_calls(world, desk, client):
    outer = world.participant("outer")

    @outer.method
    async def relay() -> str:
        return await outer.client.call("desk", "do", what="a")

    await world.start(outer)
    saga = await client.start_saga([Command("outer", "relay", compensate=None)])
    assert await saga.result() == ["do a"]
    assert await desk.journal() == ["do a"]
    assert desk.seen("do a") == [None]
    assert current_step() is None


async def test_results_past_the_limit_abort_the_step_before_it_commits(desk, client):
    big = [Command("desk", "do", {"what": w, "size": 600_000}, compensate="undo") for w in "ab"]
    saga = await client.start_saga(big)
    with pytest.raises(SagaCompensated, match=r"results of the saga.*1 MiB"):
        await saga.result()
    assert await desk.journal() == ["do a", "undo a"]


async def test_one_operation_id_gives_one_saga(world, desk, client):
    def start(what="a"):
        return client.start_saga([desk.step(what)], operation_id="order-1")

    sagas = await asyncio.gather(*(start() for _ in range(20)))
    await sagas[0].result()
    await world.start_daemon()
    sagas += [await start(), await client.saga(operation_id="order-1")]
    assert len({saga.id for saga in sagas}) == 1
    assert await sagas[-1].result() == await desk.journal() == ["do a"]
    with pytest.raises(OperationIdConflict):
        await start("b")


async def test_a_saga_outlives_its_caller_and_restarts_of_everything(world, desk, client):
    desk.script["do b"] = [HANG]
    caller = await world.client()
    started = await caller.start_saga([desk.step("a"), desk.step("b")])
    await caller.close()
    waiting = asyncio.create_task((await client.saga(started.id)).result())
    await until(lambda: desk.seen("do b"))
    await world.stop_daemon()
    await world.stop(desk.participant)
    await world.start_daemon()
    await world.start(desk.participant)
    assert await waiting == await desk.journal() == ["do a", "do b"]
    first, second = desk.seen("do b")
    assert first == second


async def test_giving_up_on_the_result_leaves_the_saga_running(desk, client):
    desk.script["do a"] = [HANG]
    saga = await client.start_saga([desk.step("a", timeout=0.3)])
    with pytest.raises(TimeoutError):
        await saga.result(timeout=0.01)
    assert await saga.result() == ["do a"]


async def test_a_commit_and_the_advance_are_one_log_write(world, desk, client):
    writes = []

    class Watched(SqliteLog):
        async def write(self, write):
            writes.append(write)
            await super().write(write)

    await world.start_daemon(Watched(world.folder / "log"))
    saga = await client.start_saga([desk.step("a"), desk.step("b")])
    await saga.result()
    commits = [(d, write) for write in writes for d in write.decisions]
    assert len(commits) == 2
    assert all(d.transaction_id in write.entries[saga.id].body for d, write in commits)


async def test_finished_sagas_are_not_loaded_and_are_pruned(world, desk, client):
    kept = await client.start_saga([desk.step("a")])
    await kept.result()
    await world.start_daemon(operation_retention_s=0.01)
    assert not world.core.sagas.table.unfinished
    saga = await client.start_saga([desk.step("b")], operation_id="again")

    async def is_gone():
        try:
            await saga.status()
        except UnknownSaga:
            return True

    await until(is_gone)
    assert await kept.status() is SagaStatus.COMPLETED
    await client.start_saga([desk.step("b")], operation_id="again")
    await until(lambda: len(desk.seen("do b")) == 2)
    first, second = desk.seen("do b")
    assert first.idempotency_key != second.idempotency_key


async def test_waiting_sagas_use_no_open_transactions(world, desk, client):
    away = Desk(world, "away")
    await world.stop(await world.start(away.participant))
    await world.start_daemon(max_open=16, max_open_per_participant=8)
    sagas = await asyncio.gather(*(client.start_saga([away.step(str(n))]) for n in range(40)))
    assert not world.core.transactions.open
    assert await (await client.start_saga([desk.step("a")])).result() == ["do a"]
    assert (await sagas[0].report()).obstacle == 'Participant "away" is not attached.'
    await world.start(away.participant)
    await asyncio.gather(*(saga.result() for saga in sagas))
    assert len(away.calls) == 40
