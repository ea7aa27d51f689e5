"""Async code that takes a thread for each blocking step, from a pool that others fill."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import fastapi
import httpx
import pytest
import uvloop
from sqlalchemy.orm import Session

from participant_sdk import AbortReason, Call, Client, TransactionAborted, sync
from participant_sdk._base import stand_ins
from participant_sdk.integrations.asgi import TransactionMiddleware
from tests.support.sql import add
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("driver", ["psycopg"])

LONG_S = 600
# More than the threads of asyncio's pool, on any machine.
CROWD = 40


def run(db, sql):
    with db.connection() as connection:
        connection.exec_driver_sql(sql)


async def in_two_steps(client, first):
    async with client.transaction(timeout=60):
        await asyncio.to_thread(first)
        await asyncio.to_thread(int)


@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, uvloop.new_event_loop])
async def test_threads_that_wait_for_a_connection_leave_its_holder_one(site, world, new_loop):
    db = await site.start(pool_size=2, lock_acquire_timeout=LONG_S)

    async def crowd():
        async with Client(world.address) as client:
            steps = (in_two_steps(client, lambda: run(db, add(1))) for _ in range(CROWD))
            await asyncio.gather(*steps)

    def on_a_loop_of_its_own():
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(crowd())

    await asyncio.to_thread(on_a_loop_of_its_own)
    await site.audit(a=CROWD)


async def test_threads_that_wait_for_a_row_leave_its_holder_one(site, client):
    db = await site.start(pool_size=CROWD, lock_acquire_timeout=LONG_S)
    await asyncio.gather(*(in_two_steps(client, lambda: run(db, add(1))) for _ in range(CROWD)))
    await site.audit(a=CROWD)


async def test_threads_that_wait_for_a_call_leave_the_holder_of_its_lock_one(site, world, client):
    await site.start(pool_size=2, lock_acquire_timeout=LONG_S)
    caller = sync.Client(world.address)
    steps = (in_two_steps(client, lambda: caller.call("db", "add", amount=1)) for _ in range(CROWD))
    await asyncio.gather(*steps)
    await asyncio.to_thread(caller.close)
    await site.audit(a=CROWD)


async def test_so_do_threads_that_wait_outside_any_transaction(site, world, client):
    await site.start(pool_size=2, lock_acquire_timeout=LONG_S)
    caller, call, holds = (
        sync.Client(world.address),
        Call("db", "add", {"amount": 1}),
        asyncio.Event(),
    )

    async def one_shots():
        await holds.wait()
        await asyncio.gather(*(asyncio.to_thread(caller.transact, [call]) for _ in range(CROWD)))

    crowd = asyncio.create_task(one_shots())
    async with client.transaction(timeout=60):
        await client.send(call)
        holds.set()
        await until(lambda: len(world.core.transactions.open) > 1)
        await asyncio.to_thread(int)
    await crowd
    await asyncio.to_thread(caller.close)
    await site.audit(a=CROWD + 1)


@pytest.mark.parametrize("pool_size", [2, 45], ids=["for a connection", "for a row"])
async def test_a_crowd_of_requests_leaves_fastapi_a_thread_to_answer_with(site, pool_size):
    db = await site.start(pool_size=pool_size, lock_acquire_timeout=LONG_S)
    app = fastapi.FastAPI()
    app.add_middleware(TransactionMiddleware, participant=site.last, atomic_requests=True)

    # FastAPI takes a thread again to check the result.
    @app.post("/")
    def increment() -> int:
        with Session(db.engine) as session, session.begin():
            session.connection().exec_driver_sql(add(1))
        return 1

    limiter = anyio.to_thread.current_default_thread_limiter()
    size = limiter.total_tokens
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as http:
        responses = await asyncio.gather(*(http.post("/") for _ in range(size + 20)))
    assert {(response.status_code, response.text) for response in responses} == {(200, "1")}
    await until(lambda: limiter.total_tokens == size)
    await site.audit(a=size + 20)


async def test_past_the_limit_of_threads_new_work_is_turned_away(site, client, monkeypatch):
    monkeypatch.setattr(stand_ins, "MAX_STAND_INS", 4)
    db = await site.start(pool_size=1, lock_acquire_timeout=LONG_S)
    steps = (in_two_steps(client, lambda: run(db, add(1))) for _ in range(CROWD))
    aborts = [*filter(None, await asyncio.gather(*steps, return_exceptions=True))]
    assert 0 < len(aborts) < CROWD
    assert {(type(abort), abort.reason, abort.retryable) for abort in aborts} == {
        (TransactionAborted, AbortReason.RESOURCE_ERROR, True)
    }
    await site.audit(a=CROWD - len(aborts))


def test_an_executor_of_the_applications_own_keeps_its_size(driver):
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(stand_ins.pool_of_this_thread).result() is None


def test_a_thread_that_only_has_such_a_name_is_left_alone(driver):
    found = []

    def job(_):
        found.append(stand_ins.pool_of_this_thread())

    thread = threading.Thread(name="asyncio_jobs", target=job, args=(lambda: found.append("ran"),))
    thread.start()
    thread.join()
    assert found == [None]
