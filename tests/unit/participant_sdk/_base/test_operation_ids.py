import asyncio
import contextlib
from decimal import Decimal
from functools import partial

import grpc
import pytest

from participant_sdk import (
    AlreadyCommitted,
    Call,
    Client,
    Command,
    InvalidRequest,
    OperationIdConflict,
    OperationInProgress,
    Outcome,
    TransactionAborted,
    TransactionOption,
    sync,
)
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import BeginRequest, CommitRequest
from txcoord.v1.coordinator_pb2_grpc import CoordinatorStub

ADD = [Call("a", "add", {"amount": 1, "key": "k"})]


@pytest.fixture(autouse=True)
async def counter(world):
    return await world.start(world.counter("a"))


async def test_concurrent_duplicates_apply_once_and_replay_after_a_restart(world, client):
    clients = [client, await world.client()]
    results = await asyncio.gather(
        *(clients[i % 2].transact(ADD, operation_id="op") for i in range(50))
    )
    assert results == [[1]] * 50
    await world.start_daemon()
    reordered = [Call("a", "add", {"key": "k", "amount": 1})]
    assert await client.transact(reordered, operation_id="op") == [1]
    assert await client.outcome(operation_id="op") is Outcome.COMMITTED
    assert await client.call("a", "get") == 1


async def test_run_replays_its_typed_result_and_runs_nothing(client):
    async def charge() -> Decimal:
        return Decimal("0.10") * await client.call("a", "add", amount=1)

    results = await asyncio.gather(
        *(client.run(charge, operation_id="op", request=None) for _ in range(5))
    )
    assert results == [Decimal("0.10")] * 5
    with pytest.raises(AlreadyCommitted) as caught:
        async with client.transaction(operation_id="op", request=None):
            pytest.fail("the block ran")
    assert await client.outcome(caught.value.transaction_id) is Outcome.COMMITTED


async def test_an_id_is_bound_to_its_request(client):
    await client.transact(ADD, operation_id="listed")
    with pytest.raises(OperationIdConflict):
        await client.transact([Call("a", "add", {"amount": 2})], operation_id="listed")
    await client.run(lambda: client.call("a", "get"), operation_id="run", request={"n": 1})
    with pytest.raises(OperationIdConflict):
        await client.run(lambda: client.call("a", "get"), operation_id="run", request={"n": 2})
    assert await client.call("a", "get") == 1


async def test_an_abort_frees_the_id_for_a_duplicate_that_waits(world, client):
    other = await world.client()
    async with client.transaction(operation_id="op", request=None) as first:
        async with client.transaction(TransactionOption.SUPPRESS):
            assert await other.outcome(operation_id="op") is Outcome.PENDING
            with pytest.raises(OperationInProgress):
                await other.run(
                    lambda: asyncio.sleep(0), operation_id="op", request=None, wait=False
                )
            duplicate = asyncio.create_task(other.transact(ADD, operation_id="op"))
        await until(lambda: len(world.core.transactions.open) == 2)
        first.abort()
    assert await duplicate == [1]


async def test_a_duplicate_that_times_out_is_not_called_aborted(client):
    async with client.transaction(operation_id="op", request=None):
        async with client.transaction(TransactionOption.SUPPRESS):
            with pytest.raises(OperationInProgress) as caught:
                await client.transact(ADD, operation_id="op", timeout=0.2)
        await client.call("a", "add", amount=1)
    assert not isinstance(caught.value, TransactionAborted)


async def test_a_result_that_cannot_be_stored_aborts(client):
    async def work():
        await client.call("a", "add", amount=1)
        return object()

    with pytest.raises(InvalidRequest):
        await client.run(work, operation_id="op", request=None)
    assert await client.call("a", "get") == 0


async def test_a_block_that_joins_cannot_take_an_id(client):
    with pytest.raises(InvalidRequest, match="begins a transaction"):
        async with client.transaction(), client.transaction(operation_id="op", request=None):
            pytest.fail("the block ran")


async def test_an_id_outlives_plain_outcomes_and_then_expires(world, client):
    await world.start_daemon(retention_s=0.001, operation_retention_s=3600)
    await client.transact(ADD, operation_id="kept")
    async with client.transaction() as plain:
        await client.call("a", "add", amount=1)

    async def is_pruned():
        return await client.outcome(plain.id) is Outcome.UNKNOWN

    await until(is_pruned)
    assert await client.outcome(operation_id="kept") is Outcome.COMMITTED


async def test_an_id_needs_its_request(client):
    with pytest.raises(InvalidRequest, match="request=None"):
        await client.run(lambda: client.call("a", "add", amount=10), operation_id="a")
    with pytest.raises(InvalidRequest, match="request=None"):
        async with client.transaction(operation_id="a"):
            pytest.fail("the block ran")
    assert await client.call("a", "get") == 0


class Consumer:
    def __init__(self, client):
        self.client = client

    async def handle(self) -> int:
        return await self.client.call("a", "add", amount=1)

    __call__ = handle


class OtherConsumer(Consumer):
    pass


