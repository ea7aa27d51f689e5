import asyncio
import contextlib
import signal
import threading

import pytest

from participant_sdk import current_transaction
from participant_sdk._context.loop_thread import background_loop, entered, run


async def test_a_participant_runs_under_a_plain_with(world, client):
    counter = world.counter("a")
    await asyncio.to_thread(counter.__enter__)
    try:
        await client.call("a", "set", value=3)
        assert await client.call("a", "get") == 3
    finally:
        await asyncio.to_thread(counter.__exit__)
    assert not counter.is_attached


async def test_a_thread_joins_with_a_plain_with(world, client):
    counter = await world.start(world.counter("a"))
    loop = asyncio.get_running_loop()

    def handle(header):
        with counter.join(header) as tx:
            assert current_transaction() is tx
            run(counter.numbers["k"].update(lambda number: setattr(number, "value", 4)), loop)

    async with client.transaction() as tx:
        await asyncio.to_thread(handle, tx.headers()["txcoord-context"])
    assert await client.call("a", "get") == 4


def test_an_error_comes_back_as_the_same_object():
    error = TimeoutError("mine")

    async def fail():
        raise error

    with pytest.raises(TimeoutError) as raised:
        run(fail(), background_loop())
    assert raised.value is error


def test_ctrl_c_cancels_the_work_and_waits_for_its_clean_up():
    cleaned = []

    async def work():
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            cleaned.append(True)

    # Under xdist too, tests run in the main thread.
    with pytest.raises(KeyboardInterrupt):
        run(work(), background_loop())
    assert cleaned


def test_ctrl_c_in_a_body_reaches_the_manager_and_spares_the_loop():
    seen = []

    class Manager(contextlib.AbstractAsyncContextManager):
        async def __aexit__(self, kind, error, traceback):
            seen.append(kind)

    with pytest.raises(KeyboardInterrupt), entered(Manager(), background_loop()):
        raise KeyboardInterrupt
    assert seen == [KeyboardInterrupt]
    assert run(asyncio.sleep(0, "alive"), background_loop()) == "alive"


async def test_blocking_the_serving_loop_is_refused():
    with pytest.raises(RuntimeError, match="would block"):
        run(asyncio.sleep(0), asyncio.get_running_loop())
