import asyncio

import pytest

from coordinator.log.sqlite import SqliteLog
from participant_sdk import (
    AbortReason,
    Call,
    Command,
    Declined,
    SagaCompensated,
    SagaEventKind,
    SagaStatus,
    TransactionAborted,
    TransactionOption,
)
from tests.integration.sagas.desk import HANG, reaches
from tests.support.waiting import until

CHARGE = Call("desk", "charge", {"what": "card"})


def hiccup():
    return TransactionAborted(AbortReason.RESOURCE_ERROR, "busy")


def let_days_pass(world):
    """On the log's clock, which is the one that a saga's deadline is on."""
    world.core.clock._origin_s -= 2 * 86_400


# In a saga


async def test_an_unexpected_exception_is_unknown_and_retried_with_the_same_key(desk, client):
    desk.script["charge card"] = [KeyError("oops"), KeyError("oops")]
    saga = await client.start_saga([desk.charge()])
    assert await saga.result() == ["charge card"]
    assert len({step.idempotency_key for step in desk.seen("charge card")}) == 1
    assert [(e.kind, e.attempts) for e in (await saga.report()).history] == [
        (SagaEventKind.UNKNOWN, 2),
        (SagaEventKind.COMMITTED, 1),
    ]


async def test_a_definite_refusal_is_neither_retried_nor_compensated(desk, client):
    desk.script["charge card"] = [Declined("no funds")]
    saga = await client.start_saga([desk.step("a"), desk.charge()])
    with pytest.raises(SagaCompensated, match=r"Declined: no funds"):
        await saga.result()
    assert [line for line, _ in desk.calls] == ["do a", "charge card", "undo a"]


async def test_a_refusal_does_not_vouch_for_an_earlier_unknown_attempt(desk, client):
    desk.script["charge card"] = [ConnectionError(), Declined("no funds")]
    with pytest.raises(SagaCompensated):
        await (await client.start_saga([desk.charge()])).result()
    assert desk.seen("refund card")


async def test_a_step_whose_every_reply_is_lost_is_undone_and_then_the_earlier_ones(
    world, desk, client
):
    desk.script["charge card"] = [ConnectionError("reply lost")] * 1_000
    saga = await client.start_saga([desk.step("a"), desk.step("b"), desk.charge()])
    await until(lambda: len(desk.seen("charge card")) > 1)
    let_days_pass(world)
    with pytest.raises(SagaCompensated, match=r"SAGA_TIMEOUT.*reply lost"):
        await saga.result()
    assert [line for line, _ in desk.calls][-3:] == ["refund card", "undo b", "undo a"]
    [refund] = desk.seen("refund card")
    assert {s.idempotency_key for s in desk.seen("charge card")} == {refund.undoes.idempotency_key}
    assert (refund.undoes.committed, refund.undoes.result) == (False, None)


async def test_an_attempt_that_a_restart_cut_off_is_remembered(world, desk, client):
    desk.script["charge card"] = [HANG, Declined("no")]
    saga = await client.start_saga([desk.charge()])
    await until(lambda: desk.calls)
    await world.start_daemon()
    with pytest.raises(SagaCompensated):
        await saga.result()
    assert desk.seen("refund card")
    assert (await saga.report()).history[0].kind is SagaEventKind.UNKNOWN


async def test_an_unknown_step_that_cannot_be_undone_outlasts_the_deadline(world, desk, client):
    await world.start_daemon(confirmation_retry_delay_s=0.02)
    desk.script["charge card"] = [ConnectionError()] * 10_000
    saga = await client.start_saga([desk.charge(None)])
    await reaches(saga, SagaStatus.STUCK)
    let_days_pass(world)
    calls = len(desk.calls)
    await until(lambda: len(desk.calls) > calls + 1)
    desk.script.clear()
    assert await saga.result() == ["charge card"]


@pytest.mark.parametrize("external", [False, True])
async def test_only_an_external_step_may_call_an_external_method(world, desk, client, external):
    outer = world.participant("outer")

    @outer.method(external=external)
    async def pay() -> str:
        return await outer.client.send(CHARGE)

    await world.start(outer)
    # The inner method cannot vouch for the outer one.
    desk.script["charge card"] = [Declined("no")]
    saga = await client.start_saga([Command("outer", "pay", compensate=None)])
    if external:
        assert await saga.result() == ["charge card"]
    else:
        with pytest.raises(SagaCompensated, match=r"must itself be declared external"):
            await saga.result()
        assert not desk.calls


async def test_no_external_call_is_sent_before_the_log_knows(world, desk, client):
    calls_at_write = []

    class Watched(SqliteLog):
        async def write(self, write):
            await super().write(write)
            if any(key.startswith("external/") for key in write.entries):
                await asyncio.sleep(0.05)
                calls_at_write.append(len(desk.calls))

    await world.start_daemon(Watched(world.folder / "log"))
    await (await client.start_saga([desk.charge()])).result()
    await client.transact([CHARGE])
    await client.run(lambda: client.send(CHARGE), returns=str)
    assert calls_at_write == [0, 1, 2]


