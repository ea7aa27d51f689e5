import asyncio

import pytest

from participant_sdk import (
    Client,
    Command,
    CoordinatorUnavailable,
    InvalidRequest,
    Overloaded,
    Query,
    SagaCompensated,
    SagaStatus,
    TransactionInDoubt,
    TransactionNotAllowed,
    TransactionOption,
    UnknownMethod,
    UnknownParticipant,
    UnknownSaga,
)
from tests.integration.sagas.desk import Desk, reaches
from tests.support.waiting import until

FIT = {"what": "b"}
BAD_STEPS = {
    "participant": (Query("nobody", "do"), UnknownParticipant, "nobody"),
    "method": (Query("desk", "nope"), UnknownMethod, "nope"),
    "compensation": (Command("desk", "do", FIT, compensate="nope"), UnknownMethod, "nope"),
    "empty compensation": (Command("desk", "do", FIT, compensate=""), InvalidRequest, "empty"),
    "arguments": (Command("desk", "do", {"what": 1}, compensate=None), InvalidRequest, "desk.do"),
    "arguments of the compensation": (
        Command("desk", "do", FIT, compensate="read"),
        InvalidRequest,
        "desk.read",
    ),
    "size": (Query("desk", "do", {"what": "x" * (1 << 20)}), InvalidRequest, "1 MiB"),
    "timeout": (Query("desk", "read", timeout=-1), InvalidRequest, "timeout"),
    "type": (("desk", "read"), InvalidRequest, "a Query or a Command"),
}


async def test_a_bad_step_refuses_the_saga_before_any_step_runs(desk, client):
    for step, error, text in BAD_STEPS.values():
        with pytest.raises(error, match=text):
            await client.start_saga([desk.step("a"), step], operation_id="order")
    for steps in ([], [desk.step("a")] * 101):
        with pytest.raises(InvalidRequest, match="from 1 to 100 steps"):
            await client.start_saga(steps, operation_id="order")
    with pytest.raises(UnknownSaga):
        await client.saga(operation_id="order")
    assert not desk.calls
    assert await (await client.start_saga([desk.step("a")], operation_id="order")).result()


async def test_a_method_that_leaves_its_transaction_cannot_be_a_step(world, client):
    mail = world.participant("mail")
    mail.method(TransactionOption.SUPPRESS, name="send")(lambda: None)
    await world.start(mail)
    with pytest.raises(TransactionNotAllowed, match="SUPPRESS"):
        await client.start_saga([Command("mail", "send", compensate=None)])


async def test_what_an_absent_participant_could_not_refuse_parks_the_saga(world, desk, client):
    away = Desk(world, "away")
    await world.stop(await world.start(away.participant))
    misfit = Command("away", "charge", {"what": 1}, compensate="refund")
    saga = await client.start_saga([desk.step("a"), misfit])
    await world.start(away.participant)
    await reaches(saga, SagaStatus.STUCK)
    assert "do not fit" in (await saga.report()).obstacle
    await saga.cancel()
    with pytest.raises(SagaCompensated, match="CANCELLED"):
        await saga.result()
    assert (await desk.journal(), away.calls) == (["do a", "undo a"], [])


async def test_one_dead_participant_cannot_take_all_the_room(world, desk, client):
    away = [Desk(world, name) for name in ("x", "y")]
    for each in away:
        await world.stop(await world.start(each.participant))
    await world.start_daemon(max_sagas=4)
    for number in range(2):
        await client.start_saga([away[0].step("a")], operation_id=str(number))
    with pytest.raises(Overloaded, match='participant "x"'):
        await client.start_saga([away[0].step("a")])
    await (await client.start_saga([desk.step("a")])).result()
    for _ in range(2):
        await client.start_saga([away[1].step("a")])
    with pytest.raises(Overloaded, match="limit of 4"):
        await client.start_saga([desk.step("a")])
    await client.start_saga([away[0].step("a")], operation_id="0")


async def test_a_start_whose_reply_is_lost_is_in_doubt_and_can_be_repeated(world, desk, client):
    desk.participant._host.invocations.check = lambda *_: None
    caller = Client(world.address)
    starting = asyncio.create_task(caller.start_saga([desk.step("a")]))
    await until(lambda: world.core.sagas.admission.starting)
    await caller.close()
    with pytest.raises(TransactionInDoubt) as caught:
        await starting
    with pytest.raises(CoordinatorUnavailable):
        await caller.start_saga([desk.step("a")])
    # The participant never answers the check, and the saga starts all the same.
    saga = await client.start_saga([desk.step("a")], operation_id=caught.value.operation_id)
    assert await saga.result() == await desk.journal() == ["do a"]


async def test_results_cannot_grow_admitted_sagas_without_bound(world, desk, client, monkeypatch):
    monkeypatch.setattr("coordinator.core.sagas.attempt.MAX_SAGA_BYTES", 5_000)
    away = Desk(world, "away")
    await world.stop(await world.start(away.participant))
    large = Command("desk", "do", {"what": "a", "size": 20_000}, compensate="undo")
    first = await client.start_saga([large, away.step("b")])
    await until(lambda: world.core.sagas.table.size_bytes > 20_000)
    second = await client.start_saga([large, away.step("b")])
    await until(lambda: len(desk.calls) > 2)
    assert "OVERLOADED" in (await second.report()).obstacle
    await world.start(away.participant)
    await asyncio.gather(first.result(), second.result())
    assert await desk.journal() == ["do a", "do a"]
