import asyncio

import pytest

from participant_sdk import Call, Overloaded, TransactionAborted, TransactionOption
from participant_sdk._base import admission, connection
from participant_sdk._base.admission import Admission
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import ExchangeResponse
from txcoord.wire.failures import fail, reasons

LIMITS = ExchangeResponse(max_open=5, max_open_per_participant=3)
REFUSAL = fail(reasons.REASON_OVERLOADED, "Full.")


def admits(admission, route, now_s=0.0):
    return admission.enter(route, LIMITS, now_s) is None


def test_a_client_holds_itself_to_both_limits():
    admission = Admission()
    assert [admits(admission, ("a",)) for _ in range(4)] == [True] * 3 + [False]
    assert [admits(admission, ("b",)) for _ in range(3)] == [True] * 2 + [False]
    admission.leave(("a",))
    assert admits(admission, ("a",))


def test_a_refusal_holds_back_only_its_route_until_work_ends_or_time_passes():
    admission, route = Admission(), ("a", "full")
    assert admits(admission, route) and admits(admission, route)
    admission.note_refusal(route, REFUSAL, now_s=0)
    assert admission.enter(route, LIMITS, 0) is REFUSAL
    assert admits(admission, ("a",))
    admission.leave(route)
    assert [admits(admission, route) for _ in range(2)] == [True, False]
    assert admits(admission, route, now_s=1)


def test_a_client_with_nothing_open_always_asks():
    admission = Admission()
    admission.note_refusal(("a",), REFUSAL, now_s=0)
    assert admits(admission, ("a",))


async def start_slow(world):
    slow, gate, entered = world.counter("slow"), asyncio.Event(), []

    @slow.method
    async def wait() -> None:
        entered.append(None)
        await gate.wait()

    await world.start(slow, world.counter("quick"))
    return gate, entered


def waits(client, count):
    return asyncio.gather(
        *(client.transact([Call("slow", "wait")], timeout=60) for _ in range(count))
    )


async def test_a_burst_up_to_the_limit_finishes_and_the_excess_is_never_sent(world, client):
    await world.start_daemon(max_open_per_participant=50)
    gate, entered = await start_slow(world)
    burst = waits(client, 50)
    await until(lambda: len(entered) == 50)
    for excess in (client.transact([Call("slow", "wait")]), client.call("slow", "wait")):
        with pytest.raises(Overloaded, match=r'50 open .* "slow".*Nothing was sent'):
            await excess
    assert await client.call("quick", "get") == 0
    gate.set()
    assert await burst == [[None]] * 50
    assert await client.call("slow", "get") == 0


async def test_clients_that_fill_a_participant_together_stop_asking(world, client, monkeypatch):
    monkeypatch.setattr(admission, "_FULL_S", 60)
    await world.start_daemon(max_open_per_participant=4)
    gate, entered = await start_slow(world)
    bursts = waits(client, 2), waits(await world.client(), 2)
    await until(lambda: len(entered) == 4)
    for _ in range(10):
        with pytest.raises(Overloaded, match="--max-open-per-participant"):
            await client.transact([Call("slow", "wait")])
    assert world.core.stats.refusals[reasons.REASON_OVERLOADED] == 1
    gate.set()
    await asyncio.gather(*bursts)
    await waits(client, 2)


# Overloaded says that nothing changed, which nobody knows of a method that ran with no transaction.
@pytest.mark.parametrize(
    ("option", "error"), [("CREATE_OR_JOIN", Overloaded), ("SUPPRESS", TransactionAborted)]
)
async def test_a_full_participant_does_not_hold_back_one_that_calls_it(
    world, client, monkeypatch, option, error
):
    monkeypatch.setattr(admission, "_FULL_S", 60)
    await world.start_daemon(max_open_per_participant=4)
    gate, entered = await start_slow(world)
    front = world.counter("front")

    @front.method(TransactionOption[option])
    async def forward() -> None:
        await front.client.call("slow", "wait")

    @front.method
    async def linger() -> None:
        entered.append(None)
        await gate.wait()

    await world.start(front)
    work = asyncio.gather(waits(await world.client(), 4), client.call("front", "linger"))
    await until(lambda: len(entered) == 5)
    try:
        with pytest.raises(error, match='"slow"'):
            await client.call("front", "forward")
        assert await client.call("front", "get") == 0
    finally:
        gate.set()
        await work


async def test_a_coordinator_that_is_behind_but_answering_keeps_its_stream(
    world, client, monkeypatch
):
    gate, entered = await start_slow(world)
    work = waits(client, 1)
    await until(lambda: entered)
    session, on_request = client._connection._current, world.core.on_request
    ask = session.ask

    def never_reach_the_refresh(peer, request, who):
        if request.WhichOneof("kind"):
            on_request(peer, request, who)

    monkeypatch.setattr(world.core.facade, "on_request", never_reach_the_refresh)
    monkeypatch.setattr(connection, "_REFRESH_TIMEOUT_S", 0)

    async def time_out_after_other_replies(request, deadline_s):
        gate.set()
        await work
        return await ask(request, deadline_s)

    monkeypatch.setattr(session, "ask", time_out_after_other_replies)
    await client._connection._refresh(session)
    assert not session.ended
