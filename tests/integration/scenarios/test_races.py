"""Messages and writes that arrive in an awkward order."""

import asyncio
import contextlib
import contextvars
from collections import Counter
from random import Random

import grpc
import pytest

from coordinator.log.sqlite import SqliteLog
from participant_sdk import Outcome, TransactionAborted, TransactionInDoubt
from tests.support.waiting import until
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1.coordinator_pb2_grpc import CoordinatorStub
from txcoord.wire.grpc_link import open_channel


@pytest.fixture
async def stub(world):
    """A caller of the unary methods, who can say things that the SDK never would."""
    async with open_channel(world.address) as channel:
        yield CoordinatorStub(channel)


async def status_of(call):
    try:
        await call
    except grpc.aio.AioRpcError as error:
        return error.code()
    return grpc.StatusCode.OK


async def begin_and_add(stub, key="k", timeout_ms=0):
    options = wire.TransactionOptions(timeout_ms=timeout_ms)
    transaction_id = (await stub.Begin(wire.BeginRequest(options=options))).transaction_id
    for name in "ab":
        await status_of(stub.Call(add_request(transaction_id, name, key)))
    return transaction_id


def add_request(transaction_id, name, key="k"):
    arguments = f'{{"amount": 1, "key": "{key}"}}'
    return wire.CallRequest(
        transaction_id=transaction_id, participant=name, method="add", arguments_json=arguments
    )


def commit(stub, transaction_id):
    return status_of(stub.Commit(wire.CommitRequest(transaction_id=transaction_id)))


def abort(stub, transaction_id):
    return status_of(stub.Abort(wire.AbortRequest(transaction_id=transaction_id)))


class Gate:
    """Holds the calls of an async method until it is opened."""

    def __init__(self, owner, method):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        self.passed = 0
        original = getattr(owner, method)

        async def held(*arguments):
            self.reached.set()
            await self.opened.wait()
            result = await original(*arguments)
            self.passed += 1
            return result

        setattr(owner, method, held)


class LateLog(SqliteLog):
    """The first decision's write raises at once, and lands only when the test lets it."""

    def __init__(self, folder):
        super().__init__(folder)
        self.may_land = asyncio.Event()
        self.late = None

    async def write(self, write):
        if write.decisions and not self.may_land.is_set():
            self.late = write
            raise TimeoutError("no answer from the disk")
        await super().write(write)

    async def close(self):
        if self.late is not None:
            await self.may_land.wait()
            await super().write(self.late)
            self.late = None
        await super().close()


async def test_a_commit_record_that_fails_but_lands_late_is_never_called_an_abort(
    world, client, pair
):
    log = LateLog(world.folder / "log")
    await world.start_daemon(log)
    await pair.audit(0)
    try:
        with pytest.raises(TransactionInDoubt) as caught:
            await client.transact(pair.adds(), timeout=1.5)
        for participant in (pair.a, pair.b):
            assert (await participant.resource.scan()).prepared == [caught.value.transaction_id]
    finally:
        log.may_land.set()
    assert await client.outcome(caught.value.transaction_id) is Outcome.COMMITTED
    await pair.audit(1)


async def test_commit_races_the_timeout_and_an_abort(world, client, pair, stub):
    random, winners = Random(0), Counter()

    async def after(delay_s, ask, transaction_id):
        await asyncio.sleep(delay_s)
        return await ask(stub, transaction_id)

    async def race(key, scale_s):
        """Returns whether it committed."""
        timeout_ms = max(1, round(scale_s * random.uniform(0.5, 3) * 1000))
        transaction_id = await begin_and_add(stub, key, timeout_ms)
        committed, aborted = await asyncio.gather(
            after(random.random() * scale_s, commit, transaction_id),
            after(random.random() * scale_s * 2, abort, transaction_id),
        )
        assert committed in (grpc.StatusCode.OK, grpc.StatusCode.ABORTED)
        won = committed is grpc.StatusCode.OK
        assert (aborted is grpc.StatusCode.OK) != won
        assert await client.outcome(transaction_id) is Outcome["COMMITTED" if won else "ABORTED"]
        return won

    async def lane(key):
        # The scale follows the machine's speed, so that the races stay close.
        scale_s = 0.02
        for _ in range(40):
            won = await race(key, scale_s)
            winners[key] += won
            scale_s *= 0.8 if won else 1.25

    keys = [f"key-{number}" for number in range(5)]
    await asyncio.gather(*map(lane, keys))
    for key in keys:
        await pair.audit(winners[key], key)
    # Commits, timeouts and requested aborts each won some.
    assert winners.total() and len(world.daemon.engine.stats.aborts) >= 2


