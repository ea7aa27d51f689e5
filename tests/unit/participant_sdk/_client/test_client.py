import asyncio
import contextlib
import datetime
import decimal
import uuid
from dataclasses import dataclass

import pytest
from prometheus_client import REGISTRY

from coordinator.cli.demo.cluster import free_addresses
from participant_sdk import (
    AbortReason,
    Call,
    Client,
    CoordinatorUnavailable,
    InvalidRequest,
    Outcome,
    Overloaded,
    TransactionAborted,
    TransactionEnded,
    TransactionInDoubt,
    TransactionOption,
    UnknownMethod,
    UnreadableResult,
    current_transaction,
)
from tests.support.waiting import until

TRANSFER = [Call("a", "add", {"amount": -1}), Call("b", "add", {"amount": 1})]


@pytest.fixture
async def pair(world):
    return await world.start(world.counter("a"), world.counter("b"))


async def balances(client):
    return await client.transact([Call("a", "get"), Call("b", "get")])


async def test_a_commit_changes_both_sides_and_can_be_looked_up(world, client, pair):
    async with client.transaction() as transaction:
        await client.call("a", "add", amount=-1)
        assert await client.outcome(transaction.id) is Outcome.PENDING
        await client.call("b", "add", amount=1)
    assert await client.transact(TRANSFER) == [-2, 2]
    await world.settled()
    await world.start_daemon()
    assert await client.outcome(transaction_id=transaction.id) is Outcome.COMMITTED


async def test_the_blocks_own_exception_aborts_and_propagates_unchanged(client, pair):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with client.transaction() as transaction:
            await client.call("a", "add", amount=1)
            raise error
    assert caught.value is error
    assert await client.outcome(transaction.id) is Outcome.ABORTED
    assert await balances(client) == [0, 0]


async def test_abort_commits_nothing_and_raises_nothing(client, pair):
    async def decline():
        await client.call("a", "add", amount=1)
        current_transaction().abort()
        return "declined"

    assert await client.run(decline, operation_id="once", request=None) == "declined"
    assert await balances(client) == [0, 0]
    assert await client.outcome(operation_id="once") is Outcome.UNKNOWN


async def test_abort_inside_a_method_tells_the_caller(world, client):
    counter = world.counter("a")

    @counter.method(TransactionOption.CREATE_OR_JOIN)
    async def decline() -> None:
        await counter.client.call("a", "add", amount=1)
        current_transaction().abort()

    await world.start(counter)
    with pytest.raises(TransactionAborted) as caught:
        await client.call("a", "decline")
    assert caught.value.reason is AbortReason.REQUESTED
    assert await client.call("a", "get") == 0


BAD_CALLS = {
    "participant": (Call("nobody", "add"), UnknownMethod, '"nobody"'),
    "method": (Call("b", "ad"), UnknownMethod, 'no method "ad". It has: get, set, add'),
    "missing": (Call("b", "add"), InvalidRequest, "missing required field `amount`"),
    "extra": (Call("b", "add", {"amount": 1, "x": 2}), InvalidRequest, "unknown field `x`"),
    "type": (Call("b", "add", {"amount": "1"}), InvalidRequest, "Expected `int`"),
    "object": (Call("b", "add", {"amount": object()}), InvalidRequest, "cannot be written"),
    "nan": (Call("b", "add", {"amount": float("nan")}), InvalidRequest, "NaN"),
    "surrogate": (Call("b", "get", {"key": "\ud800"}), InvalidRequest, "cannot be written"),
    "size": (Call("b", "get", {"key": "x" * (5 << 20)}), InvalidRequest, "limit of 1 MiB"),
    "depth": (Call("b", "get", {"key": eval("[" * 70 + "]" * 70)}), InvalidRequest, "64 levels"),
    "name": (Call("b" * 300, "get"), InvalidRequest, "256 bytes"),
    "key": (Call("b", "get", {"key": "a\0b"}), InvalidRequest, "control character"),
    "raises": (
        Call("b", "add", {"amount": 1, "then_raise": True}),
        TransactionAborted,
        "ValueError: b refuses",
    ),
}


@pytest.mark.parametrize("case", BAD_CALLS)
async def test_a_bad_call_names_its_cause_dooms_its_own_and_spares_others(client, pair, case):
    call, kind, text = BAD_CALLS[case]
    async with client.transaction():
        await client.call("a", "add", key="bystander", amount=1)
        async with client.transaction(TransactionOption.SUPPRESS):
            with pytest.raises(kind, match=text):
                await client.transact([Call("a", "add", {"amount": 1}), call])
            with pytest.raises(TransactionAborted) as caught:
                async with client.transaction():
                    await client.call("a", "add", amount=1)
                    with pytest.raises(kind, match=text):
                        await client.send(call)
    assert not caught.value.retryable
    assert await balances(client) == [0, 0]
    assert await client.call("a", "get", key="bystander") == 1


