"""Requests of one transaction that reach different replicas, and replicas that differ."""

import asyncio

import pytest

from participant_sdk import (
    AbortReason,
    Call,
    Command,
    InvalidRequest,
    Overloaded,
    Participant,
    TransactionAborted,
    TransactionError,
    TransactionOption,
)
from participant_sdk._participant.participant import host_of
from participant_sdk._participant.relays import Elsewhere
from tests.support.replicas import Worker
from tests.support.waiting import until
from txcoord.wire import ids, limits
from txcoord.wire.grpc_link import GrpcDialer


class _Dialer(GrpcDialer):
    process_id = ""


def replica(world, name, process_id, methods=("where",)):
    dialer = _Dialer(world.address)
    dialer.process_id = process_id
    participant = Participant(name, dialer=dialer)

    async def where() -> str:
        return process_id

    for method in methods:
        participant.method(TransactionOption.CREATE_OR_JOIN, name=method)(where)
    return participant


async def start_worker(world, process_id, name="service"):
    async def view(request):
        worker.served += 1
        if request == b"raise":
            raise ValueError("no")
        if request == b"wait":
            await worker.go_on.wait()
        return bytes(limits.MAX_RELAY_BYTES + 1) if request == b"large" else process_id.encode()

    worker = Worker(replica(world, name, process_id), view)
    worker.served, worker.go_on = 0, asyncio.Event()
    await world.start(worker.participant)
    return worker


@pytest.fixture
async def pair(world):
    return await start_worker(world, "one"), await start_worker(world, "two")


def header(transaction):
    return transaction.headers()[ids.HEADER_NAME]


async def test_parallel_requests_to_any_replicas_are_served_by_one(world, client, pair):
    async with client.transaction() as tx:
        answers = await asyncio.gather(*(w.serve(header(tx), b"") for w in pair * 5))
    assert len(set(answers)) == 1
    assert sorted(worker.served for worker in pair) == [0, 10]
    assert not world.core.forwarding.open


async def test_a_service_with_two_participants_keeps_a_transaction_in_one_process(
    world, client, pair
):
    await world.start(replica(world, "other", "two"), replica(world, "other", "one"))
    for worker in pair * 2:
        async with client.transaction() as tx:
            home = await client.call("other", "where")
            assert await worker.serve(header(tx), b"") == home.encode()
        async with client.transaction() as tx:
            home = await worker.serve(header(tx), b"")
            assert await client.call("other", "where") == home.decode()
        assert (
            len(set(await client.transact([Call(n, "where") for n in ("service", "other")]))) == 1
        )


async def test_a_call_stays_in_its_callers_process(pair):
    own = pair[0].participant.client
    for _ in range(2):
        async with own.transaction():
            assert await own.call("service", "where") == "one"


async def test_a_call_prefers_a_replica_that_can_serve_later_requests(world, client, pair):
    await world.start(replica(world, "service", "task worker"))
    for _ in range(3):
        async with client.transaction() as tx:
            home = await client.call("service", "where")
            assert await pair[0].serve(header(tx), b"") == home.encode()


async def test_a_request_is_not_relayed_to_another_participant(world, client, pair):
    stranger = await start_worker(world, "three", "stranger")
    async with client.transaction() as tx:
        await pair[0].serve(header(tx), b"")
        assert await stranger.serve(header(tx), b"") == b"three"


async def aborts(client, pair, work):
    """The reason, when `work` follows a request to the first worker and catches its error."""
    with pytest.raises(TransactionError) as caught:
        async with client.transaction() as tx:
            await pair[0].serve(header(tx), b"")
            await work(tx)
    return getattr(caught.value, "reason", None)


async def test_an_error_answer_comes_back_though_it_aborted_the_transaction(client, pair):
    async def work(tx):
        assert await pair[1].serve(header(tx), b"raise") == b"ValueError"

    assert await aborts(client, pair, work) is AbortReason.APPLICATION_ERROR


@pytest.mark.parametrize("what", ["request", "answer"])
async def test_too_much_to_relay_is_refused_and_nothing_commits(client, pair, what):
    async def work(tx):
        request = bytes(limits.MAX_RELAY_BYTES + 1) if what == "request" else b"large"
        with pytest.raises(InvalidRequest, match=f"The {what} is over 2 MiB"):
            await pair[1].serve(header(tx), request)

    await aborts(client, pair, work)
    assert pair[0].served == 1 + (what == "answer")


async def test_the_largest_requests_fit_the_stream(client, pair):
    async with client.transaction() as tx:
        await pair[0].serve(header(tx), b"")
        large = [pair[1].serve(header(tx), bytes(limits.MAX_RELAY_BYTES)) for _ in range(3)]
        assert await asyncio.gather(*large) == [b"one"] * 3


async def test_a_relayed_header_works_once(client, pair):
    async def work(tx):
        once = header(tx)
        with pytest.raises(Elsewhere) as caught:
            await host_of(pair[1].participant).joins.join(*ids.parse_header(once), kind="test")
        assert await caught.value.relay(b"") == b"one"
        with pytest.raises(TransactionAborted, match="twice"):
            await caught.value.relay(b"")

    assert await aborts(client, pair, work) is AbortReason.ORPHAN_CALL
    assert pair[0].served == 2


@pytest.mark.parametrize("lost", [0, 1], ids=["receiver", "sender"])
async def test_a_lost_relay_dooms(world, client, pair, lost):
    async def work(tx):
        request = asyncio.create_task(pair[1].serve(header(tx), b"wait"))
        await until(lambda: pair[0].served == 2)
        pair[lost].participant._runner.attacher.attachment.end("cut")
        with pytest.raises(TransactionAborted):
            await request
        await until(lambda: not world.core.transactions.open)
        pair[0].go_on.set()
        await until(lambda: not world.core.forwarding.open)

    assert await aborts(client, pair, work) is AbortReason.PARTICIPANT_UNAVAILABLE


async def test_relays_are_bounded(client, pair, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RELAYS", 1)

    async def work(tx):
        first = asyncio.create_task(pair[1].serve(header(tx), b"wait"))
        await until(lambda: pair[0].served == 2)
        with pytest.raises((Overloaded, TransactionAborted), match="Too much"):
            await pair[1].serve(header(tx), b"")
        pair[0].go_on.set()
        await first

    await aborts(client, pair, work)


async def test_work_goes_to_a_replica_that_has_the_method(world, client):
    await world.start(
        replica(world, "service", "old"), replica(world, "service", "new", ("where", "added"))
    )
    for _ in range(4):
        assert await client.call("service", "added") == "new"
        both = [Call("service", "where"), Call("service", "added")]
        assert await client.transact(both) == ["new", "new"]
        saga = await client.start_saga([Command("service", "added", compensate="where")])
        assert await saga.result() == ["new"]


async def test_lone_calls_are_spread_over_two_replicas(client, pair):
    assert {await client.call("service", "where") for _ in range(2)} == {"one", "two"}


async def test_a_new_replica_gets_only_its_share_of_blocks_until_one_needs_it(world, client):
    await world.start(
        replica(world, "service", "old"), replica(world, "service", "new", ("where", "added"))
    )

    async def block(*methods):
        async with client.transaction():
            return [await client.call("service", method) for method in methods]

    assert [await block("where") for _ in range(2)] == [["old"], ["new"]]
    with pytest.raises(TransactionAborted, match='lacks "added"') as aborted:
        await block("where", "added")
    assert aborted.value.retryable
    assert [await block("where", "added") for _ in range(3)] == [["new", "new"]] * 3
