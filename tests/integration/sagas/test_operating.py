"""`txcoord sagas`, restores, metrics and the unary RPCs."""

import asyncio
import json
import shutil

import aiohttp
import grpc
import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from participant_sdk import AbortReason, Call, SagaCompensated, SagaStatus, TransactionAborted, Wait
from tests.integration.sagas.desk import HANG, Desk, reaches
from tests.support.waiting import until
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import BeginRequest, CommitRequest
from txcoord.v1.coordinator_pb2_grpc import CoordinatorStub
from txcoord.v1.saga_pb2_grpc import SagaOperatorStub, SagasStub
from txcoord.wire.grpc_link import open_channel


@pytest.fixture
def sagas(world):
    async def run(*arguments, fails=False):
        arguments = ["sagas", "--address", world.address, *arguments]
        result = await asyncio.to_thread(CliRunner().invoke, txcoord, arguments)
        assert bool(result.exit_code) == fails, result.output
        return result.output

    return run


@pytest.fixture
async def stuck(world, desk, client):
    """A saga whose compensation has failed once, with its next attempt an hour away."""
    await world.start_daemon(confirmation_retry_limit=1, confirmation_retry_delay_s=3600)
    world.core.sagas.runner.random = type("Slow", (), {"uniform": lambda *_: 36_000})()
    desk.script.update({"do b": [ValueError("no")], "undo a": [ValueError("broken \x1b[2J")]})
    saga = await client.start_saga([desk.step("a"), desk.step("b")], operation_id="order-1")
    await reaches(saga, SagaStatus.STUCK)
    return saga


async def metrics(world, word="sagas"):
    async with aiohttp.request("GET", f"http://{world.daemon.http_address}/metrics") as reply:
        lines = [line.rsplit(" ", 1) for line in (await reply.text()).splitlines()]
    return {name: float(value) for name, value in lines if word in name and name[0] != "#"}


async def test_a_stuck_saga_is_reported_and_can_be_retried(world, desk, stuck, sagas):
    listing, shown = await sagas(), await sagas("show", "order-1")
    for text in (stuck.id, "stuck", "undo step 0 (desk.undo)", "ValueError: broken \\x1b[2J"):
        assert text in listing
        assert text in shown
    assert (await metrics(world))["txcoord_stuck_sagas"] == 1
    await sagas("retry", stuck.id.upper())
    with pytest.raises(SagaCompensated):
        await stuck.result()
    assert await desk.journal() == ["do a", "undo a"]
    assert "compensated already" in await sagas("retry", stuck.id, fails=True)
    assert await metrics(world) == {
        'txcoord_sagas_total{outcome="completed"}': 0,
        'txcoord_sagas_total{outcome="compensated"}': 1,
        **{f"txcoord_{name}_sagas": 0 for name in ("running", "compensating", "stuck", "paused")},
        **{f"txcoord_{name}_sagas": 0 for name in ("waiting", "parked")},
    }


async def test_a_stuck_compensation_can_be_marked_as_done(world, desk, stuck, sagas):
    async with open_channel(world.address) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match="not at that step"):
            await SagaOperatorStub(channel).MarkStepDone(wire.MarkStepDoneRequest(saga_id=stuck.id))
    await sagas("mark-done", "order-1", fails=True)
    assert "not valid JSON" in await sagas("mark-done", "order-1", "-y", "--result={", fails=True)
    await sagas("mark-done", "order-1", "--yes")
    assert await stuck.status() is SagaStatus.COMPENSATED
    assert await desk.journal() == ["do a"]
    assert "marked done" in await sagas("show", stuck.id)


async def test_a_step_marked_as_done_gives_later_steps_its_result(world, desk, client, sagas):
    await world.start_daemon(confirmation_retry_limit=1)
    desk.script["charge card"] = [ConnectionError(), HANG]
    saga = await client.start_saga([desk.charge(None, timeout=600), desk.step("b")])
    await until(lambda: len(desk.calls) == 2)
    assert "only go forward" in await sagas("cancel", saga.id, "-y", fails=True)
    await sagas("mark-done", saga.id, "-y", "--result", '"ch_1"')
    assert await saga.result() == ["ch_1", "do b"]


async def test_cancelling_ends_the_running_step_and_compensates(world, desk, client, sagas):
    desk.script["do b"] = [HANG]
    saga = await client.start_saga([desk.step("a"), desk.step("b", timeout=600)])
    await until(lambda: desk.seen("do b"))
    assert (await metrics(world))["txcoord_running_sagas"] == 1
    assert "neither stuck nor paused" in await sagas("mark-done", saga.id, "-y", fails=True)
    await sagas("cancel", saga.id, "--yes")
    with pytest.raises(SagaCompensated, match="CANCELLED"):
        await saga.result()
    assert await desk.journal() == ["do a", "undo a"]


