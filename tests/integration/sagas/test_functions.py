import asyncio
import contextlib
import gc
import itertools
import os
import time
from dataclasses import dataclass

import httpx
import pytest

from participant_sdk import (
    Call,
    Command,
    Flow,
    InvalidRequest,
    Parallel,
    Query,
    SagaCompensated,
    SagaFinished,
    SagaStatus,
    Sleep,
    TransactionAborted,
    TransactionError,
    TransactionNotAllowed,
    Wait,
    current_transaction,
    sync,
)
from tests.integration.sagas.desk import HANG
from tests.support.waiting import until

PLAN = Call("flows", "plan")


@dataclass
class Approval:
    by: str


@pytest.fixture
def deploy(world):
    """Starts "flows" with this function as `plan`, in place of the last."""
    running = []

    async def deploy(function, name="plan"):
        if running:
            await world.stop(running.pop())
        flows = world.participant("flows")
        flows.saga(name=name)(function)
        running.append(await world.start(flows))

    return deploy


@pytest.fixture
def abandons_coroutines():
    """So that Python's warnings about them come in this test."""
    yield
    gc.collect()


async def reported(saga, condition):
    async def holds():
        return condition(await saga.report())

    await until(holds)
    return await saga.report()


async def parked(saga, text=""):
    report = await reported(saga, lambda report: report.parked and text in report.obstacle)
    assert report.status is SagaStatus.STUCK
    return report.obstacle


async def waits(saga):
    await reported(saga, lambda report: report.waits_for)


async def test_a_function_branches_waits_and_returns_through_restarts(world, desk, client, deploy):
    async def plan(flow: Flow, cents: int, tip: int = 1) -> Approval:
        assert current_transaction() is None
        first = await flow.step(desk.step("a"))
        approval = await flow.wait("approval", returns=Approval)
        both = await flow.parallel(desk.step("b"), desk.step("c")) if cents > 5 else []
        await flow.sleep(0.01)
        return Approval(", ".join([first, approval.by, *both, flow.operation_id, str(tip)]))

    await deploy(plan)
    call = Call("flows", "plan", {"cents": 9}, Approval)
    saga = await client.start_saga(call, operation_id="order")
    await waits(saga)
    assert await saga.status() is SagaStatus.RUNNING
    await world.start_daemon()
    await deploy(plan)
    await (await client.saga(operation_id="order")).signal("approval", Approval("ida"))
    assert await saga.result() == Approval("do a, ida, do b, do c, order, 1")
    assert sorted(await desk.journal()) == ["do a", "do b", "do c"]


async def test_raising_compensates_last_first(desk, client, deploy):
    async def plan(flow):
        await flow.step(desk.step("a"))
        await flow.step(desk.step("b"))
        raise KeyError("not approved")

    await deploy(plan)
    with pytest.raises(SagaCompensated, match="KeyError: 'not approved'"):
        await (await client.start_saga(PLAN)).result()
    assert await desk.journal() == ["do a", "do b", "undo b", "undo a"]


async def test_a_failed_step_and_a_timeout_can_be_caught(desk, client, deploy):
    desk.script["do a"] = [KeyError("gone")]
    desk.script["do c"] = [ValueError("no")]

    async def plan(flow):
        seen = []
        try:
            await flow.step(desk.step("a"))
        except TransactionAborted as error:
            seen += [error.reason, error.error_type]
        try:
            await flow.wait("never", timeout=0.01)
        except TimeoutError:
            seen.append("late")
        b, c = await flow.parallel(desk.step("b"), desk.step("c"), return_exceptions=True)
        return [*seen, b, c.message, await flow.parallel()]

    await deploy(plan)
    result = await (await client.start_saga(PLAN)).result()
    assert result == ["application_error", "KeyError", "late", "do b", "no", []]
    assert await desk.journal() == ["do b"]


