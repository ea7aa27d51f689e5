import asyncio
import contextlib
import contextvars
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import pytest

import participant_sdk
from participant_sdk import (
    AbortReason,
    AlreadyCommitted,
    Call,
    Command,
    CoordinatorUnavailable,
    InvalidRequest,
    Outcome,
    SagaStatus,
    TransactionAborted,
    TransactionOption,
    current_transaction,
    sync,
)
from participant_sdk.testing import LocalCoordinator
from tests.support.world import World


@dataclass
class Receipt:
    total: Decimal


@pytest.fixture
def local():
    with LocalCoordinator(transaction_timeout=120) as local:
        yield local


@pytest.fixture
def counter(local, tmp_path):
    world = World(tmp_path)
    world.address = local.address
    counter = world.counter("a", lock_timeout=120, lock_acquire_timeout=120)

    @counter.method
    async def interrupt() -> None:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.Event().wait()

    with counter:
        yield counter


@pytest.fixture
def blocking(local, counter):
    with sync.Client(local.address) as client:
        yield client


@pytest.mark.parametrize("kind", ["Client", "Saga"])
def test_it_has_every_method_of_the_async_form(kind):
    public = {name for name in vars(getattr(participant_sdk, kind)) if not name.startswith("_")}
    assert public <= set(vars(getattr(sync, kind)))


def test_a_saga_is_started_found_and_awaited(blocking):
    steps = [Command("a", "add", {"amount": 2}, compensate=None)]
    assert blocking.start_saga(steps, operation_id="s").result(timeout=60) == [2]
    saga = blocking.saga(operation_id="s")
    assert saga.status() is saga.report().status is SagaStatus.COMPLETED


def test_a_block_commits_or_aborts(blocking):
    with blocking.transaction(operation_id="first", request=None) as committed:
        assert current_transaction() is committed
        assert blocking.call("a", "add", amount=1) == 1
    error = StopIteration("mine")
    with pytest.raises(StopIteration) as raised, blocking.transaction() as failed:
        blocking.call("a", "add", amount=1)
        raise error
    with blocking.transaction() as tx:
        blocking.call("a", "add", amount=1)
        tx.abort()
    with pytest.raises(AlreadyCommitted), blocking.transaction(operation_id="first", request=None):
        pytest.fail("The block ran twice.")
    assert raised.value is error
    assert current_transaction() is None
    assert blocking.outcome(committed.id) is Outcome.COMMITTED
    assert blocking.outcome(failed.id) is Outcome.ABORTED
    assert blocking.send(Call("a", "get", returns=float)) == 1.0


def test_a_caught_failure_still_dooms(blocking):
    with (
        pytest.raises(TransactionAborted, match="refuses"),
        blocking.transaction(),
        contextlib.suppress(TransactionAborted),
    ):
        blocking.call("a", "add", amount=1, then_raise=True)


def test_nested_blocks_follow_their_options(blocking):
    with blocking.transaction() as outer:
        with blocking.transaction() as joined:
            assert joined is outer
        with blocking.transaction(TransactionOption.CREATE):
            blocking.call("a", "set", value=57)
        with blocking.transaction(TransactionOption.SUPPRESS):
            assert current_transaction() is None
        outer.abort()
    assert blocking.call("a", "get") == 57


def test_run_retries_on_the_calling_thread_and_replays_its_typed_result(local, blocking):
    threads = []

    def order() -> Receipt:
        threads.append(threading.current_thread())
        return Receipt(Decimal(blocking.call("a", "add", amount=5)))

    local.abort_next(AbortReason.DEADLOCK)
    assert [blocking.run(order, operation_id="o", request=None) for _ in "12"] == [
        Receipt(Decimal(5))
    ] * 2
    assert threads == [threading.current_thread()] * 2


def test_run_works_on_a_thread_that_has_an_event_loop(local, blocking):
    async def in_a_notebook():
        return blocking.run(lambda: blocking.call("a", "add", amount=5))

    local.abort_next(AbortReason.DEADLOCK)
    assert asyncio.run(in_a_notebook()) == 5