async def test_an_empty_listing_says_what_it_looked_for(sagas):
    for options, answer in {
        "--status stuck --status paused": "No saga is stuck or paused.",
        "--enqueued --status stuck": "No enqueued call is stuck.",
        "--enqueued": "Every enqueued call has been delivered.",
        "--all": "No saga is on record.",
        f"--before saga-{0:012}-{0:020}": "No older saga is unfinished.",
    }.items():
        assert (await sagas("list", *options.split())).startswith(answer)


async def test_listings_filter_and_page_newest_first(desk, client, sagas):
    desk.script.update({"do 1": [ValueError()], "charge card": [HANG]})
    steps = [desk.step("0"), desk.step("1"), desk.charge(timeout=600), desk.step("3")]
    started = [await client.start_saga([step]) for step in steps]
    await asyncio.gather(*(started[n].result() for n in (0, 1, 3)), return_exceptions=True)
    newest = sorted((saga.id for saga in started), reverse=True)

    async def listed(*options):
        return [s["saga_id"] for s in json.loads(await sagas("list", "--json", *options))["sagas"]]

    assert await listed() == [started[2].id]
    assert await listed("--status", "Compensated") == [started[1].id]
    assert await listed("--all", "--limit", "3") == newest[:3]
    assert await listed("--all", "--before", newest[1]) == newest[2:]
    assert "No commit is on record" in await sagas("show", "order-9", fails=True)
    await sagas("cancel", started[2].id, "-y")


@pytest.mark.parametrize("declared", [True, False])
async def test_a_restore_pauses_unfinished_sagas_until_resumed(
    world, desk, client, sagas, declared
):
    away = Desk(world, "away")
    await world.stop(await world.start(away.participant))
    saga, other = [await client.start_saga([away.step(what)]) for what in "ab"]
    await world.stop_daemon()
    shutil.copytree(world.folder / "log", world.folder / "copy")
    if not declared:
        await world.start_daemon()
        await client.call("desk", "do", what="later")
        await world.stop_daemon()
    shutil.rmtree(world.folder / "log")
    shutil.copytree(world.folder / "copy", world.folder / "log")
    await world.start_daemon(restored=declared)
    await reaches(saga, SagaStatus.PAUSED)
    await world.start_daemon()
    await world.start(away.participant)
    assert await (await client.start_saga([away.step("new")])).result()
    assert (await metrics(world))["txcoord_paused_sagas"] == 2
    assert "sagas resume" in await sagas("retry", saga.id, fails=True)
    assert await away.journal() == ["do new"]
    await sagas("resume", saga.id, "-y")
    await saga.result()
    assert await other.status() is SagaStatus.PAUSED
    assert "resumed: 1" in await sagas("resume", "--all", "-y")
    await other.result()


async def test_cancelling_a_paused_saga_undoes_a_charge_that_the_log_may_have_lost(
    world, desk, client, sagas
):
    first = Desk(world, "first")
    await world.stop(await world.start(first.participant))
    saga = await client.start_saga([first.step("a"), desk.charge()])
    await world.start_daemon(restored=True)
    await sagas("mark-done", saga.id, "-y")
    await sagas("cancel", saga.id, "-y")
    await world.start(first.participant)
    with pytest.raises(SagaCompensated):
        await saga.result()
    assert [line for line, _ in desk.calls + first.calls] == ["refund card", "undo a"]


async def test_the_unary_rpcs_start_and_await_a_saga(world, desk):
    desk.script["do a"] = [TransactionAborted(AbortReason.RESOURCE_ERROR, "busy")]
    step = {"participant": "desk", "method": "do", "arguments_json": '{"what": "a"}'}
    async with open_channel(world.address) as channel:
        stub = SagasStub(channel)
        request = wire.StartSagaRequest(steps=[step | {"compensate": "undo"}], operation_id="o")
        first, again = await stub.StartSaga(request), await stub.StartSaga(request)
        assert (first.saga_id, first.replayed, again.replayed) == (again.saga_id, False, True)
        saga = (await stub.GetSaga(wire.GetSagaRequest(operation_id="o", wait_ms=60_000))).saga
        assert (saga.status, saga.results_json) == (wire.SAGA_STATUS_COMPLETED, ['"do a"'])
        assert saga.steps == request.steps
        query = step | {"query": True}
        for steps in ([], [step], [query] * 101, [query | {"arguments_json": "[1]"}]):
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await stub.StartSaga(wire.StartSagaRequest(steps=steps))
            assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await stub.GetSaga(wire.GetSagaRequest(operation_id="other"))
        assert caught.value.code() is grpc.StatusCode.NOT_FOUND