async def credit(client) -> int:
    return await client.call("a", "add", amount=1)


async def notify(client) -> int:
    return await client.call("a", "add", amount=1)


async def run_with(function, client) -> int:
    return await function(client)


def retried(function):
    async def wrapper(tries=2):
        try:
            return await function()
        except OSError:
            return await wrapper(tries - 1)

    return wrapper


@pytest.mark.parametrize(
    "pair",
    [
        lambda c: (partial(credit, c), partial(notify, c)),
        lambda c: (partial(run_with, credit, c), partial(run_with, notify, c)),
        lambda c: (lambda: credit(c), lambda: notify(c)),
        lambda c: (Consumer(c).handle, OtherConsumer(c).handle),
        lambda c: (Consumer(c), OtherConsumer(c)),
        lambda c: [retried(retried(partial(handler, c))) for handler in (credit, notify)],
        lambda c: [lambda f=f, key=str.lower: f(c) for f in (credit, notify)],
    ],
    ids=["partials", "one runner", "lambdas", "inherited methods", "objects", "wrappers", "loop"],
)
async def test_another_function_never_gets_a_replay(client, pair):
    options = {"operation_id": "m-1", "request": {"amount": 1}, "returns": int}
    assert await client.run(pair(client)[0], **options) == 1
    with pytest.raises(OperationIdConflict, match="namespace="):
        await client.run(pair(client)[1], **options)
    assert await client.run(pair(client)[0], **options) == 1


async def test_a_function_that_was_renamed_replays_under_its_old_name(client):
    options = {"operation_id": "m-1", "request": None}
    await client.run(partial(credit, client), **options)
    old_name = f"{__name__}.credit"
    assert await client.run(partial(notify, client), function_name=old_name, **options) == 1


async def test_a_blocking_run_is_bound_to_the_caller_s_function(world):
    def first():
        return 1

    def second():
        return 2

    def run_both():
        with sync.Client(world.address) as client:
            client.run(first, operation_id="op", request=None)
            client.run(second, operation_id="op", request=None)

    with pytest.raises(OperationIdConflict):
        await asyncio.to_thread(run_both)


async def test_namespaces_keep_the_same_id_apart(world, client):
    steps = [Command("a", "add", {"amount": 1}, compensate=None)]
    for _ in range(2):
        for namespace in ("shop", "billing"):
            async with Client(world.address, namespace=namespace) as own:
                await own.run(partial(credit, own), operation_id="run", request=None)
                await own.transact(ADD, operation_id="list")
                saga = await own.start_saga(steps, operation_id="saga")
                await saga.result()
                found = await own.saga(operation_id="saga")
                assert (found.id, found.operation_id) == (saga.id, "saga")
                assert await own.outcome(operation_id="run") is Outcome.COMMITTED
    assert await client.call("a", "get") == 6
    assert await client.outcome(operation_id="run") is Outcome.UNKNOWN
    assert await client.outcome(operation_id="shop/run") is Outcome.COMMITTED
    with pytest.raises(InvalidRequest, match="cannot hold"):
        Client(world.address, namespace="a/b")


@pytest.mark.parametrize(
    ("stored", "request_now", "replays"),
    [
        # The fingerprints that version 0.1 stored for no request, and for {"n": 1}.
        ("bb5bb1b3a77487eecdeb0af136abad36", None, True),
        ("bb5bb1b3a77487eecdeb0af136abad36", {"n": 1}, True),
        ("6c2a9f9ffc2217125623991b6ad4a538", {"n": 1}, True),
        ("6c2a9f9ffc2217125623991b6ad4a538", {"n": 2}, False),
    ],
)
async def test_an_id_that_was_stored_without_a_function_still_replays(
    world, client, monkeypatch, stored, request_now, replays
):
    with monkeypatch.context() as patch:
        patch.setattr("coordinator.core.transactions.lifecycle.begin_fingerprint", lambda _: stored)
        await client.run(partial(credit, client), operation_id="old", request=None)
    await world.start_daemon()
    with contextlib.nullcontext() if replays else pytest.raises(OperationIdConflict):
        assert await client.run(partial(notify, client), operation_id="old", request=request_now)
    assert await client.call("a", "get") == 1


@pytest.mark.parametrize("request_json", ["", '{"n": 1}'])
async def test_an_id_of_a_caller_that_names_no_function_replays(world, client, request_json):
    async with grpc.aio.insecure_channel(world.address) as channel:
        stub = CoordinatorStub(channel)
        begun = await stub.Begin(BeginRequest(operation_id="op", request_json=request_json))
        await stub.Commit(CommitRequest(transaction_id=begun.transaction_id, result_json="7"))
    assert await client.run(partial(credit, client), operation_id="op", request={"n": 1}) == 7


async def test_a_function_never_gets_the_replay_of_a_block(client):
    async with client.transaction(operation_id="op", request=None):
        await client.call("a", "add", amount=1)
    with pytest.raises(OperationIdConflict):
        await client.run(partial(credit, client), operation_id="op", request=None)
