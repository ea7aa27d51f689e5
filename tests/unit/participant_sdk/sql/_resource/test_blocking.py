"""Transactions on threads, with blocking drivers."""

import asyncio
import contextlib
import random
import time

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from participant_sdk import AbortReason, TransactionAborted, sync
from participant_sdk._context.loop_thread import BlockingCall
from participant_sdk._context.spans import Spans
from tests.support.sql import add, select
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("driver", ["psycopg", "pymysql"])


@pytest.fixture
async def blocking_client(world):
    client = sync.Client(world.address)
    yield client
    await asyncio.to_thread(client.close)


def increment(client, db, pause_s=0, **options):
    with client.transaction(**options), Session(db.engine) as session, session.begin():
        session.execute(text(add(1)))
        time.sleep(pause_s)
        session.execute(text(select()))


@pytest.mark.parametrize("form", ["block", "traced block", "run", "operation"])
async def test_block_waits_for_the_event_loop_once_and_then_reads_its_writes(
    site, blocking_client, monkeypatch, form
):
    def work():
        if form == "run":
            blocking_client.run(lambda: increment(blocking_client, db))
        elif form == "operation":
            increment(blocking_client, db, operation_id=f"after {len(waits)}", request=None)
        else:
            increment(blocking_client, db)

    monkeypatch.setattr("participant_sdk._base.connection._FRESH_S", 600)
    if form == "traced block":
        monkeypatch.setattr("participant_sdk._context.tracing.spans", Spans(None))
    # An operation id must be claimed first.
    turns = 2 if form == "operation" else 1
    db = await site.start()
    await asyncio.to_thread(increment, blocking_client, db)
    waits, start = [], BlockingCall.start
    monkeypatch.setattr(BlockingCall, "start", lambda *given: waits.append(start(*given)))
    monkeypatch.delattr(BlockingCall, "hand_over")
    [(before,)] = site.database.query(select())
    for done in range(1, 6):
        await asyncio.to_thread(work)
        assert (len(waits), site.database.query(select())[0][0]) == (done * turns, before + done)


async def test_aborts_that_race_threads_leave_no_branch_place_or_write(
    world, site, blocking_client
):
    db = await site.start()
    [(before,)] = site.database.query(select())
    committed = []

    def work():
        for _ in range(15):
            with contextlib.suppress(TransactionAborted):
                increment(blocking_client, db, random.random() * 0.002)
                committed.append(1)

    database = db._open
    working = asyncio.gather(*(asyncio.to_thread(work) for _ in range(4)))
    while not working.done():
        await asyncio.sleep(random.random() * 0.02)
        for transaction_id in list(database.host.branches.table)[-1:]:
            database.host.abort(transaction_id, TransactionAborted(AbortReason.LOCK_TIMEOUT, "x"))
    await working
    await world.settled()
    await until(lambda: not (database.branches or database._pool.places.taken))
    assert site.database.query(select())[0][0] == before + len(committed)
    assert len(committed) < 60 and not site.database.prepared()