async def status(world):
    arguments = ["status", "--address", world.address]
    return (await asyncio.to_thread(CliRunner().invoke, txcoord, arguments)).output


async def test_a_waiting_function_is_healthy_and_is_shown_and_signalled(world, desk, client, sagas):
    orders = world.participant("orders")

    @orders.saga
    async def place(flow, order: int) -> str:
        await flow.parallel(desk.step("a"), desk.step("b"))
        return await flow.wait("approval", timeout=2 * 86_400)

    await world.start(orders)
    saga = await client.start_saga(Call("orders", "place", {"order": 17}), operation_id="o-17")
    await until(lambda: world.core.sagas.table.counts()["waiting"])
    await sagas("signal", "o-17", "other \u202e", "1")
    shown = await sagas("show", "o-17")
    for text in ("orders.place", "running (waiting)", 'wait for "approval"', "1 (with 0)", "other"):
        assert text in shown
    assert "\u202e" not in shown
    assert (await metrics(world))["txcoord_waiting_sagas"] == 1
    assert "1 running (1 waiting)" in await status(world)
    assert "Nothing needs attention" in await status(world)
    await sagas("signal", "o-17", "approval", '"yes"', "--signal-id=1")
    assert await saga.result() == "yes"
    assert "already" in await sagas("signal", "o-17", "approval", '"yes"', "--signal-id=1")
    assert "has already completed" in await sagas("signal", "o-17", "approval", fails=True)
    assert "woke" in await sagas("show", "o-17")


async def test_what_a_function_did_after_the_backup_is_marked_done_and_does_not_run_again(
    world, desk, client, sagas
):
    orders = world.participant("orders")

    @orders.saga
    async def place(flow) -> None:
        await flow.wait("approval")
        await flow.step(desk.step("a"))
        await flow.parallel(desk.step("b"), desk.step("c"))

    async def mark_done(expected, *options):
        async def is_next():
            return expected in await sagas("list")

        await until(is_next)
        await sagas("mark-done", saga.id, "-y", *options)

    await world.start(orders)
    saga = await client.start_saga(Call("orders", "place"))
    await world.start_daemon(restored=True)
    await mark_done("step 0 (wait")
    await mark_done("step 1 (desk.do)")
    await mark_done("step 2 (desk.do)", "--step=3")
    assert "no step 4" in await sagas("mark-done", saga.id, "-y", "--step=4", fails=True)
    await sagas("resume", saga.id, "-y")
    await saga.result()
    assert await desk.journal() == ["do b"]


async def test_a_saga_can_be_cancelled_under_its_own_identity(desk, client, sagas):
    saga = await client.start_saga([Wait("approval")])
    assert "That is a saga" in await sagas("discard", saga.id, "-y", fails=True)
    await sagas("cancel", saga.id, "--own", "-y")
    assert await saga.status() is SagaStatus.COMPENSATED


async def test_a_unary_client_enqueues_and_an_operator_discards_the_stuck_call(world, desk, sagas):
    await world.start_daemon(confirmation_retry_limit=1)
    desk.script["do a"] = [ValueError("no such order")] * 1000
    calls = [
        {"participant": "desk", "method": "do", "arguments_json": text, "order_key": "k"}
        for text in ('{"what": "a"}', '{"what": "b"}')
    ]
    async with open_channel(world.address) as channel:
        stub = CoordinatorStub(channel)
        begun = await stub.Begin(BeginRequest())
        commit = CommitRequest(transaction_id=begun.transaction_id, follow_ups={"calls": calls})
        await stub.Commit(commit)
        await stub.Commit(commit)
    await until(lambda: world.core.sagas.table.counts()["stuck call"])
    assert "Stuck: 1 enqueued call." in await status(world)
    assert (await metrics(world, "calls"))['txcoord_pending_calls{status="stuck"}'] == 1
    [stuck] = json.loads(await sagas("list", "--enqueued", "--status=stuck", "--json"))["sagas"]
    listing = await sagas("list", "--enqueued")
    assert "ValueError: no such order" in listing
    assert f"It waits behind {stuck['saga_id']}" in listing
    assert "desk.do" in await sagas("show", stuck["saga_id"])
    await sagas("discard", stuck["saga_id"], "-y")
    await until(lambda: not world.core.sagas.table.unfinished)
    assert await desk.journal() == ["do b"]
    counts = await metrics(world, "enqueued_calls")
    assert list(counts.values()) == [1, 1]