async def test_an_uncaught_failure_in_a_group_undoes_the_rest(desk, client, deploy):
    desk.script["do b"] = [KeyError("gone")]

    async def plan(flow):
        try:
            await flow.parallel(desk.step("a"), desk.step("b"))
        finally:
            await flow.step(desk.step("last"))

    await deploy(plan)
    with pytest.raises(SagaCompensated) as caught:
        await (await client.start_saga(PLAN)).result()
    assert (caught.value.step, caught.value.error_type) == (1, "KeyError")
    assert await desk.journal() == ["do a", "do last", "undo last", "undo a"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.usefixtures("abandons_coroutines")
async def test_no_handler_can_mistake_a_pause_for_a_failure(desk, client, deploy):
    async def plan(flow):
        try:
            await flow.step(desk.step("a"))
        except Exception:
            await flow.step(desk.step("except"))
        finally:
            await flow.step(desk.step("finally"))
        while True:
            with contextlib.suppress(BaseException):
                return await flow.step(desk.step("b"))

    await deploy(plan)
    assert await (await client.start_saga(PLAN)).result() == "do b"
    assert await desk.journal() == ["do a", "do finally", "do b"]


async def test_a_plain_function_and_a_blocking_client_work_alike(world, desk, deploy):
    def plan(flow: sync.Flow, what: str) -> list[str]:
        while True:
            with contextlib.suppress(BaseException):
                first = flow.step(desk.step(what))
                break
        flow.sleep(0)
        return [first, flow.wait("go"), *flow.parallel(Query("desk", "read"))[0]]

    def program():
        with sync.Client(world.address) as client:
            with client.transaction():
                saga = client.start_saga(Call("flows", "plan", {"what": "a"}))
            saga.signal("go", "now")
            assert saga.result() == ["do a", "now", "do a"]
            saga = client.start_saga([Wait("never")])
            saga.cancel()
            with pytest.raises(SagaCompensated, match="CANCELLED"):
                saga.result()

    await deploy(plan)
    await asyncio.to_thread(program)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.usefixtures("abandons_coroutines")
async def test_what_a_function_cannot_do_parks_it_even_if_it_is_caught(world, desk, client, deploy):
    async def in_group(flow):
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(1))

    async def with_timeout(flow):
        async with asyncio.timeout(1):
            await flow.wait("go")

    async def unawaited(flow):
        flow.step(desk.step("b"))

    http, blocking = httpx.AsyncClient(), sync.Client(world.address)
    attempts = [
        (lambda flow: asyncio.sleep(1), "flow.sleep()"),
        (lambda flow: asyncio.sleep(0), "flow.sleep()"),
        (lambda flow: asyncio.gather(flow.sleep(1), flow.sleep(2)), "flow.parallel()"),
        (lambda flow: asyncio.to_thread(desk.calls.clear), "only its flow"),
        (lambda flow: http.get(f"http://{world.address}"), "only its flow"),
        (lambda flow: client.saga("saga-0"), "only its flow"),
        (in_group, "only its flow"),
        (with_timeout, "flow.wait(timeout=)"),
        (lambda flow: client.call("desk", "do", what="b"), "may not make calls"),
        (lambda flow: blocking.call("desk", "do", what="b"), "may not make calls"),
        (lambda flow: desk._journal["k"].read(str), "may not make calls or use data"),
        (lambda flow: flow.step("desk.do"), "Expected a Call"),
        (lambda flow: flow.sleep(-1), "A sleep is in seconds"),
        (unawaited, "has not awaited"),
    ]

    async def plan(flow, index: int):
        await flow.step(desk.step("a"))
        with contextlib.suppress(Exception):
            await attempts[index][0](flow)

    await deploy(plan)
    for index, (_, text) in enumerate(attempts):
        saga = await client.start_saga(Call("flows", "plan", {"index": index}))
        assert text in await parked(saga)
    assert [line for line, _ in desk.calls] == ["do a"] * len(attempts)


async def test_a_function_that_reads_the_clock_is_parked_at_that_step(desk, client, deploy):
    async def plan(flow):
        await flow.step(desk.step("a"))
        await flow.step(desk.step(f"secret {time.time_ns()}"))

    await deploy(plan)
    saga = await client.start_saga(PLAN)
    obstacle = await parked(saga)
    assert "step 1. It was desk.do, and the function now gives it another `what`" in obstacle
    assert "secret" not in obstacle
    await saga.cancel()
    with pytest.raises(SagaCompensated, match="CANCELLED"):
        await saga.result()
    assert (await desk.journal())[-1] == "undo a"