@pytest.mark.parametrize("count", [0, 1001])
async def test_a_list_has_1_to_1000_calls(client, pair, count):
    with pytest.raises(InvalidRequest, match="1,000 calls"):
        await client.transact([Call("a", "get")] * count)
    assert (await client.transact([Call("a", "add", {"amount": 1})] * 1000))[-1] == 1000


async def test_results_too_large_for_the_reply_abort_before_the_decision(world, client):
    counters = [world.counter(name) for name in "ab"]
    for counter in counters:
        counter.method(name="big")(lambda: "x" * 600_000)
    await world.start(*counters)
    with pytest.raises(InvalidRequest, match="limit of 1 MiB"):
        await client.transact([*TRANSFER, Call("a", "big"), Call("b", "big")])
    assert await balances(client) == [0, 0]


async def test_a_made_up_id_is_refused_or_unknown(client):
    with pytest.raises(InvalidRequest, match="not a transaction id"):
        await client.outcome("order-17")
    assert await client.outcome(f"{'a' * 16}-{'0' * 12}-{'b' * 20}") is Outcome.UNKNOWN


@dataclass
class Exact:
    integer: int
    amount: decimal.Decimal
    when: datetime.datetime
    id: uuid.UUID
    blob: bytes


async def test_values_survive_exactly(world, client):
    echo = world.participant("echo")

    @echo.method
    async def same(value: Exact, method: str, participant: str) -> Exact:
        return value

    await world.start(echo)
    when = datetime.datetime(2030, 1, 2, 3, 4, 5, 678901, datetime.UTC)
    value = Exact(
        -(7**80), decimal.Decimal("0.10000000000000000000010"), when, uuid.uuid4(), b"\0\xff"
    )
    arguments = {"value": value, "method": "m", "participant": "p"}
    result = await client.send(Call("echo", "same", arguments, returns=Exact))
    assert (result, str(result.amount)) == (value, str(value.amount))
    assert (await client.call("echo", "same", **arguments))["integer"] == value.integer


async def test_a_result_that_does_not_fit_returns_is_not_called_an_abort(client, pair):
    with pytest.raises(UnreadableResult):
        await client.transact([Call("a", "add", {"amount": 1}, returns=str)])
    assert await balances(client) == [1, 0]


async def test_a_result_that_breaks_its_annotation_aborts(world, client):
    counter = world.counter("a")

    @counter.method(TransactionOption.CREATE_OR_JOIN)
    async def wrong() -> int:
        await counter.client.call("a", "add", amount=1)
        return "one"

    await world.start(counter)
    with pytest.raises(TransactionAborted, match="does not fit its annotation"):
        await client.call("a", "wrong")
    assert await client.call("a", "get") == 0


async def test_a_call_that_is_never_awaited_stops_the_commit(client, pair):
    with pytest.raises(TransactionAborted) as caught:
        async with client.transaction():
            await client.call("a", "add", amount=-1)
            client.call("b", "add", amount=1).close()
    assert caught.value.reason is AbortReason.ORPHAN_CALL
    assert await balances(client) == [0, 0]


async def test_a_task_that_outlives_its_transaction_gets_no_new_one(client, pair):
    ended = asyncio.Event()

    async def straggle():
        await ended.wait()
        await client.call("a", "set", value=1)

    async with client.transaction():
        task = asyncio.create_task(straggle())
    ended.set()
    with pytest.raises(TransactionEnded):
        await task
    assert await balances(client) == [0, 0]


@pytest.mark.parametrize("how", ["cancelled", "timeout"])
async def test_giving_up_on_a_call_dooms_the_transaction(world, client, how):
    counter = world.counter("a")
    counter.method(name="hang")(hang)
    await world.start(counter)
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            await client.call("a", "add", amount=1)
            with contextlib.suppress(TimeoutError, TransactionAborted):
                if how == "timeout":
                    await client.send(Call("a", "hang"), timeout=0.01)
                else:
                    await asyncio.wait_for(client.call("a", "hang"), 0.01)
    assert await client.call("a", "get") == 0


async def hang() -> None:
    await asyncio.Event().wait()


async def test_a_listed_method_may_make_nested_calls(world, client):
    teller, runs = world.counter("teller"), []

    @teller.method(TransactionOption.JOIN)
    async def forward() -> int:
        runs.append(1)
        return await teller.client.call("a", "add", amount=10)

    await world.start(teller, world.counter("a"))
    calls = [Call("teller", "forward"), Call("a", "add", {"amount": 1})]
    await client.transact(calls, attempts=1)
    await client.transact(calls, attempts=1)
    assert await client.call("a", "get") == 22
    assert len(runs) == 3, "only the first list needs a rerun"