def test_block_commits_on_a_thread_that_has_got_an_event_loop_since_it_began(blocking):
    async def close(stack):
        stack.close()

    def work():
        stack = contextlib.ExitStack()
        stack.enter_context(blocking.transaction())
        blocking.call("a", "add", amount=5)
        asyncio.run(close(stack))

    contextvars.copy_context().run(work)
    assert blocking.call("a", "get") == 5


def test_async_block_that_is_discarded_does_not_wait_for_its_stopped_loop(local, blocking):
    client, has_called = participant_sdk.Client(local.address), asyncio.Event()

    async def work():
        async with client.transaction():
            await client.call("a", "add", amount=5)
            has_called.set()
            await asyncio.Event().wait()

    async def clean_up():
        task.cancel()
        await asyncio.gather(task, client.close(), return_exceptions=True)

    with asyncio.Runner() as runner:
        task = runner.get_loop().create_task(work())
        runner.run(has_called.wait())
        # As the garbage collector would.
        task.get_coro().close()
        runner.run(clean_up())
    assert blocking.call("a", "get") == 0


def test_run_passes_on_errors_and_refuses_an_async_function(blocking):
    with pytest.raises(ZeroDivisionError):
        blocking.run(lambda: blocking.call("a", "add", amount=1) / 0)
    with pytest.raises(InvalidRequest, match="plain function"):
        blocking.run(lambda: asyncio.sleep(0))
    assert blocking.call("a", "get") == 0


def test_threads_share_a_client_and_keep_their_own_transactions(blocking):
    def work(number):
        with blocking.transaction() as tx:
            blocking.call("a", "add", amount=1)
            if number % 2:
                tx.abort()
        blocking.transact(Call("a", "add", {"amount": 100}) for _ in "1")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(40)))
        with blocking.transaction():
            calls = [
                pool.submit(contextvars.copy_context().run, blocking.call, "a", "add", amount=1)
                for _ in range(8)
            ]
            assert sorted(call.result() for call in calls) == list(range(4021, 4029))
    assert blocking.call("a", "get") == 4028


@pytest.mark.parametrize("form", ["block", "run"])
def test_ctrl_c_aborts_frees_the_locks_and_leaves_the_client_usable(blocking, form):
    def work():
        blocking.call("a", "add", amount=1)
        blocking.call("a", "interrupt")

    with pytest.raises(KeyboardInterrupt):
        if form == "run":
            blocking.run(work)
        with blocking.transaction():
            work()
    assert current_transaction() is None
    assert blocking.send(Call("a", "get"), timeout=60) == 0


def test_blocking_code_reaches_its_own_state(blocking, counter):
    with blocking.transaction():
        sync.wait(counter.numbers["k"].update(lambda number: setattr(number, "value", 3)))
    assert blocking.call("a", "get") == 3


def test_a_closed_client_says_so(blocking):
    blocking.close()
    with pytest.raises(CoordinatorUnavailable, match="closed"):
        blocking.call("a", "get")


async def test_a_plain_method_calls_on_in_its_transaction(world, client):
    front, blocking = world.counter("front"), sync.Client(world.address)

    @front.method(TransactionOption.CREATE_OR_JOIN)
    def relay(fail: bool) -> None:
        sync.wait(front.numbers["k"].update(lambda n: setattr(n, "value", n.value + 1)))
        blocking.call("back", "add", amount=1)
        if fail:
            raise ValueError("no")

    @front.method
    async def misuse() -> None:
        blocking.call("back", "add", amount=1)

    await world.start(front, world.counter("back"))
    with blocking:
        await client.call("front", "relay", fail=False)
        with pytest.raises(TransactionAborted, match="ValueError"):
            await client.call("front", "relay", fail=True)
        with pytest.raises(TransactionAborted, match="would block"):
            await client.call("front", "misuse")
    assert [await client.call(name, "get") for name in ("front", "back")] == [1, 1]