async def test_no_deploy_of_a_function_turns_its_saga_back(desk, client, deploy):
    async def plan(flow):
        await flow.step(desk.step("a"))
        return await flow.wait("go")

    async def other_step(flow):
        await flow.step(desk.charge())

    async def group(flow):
        await flow.parallel(desk.step("a"), desk.step("b"))

    async def other_type(flow):
        await flow.step(desk.step("a", returns=int))

    async def returns_early(flow):
        await flow.step(desk.step("a"))

    async def raises_early(flow):
        raise ValueError

    async def new_argument(flow, region: str):
        pass

    async def misspelt(flow):
        return (await plan(flow)).uper()

    async def wrong_key(flow):
        return {}[await plan(flow)]

    async def no_setting(flow):
        return await plan(flow) + os.environ["NO_SUCH_SETTING"]

    async def no_number(flow):
        return int(await plan(flow))

    async def unwritten(flow):
        await plan(flow)
        raise NotImplementedError

    async def other_times(flow):
        await flow.step(desk.step("a", timeout=5))
        return await flow.wait("go", timeout=60)

    await deploy(plan)
    saga = await client.start_saga(PLAN)
    await waits(saga)
    await deploy(plan, name="renamed")
    await saga.signal("go", "done")
    await parked(saga, "plan")
    for function, text in [
        (other_step, "It was desk.do, and the function now asks for desk.charge"),
        (group, "a group of 2"),
        (other_type, "does not fit <class 'int'>"),
        (returns_early, 'a wait for "go", and the function now returns'),
        (raises_early, "now raises ValueError"),
        (new_argument, "region"),
        (misspelt, "AttributeError"),
        (wrong_key, "KeyError"),
        (no_setting, "KeyError in no_setting(), at line"),
        (no_number, "ValueError in no_number()"),
        (unwritten, "NotImplementedError"),
    ]:
        await deploy(function)
        await parked(saga, text)
    await deploy(other_times)
    assert (await saga.result(), await desk.journal()) == ("done", ["do a"])


@pytest.mark.parametrize("as_function", [False, True])
async def test_a_renamed_step_or_a_new_argument_parks_the_saga_until_the_code_is_back(
    world, desk, client, deploy, as_function
):
    async def shipping(name, function):
        participant = world.participant("shipping")
        participant.method(name=name)(function)
        return await world.start(participant)

    ship = Command("shipping", "ship", {"order": 17}, compensate=None)

    async def plan(flow):
        return [await flow.step(desk.step("a")), await flow.wait("go"), await flow.step(ship)]

    await deploy(plan)
    running = await shipping("ship", lambda order: order)
    saga = await client.start_saga(PLAN if as_function else [desk.step("a"), Wait("go"), ship])
    await waits(saga)
    await world.stop(running)
    running = await shipping("dispatch", lambda order: order)
    await saga.signal("go")
    await parked(saga, "ship")
    await world.stop(running)
    running = await shipping("ship", lambda order, carrier: order)
    await parked(saga, "carrier")
    await world.stop(running)
    await shipping("ship", lambda order: order)
    assert (await saga.result(), await desk.journal()) == (["do a", None, 17], ["do a"])


async def test_a_compensation_knows_whether_its_step_in_a_group_committed(desk, client):
    desk.script["charge card"] = [ConnectionError("lost")] * 100
    saga = await client.start_saga([Parallel(desk.charge(), desk.step("a"))])
    await reported(saga, lambda report: "do a" in report.results and desk.seen("charge card"))
    await saga.cancel()
    with pytest.raises(SagaCompensated):
        await saga.result()
    [refund], [undo] = desk.seen("refund card"), desk.seen("undo a")
    assert (refund.undoes.committed, undo.undoes.committed) == (False, True)
    assert undo.undoes.result == "do a"


async def test_a_list_takes_waits_sleeps_and_groups(desk, client):
    steps = [Parallel(desk.step("a"), desk.step("b")), Wait("go", returns=Approval), Sleep(0.01)]
    saga = await client.start_saga(steps)
    await saga.signal("go", Approval("ida"))
    assert await saga.result() == ["do a", "do b", Approval("ida"), None]
    saga = await client.start_saga([desk.step("c"), Wait("go", timeout=0.01)])
    with pytest.raises(SagaCompensated, match="WAIT_TIMEOUT"):
        await saga.result()
    assert (await desk.journal())[2:] == ["do c", "undo c"]