async def test_with_no_coordinator_nothing_is_sent():
    [address] = free_addresses(1)
    async with Client(address) as client:
        with pytest.raises(CoordinatorUnavailable, match=address):
            await client.transact(TRANSFER, timeout=0.1)


async def test_a_call_waits_for_a_coordinator_and_a_participant_that_restart(world, client, pair):
    await world.stop(pair[1])
    await world.stop_daemon()
    task = asyncio.create_task(client.transact(TRANSFER, timeout=60))
    await world.start_daemon()
    await until(lambda: world.core.participants.records["b"].parked)
    await world.start(world.counter("b"))
    assert await task == [-1, 1]


async def test_a_call_to_a_participant_that_stays_away_aborts(world, client, pair):
    await world.stop(pair[1])
    with pytest.raises(TransactionAborted, match='"b" is not attached') as caught:
        await client.transact(TRANSFER, timeout=0.2, attempts=1)
    assert caught.value.reason is AbortReason.PARTICIPANT_UNAVAILABLE


class LosesTheReply:
    """Ends the client's stream just as the next commit record is durable."""

    def __init__(self, world, client, then=None):
        log, self.fired = world.daemon.engine.log, asyncio.Event()
        write = log.write

        async def write_and_cut(record):
            await write(record)
            if record.decisions and not self.fired.is_set():
                client._connection._current.end("cut")
                if then is not None:
                    then()
                self.fired.set()

        log.write = write_and_cut


@pytest.mark.parametrize("form", ["block", "transact", "call"])
async def test_a_lost_reply_is_resolved(world, client, pair, form):
    fault = LosesTheReply(world, client)
    if form == "transact":
        assert await client.transact([Call("a", "add", {"amount": 3})]) == [3]
    elif form == "call":
        await client.call("a", "set", value=3)
    else:
        async with client.transaction():
            await client.call("a", "add", amount=3)
    assert fault.fired.is_set()
    assert await balances(client) == [3, 0]


async def test_an_unresolved_commit_is_in_doubt_and_is_not_run_again(world, client, pair):
    dialer, runs = client._connection.dialer, []
    unreachable = Client(free_addresses(1)[0])._connection.dialer
    LosesTheReply(world, client, lambda: setattr(client._connection, "dialer", unreachable))
    before = REGISTRY.get_sample_value("txcoord_client_transactions_total", {"outcome": "in_doubt"})

    async def add():
        runs.append(await client.call("a", "add", amount=1))

    with pytest.raises(TransactionInDoubt) as caught:
        await client.run(add, operation_id="op", request=None, timeout=2)
    assert not isinstance(caught.value, TransactionAborted)
    assert (caught.value.operation_id, runs) == ("op", [1])
    after = REGISTRY.get_sample_value("txcoord_client_transactions_total", {"outcome": "in_doubt"})
    assert after == before + 1
    client._connection.dialer = dialer
    assert await client.outcome(caught.value.transaction_id) is Outcome.COMMITTED


async def test_cancelling_during_commit_does_not_abort(world, client, pair):
    async def transfer():
        async with client.transaction():
            await client.call("a", "add", amount=1)

    prepare, task = pair[0].resource.prepare, asyncio.create_task(transfer())

    async def cancel_then_prepare(transaction_id):
        task.cancel()
        return await prepare(transaction_id)

    pair[0].resource.prepare = cancel_then_prepare
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await balances(client) == [1, 0]


async def test_a_client_that_goes_away_frees_its_locks(world, client, pair):
    other, holding = await world.client(), asyncio.Event()

    async def hold():
        async with other.transaction(timeout=3600):
            await other.call("a", "add", amount=1)
            holding.set()
            await hang()

    task = asyncio.create_task(hold())
    await holding.wait()
    await other.close()
    await world.settled()
    task.cancel()
    assert await balances(client) == [0, 0]


async def test_overload_is_refused_and_admitted_work_finishes(world, client):
    await world.start_daemon(max_open=1)
    await world.start(world.counter("a"))
    async with client.transaction():
        await client.call("a", "add", amount=1)
        async with client.transaction(TransactionOption.SUPPRESS):
            with pytest.raises(Overloaded, match="--max-open"):
                await client.transact([Call("a", "get")])
            with pytest.raises(Overloaded):
                await client.run(lambda: client.call("a", "get"))
    await world.settled()
    assert await client.call("a", "get") == 1