async def test_commit_after_expiry_is_refused(world, pair, stub):
    transaction_id = await begin_and_add(stub, timeout_ms=100)
    await until(lambda: world.daemon.engine.stats.aborts)
    assert await commit(stub, transaction_id) is grpc.StatusCode.ABORTED
    await pair.audit(0)


async def test_commit_after_pruning_is_unknown_and_never_an_abort(world, client, pair):
    await world.start_daemon(retention_s=0.01)
    async with open_channel(world.address) as channel:
        stub = CoordinatorStub(channel)
        transaction_id = await begin_and_add(stub)
        assert await commit(stub, transaction_id) is grpc.StatusCode.OK

        async def is_pruned():
            outcome = await client.outcome(transaction_id)
            assert outcome is not Outcome.ABORTED
            return outcome is Outcome.UNKNOWN

        await until(is_pruned)
        with pytest.raises(grpc.aio.AioRpcError, match="is unknown") as caught:
            await stub.Commit(wire.CommitRequest(transaction_id=transaction_id))
    assert caught.value.code() is not grpc.StatusCode.ABORTED
    await pair.audit(1)


async def test_a_rescan_leaves_a_branch_alone_while_its_sibling_is_slow(world, client, pair):
    slow_vote = Gate(pair.b.resource, "prepare")
    committing = asyncio.create_task(client.transact(pair.adds(), timeout=60, attempts=1))
    await slow_vote.reached.wait()
    await until(lambda: pair.a.resource._open.prepared)
    scans, inquiries = Gate(pair.a.resource, "scan"), []
    scans.opened.set()
    on_inquiry = world.core.recovery.on_inquiry
    world.core.recovery.on_inquiry = lambda *ask: (inquiries.append(ask), on_inquiry(*ask))
    await until(lambda: scans.passed and inquiries)
    slow_vote.opened.set()
    assert await committing == [1, 1]
    await pair.audit(1)


async def test_an_abort_that_overtakes_the_work_undoes_it(world, client, pair, stub):
    slow, running, may_write = world.counter("slow"), asyncio.Event(), asyncio.Event()
    refusals = []

    @slow.method(name="stubborn")
    async def add(amount: int, key: str) -> None:
        running.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        await may_write.wait()
        try:
            await slow.numbers[key].update(lambda number: setattr(number, "value", amount))
        except TransactionAborted as error:
            refusals.append(error)

    await world.start(slow)
    transaction_id = await begin_and_add(stub)
    request = add_request(transaction_id, "slow")
    request.method = "stubborn"
    call = asyncio.create_task(status_of(stub.Call(request)))
    await running.wait()
    assert await abort(stub, transaction_id) is grpc.StatusCode.OK
    assert await call is grpc.StatusCode.ABORTED
    may_write.set()
    await until(lambda: refusals)
    assert await status_of(stub.Call(add_request(transaction_id, "a"))) is grpc.StatusCode.ABORTED
    assert await client.call("slow", "get") == 0
    await pair.audit(0)


async def test_an_abort_that_overtakes_the_join_refuses_it(world, client, pair):
    async with client.transaction() as transaction:
        await client.send(pair.adds()[0])
        [header] = transaction.headers().values()
        transaction.abort()
    await until(lambda: world.daemon.engine.stats.aborts)

    async def join_late():
        async with pair.b.join(header):
            await pair.b.numbers["k"].update(lambda number: setattr(number, "value", 1))

    with pytest.raises(TransactionAborted):
        await asyncio.create_task(join_late(), context=contextvars.Context())
    await pair.audit(0)


async def test_an_abort_that_overtakes_the_prepare_undoes_it(pair, stub):
    slow_disk = Gate(pair.b.resource._storage, "write")
    transaction_id = await begin_and_add(stub)
    committing = asyncio.create_task(commit(stub, transaction_id))
    await until(lambda: pair.b.resource._open.prepared)
    assert await abort(stub, transaction_id) is grpc.StatusCode.OK
    assert await committing is grpc.StatusCode.ABORTED
    await until(lambda: not pair.b._host.branches.table)
    slow_disk.opened.set()
    await until(lambda: not pair.b.resource._open.prepared)
    await pair.audit(0)