async def test_a_method_declares_its_compensation_once(world, client):
    stock, released = world.participant("stock"), []
    stock.method(name="reserve", compensate="release")(lambda sku: sku)
    stock.method(name="release")(lambda sku: released.append(sku))
    await world.start(stock)
    tea, lamp = (
        Call("stock", "reserve", {"sku": "tea"}),
        Command("stock", "reserve", {"sku": "lamp"}),
    )
    with pytest.raises(SagaCompensated):
        await (await client.start_saga([tea, lamp, Wait("never", timeout=0)])).result()
    assert released == ["lamp", "tea"]
    with pytest.raises(InvalidRequest, match="compensat"):
        await client.start_saga([Command("stock", "release", {"sku": "tea"})])


async def test_a_misspelt_compensation_stops_the_participant_from_starting(world):
    stock = world.participant("stock")
    stock.method(name="reserve", compensate="relaese")(lambda sku: sku)
    with pytest.raises(ValueError, match='no method "relaese"'):
        await world.start(stock)


async def test_signals_come_in_order_and_once_and_a_finished_saga_says_so(client):
    saga = await client.start_saga([Wait("go"), Wait("n"), Wait("n")])
    for value, signal_id in [(1, "first"), (1, "first"), (2, None)]:
        await saga.signal("n", value, signal_id=signal_id)
    with pytest.raises(TransactionNotAllowed, match="an abort would not take it back"):
        async with client.transaction():
            await saga.cancel()
    await saga.signal("go")
    assert await saga.result() == [None, 1, 2]
    for too_late in (saga.signal("n", 3), saga.cancel()):
        with pytest.raises(SagaFinished):
            await too_late


async def test_a_cancel_ends_a_running_step_and_is_refused_past_a_final_one(desk, client, deploy):
    desk.script["do b"] = [HANG]

    async def plan(flow):
        await flow.step(desk.step("a"))
        await flow.step(desk.step("b"))

    await deploy(plan)
    saga = await client.start_saga(PLAN)
    await until(lambda: desk.seen("do b"))
    await saga.cancel()
    await saga.cancel()
    with pytest.raises(SagaCompensated, match="CANCELLED"):
        await saga.result()
    assert await desk.journal() == ["do a", "undo a"]
    saga = await client.start_saga([desk.step("c", compensate=None), Wait("go")])
    await waits(saga)
    with pytest.raises(InvalidRequest, match="cannot be undone"):
        await saga.cancel()


async def test_a_bad_start_is_refused(desk, client, deploy):
    async def plan(flow, cents: int):
        pass

    await deploy(plan)
    for call, text in [
        (Call("flows", "plan", {"cents": "9"}), "do not fit flows.plan"),
        (Call("flows", "nope"), "nope"),
        (Call("desk", "read"), "saga"),
        ([Parallel()], "A group has from 1 to 100"),
        ([Parallel(Sleep(1))], "not Sleep"),
        ([Wait("")], "empty"),
        ([Sleep(1e9)], "366 days"),
    ]:
        with pytest.raises(TransactionError, match=text):
            await client.start_saga(call)
    with pytest.raises(TransactionError, match="saga"):
        await client.call("flows", "plan", cents=9)


async def test_history_and_signals_have_limits(desk, client, deploy, monkeypatch):
    monkeypatch.setattr("txcoord.wire.limits.MAX_FUNCTION_STEPS", 5)
    monkeypatch.setattr("txcoord.wire.limits.MAX_SIGNALS", 2)

    async def plan(flow):
        for number in itertools.count():
            await flow.step(desk.step(str(number)))

    await deploy(plan)
    await parked(await client.start_saga(PLAN), "5")
    assert len(await desk.journal()) == 5
    saga = await client.start_saga([Wait("go"), Wait("other")])
    with pytest.raises(InvalidRequest, match="1 MiB"):
        await saga.signal("other", "x" * (1 << 20))
    for _ in range(2):
        await saga.signal("other")
    with pytest.raises(TransactionError, match="signals"):
        await saga.signal("other")