# In other transactions


@pytest.fixture
async def outer(world, desk):
    """Methods that reach `charge` by every route, and then stop as `do x` is scripted to."""
    outer = world.participant("outer")
    outer.mails = []

    @outer.method(TransactionOption.SUPPRESS, external=True)
    async def mail() -> None:
        outer.mails.append(1)

    @outer.method(TransactionOption.CREATE)
    async def apart() -> None:
        await outer.client.send(CHARGE)

    @outer.method
    async def via(route: str) -> None:
        await outer.client.send(CHARGE if route == "joined" else Call("outer", route))

    return await world.start(outer)


ROUTES = {
    "listed": CHARGE,
    "nested": Call("outer", "via", {"route": "joined"}),
    "in a transaction of its own": Call("outer", "via", {"route": "apart"}),
    "outside any transaction": Call("outer", "via", {"route": "mail"}),
}


@pytest.mark.parametrize("ending", ["abort", "restart"])
@pytest.mark.parametrize("form", ["transact", "run"])
@pytest.mark.parametrize("route", ROUTES)
async def test_nothing_is_rerun_after_an_external_method(
    world, desk, outer, client, route, form, ending
):
    last = world.participant("last")
    stopped = asyncio.Event()

    def effects():
        return len(desk.seen("charge card")) + len(outer.mails)

    @last.method
    async def stop() -> None:
        await until(effects)
        stopped.set()
        await asyncio.sleep(0 if ending == "abort" else 60)
        raise hiccup()

    async def work():
        await client.send(ROUTES[route])
        await client.call("last", "stop")

    await world.start(last)
    calls = [ROUTES[route], Call("last", "stop")]
    running = asyncio.create_task(client.run(work) if form == "run" else client.transact(calls))
    await stopped.wait()
    if ending == "restart":
        await world.start_daemon()
    with pytest.raises(TransactionAborted) as caught:
        await running
    assert not caught.value.retryable
    assert caught.value.external
    assert effects() == 1


async def test_an_abort_that_only_the_caller_saw_is_not_rerun_either(desk, client):
    desk.script["do a"] = [HANG]

    async def work():
        await client.send(CHARGE)
        await client.send(Call("desk", "do", {"what": "a"}), timeout=0.05)

    with pytest.raises(TransactionAborted):
        await client.run(work)
    assert len(desk.seen("charge card")) == 1


async def test_a_rerun_is_still_made_while_no_external_method_has_run(world, desk, client):
    desk.script["do a"] = [hiccup(), HANG]

    async def work():
        await client.call("desk", "do", what="a")
        await client.send(CHARGE)

    running = asyncio.create_task(client.run(work))
    await until(lambda: len(desk.calls) == 2)
    await world.start_daemon()
    await running
    assert [line for line, _ in desk.calls] == ["do a"] * 3 + ["charge card"]


async def test_a_listed_external_method_needs_no_rerun_for_its_nested_calls(world, desk, client):
    outer, ran = world.participant("outer"), []

    @outer.method(external=True)
    async def pay() -> None:
        ran.append(1)
        await outer.client.call("desk", "do", what="a")

    await world.start(outer)
    await client.transact([Call("outer", "pay")])
    assert (ran, await desk.journal()) == ([1], ["do a"])


async def test_a_nested_call_after_an_external_one_is_no_reason_to_rerun(world, desk, client):
    outer, mails = world.participant("outer"), []

    @outer.method(TransactionOption.SUPPRESS, external=True)
    async def mail() -> None:
        mails.append(1)

    @outer.method
    async def both() -> None:
        await outer.client.call("outer", "mail")
        await outer.client.call("desk", "do", what="a")

    await world.start(outer)
    await client.transact([Call("outer", "both")])
    assert (mails, await desk.journal()) == ([1], ["do a"])


async def test_arguments_that_no_longer_fit_do_not_settle_an_unknown_step(world, desk, client):
    old, new = world.participant("pay"), world.participant("pay")

    @old.method(name="charge", external=True)
    async def charge_cents(cents: int) -> None:
        raise ConnectionError("charged, and the reply was lost")

    @new.method(name="charge", external=True)
    async def charge_euros(euros: int) -> None:
        pass

    await world.start(old)
    charge = Command("pay", "charge", {"cents": 1}, compensate=None)
    saga = await client.start_saga([desk.step("a"), charge])
    await until(lambda: any(s.step.failures for s in world.core.sagas.table.unfinished.values()))
    await world.stop(old)
    await world.start(new)

    async def met_the_new_release():
        return any(e.kind is SagaEventKind.FAILED for e in (await saga.report()).history)

    await until(met_the_new_release)
    assert await saga.status() in (SagaStatus.RUNNING, SagaStatus.STUCK)
    assert await desk.journal() == ["do a"]
