"""A PostgreSQL whose synchronous standby does not answer."""

import asyncio
import contextlib

import pytest

from participant_sdk import AbortReason, TransactionAborted
from tests.support.databases import installed
from tests.support.sql import ON_POSTGRES, add, execute, hold_back, reply_promptly
from tests.support.waiting import until
from throwaway import PostgresServer

pytestmark = pytest.mark.parametrize("driver", ON_POSTGRES)


@pytest.fixture(scope="module")
def server():
    """Only a transaction that asks for the standby waits for it."""
    with installed(PostgresServer)(
        synchronous_standby_names="absent",
        client_min_messages="error",
        fsync="off",
    ) as server:
        server.query("alter system set synchronous_commit = local", "select pg_reload_conf()")
        yield server


@pytest.fixture
def new_database(server):
    return server.create_database


async def test_a_prepare_that_stops_waiting_for_its_standby_votes_no(site, client):
    db = await site.start()

    async def commit():
        async with client.transaction():
            await execute(db, add(1), "set local synchronous_commit = on")

    committing = asyncio.create_task(commit())
    cancel = "select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'"
    await until(lambda: site.database.query(cancel))
    with pytest.raises(TransactionAborted, match="synchronous standby") as caught:
        await committing
    assert caught.value.reason is AbortReason.RESOURCE_ERROR
    await client.run(lambda: execute(db, add(2)))
    await site.audit(a=2)


async def test_a_commit_is_not_acknowledged_until_it_is_replicated(
    site, world, client, monkeypatch
):
    reply_promptly(monkeypatch)
    server = site.database.server
    db = await site.start()
    let_go = hold_back(db, "commit")
    async with client.transaction() as transaction:
        await execute(db, add(1))

    waiting = "select pid from pg_stat_activity where wait_event = 'SyncRep'"
    with standby_required(server):
        let_go()
        # The commit itself, and then each later look that finds its marker.
        for _ in range(6):
            await until(lambda: server.query(waiting.replace("pid", "pg_cancel_backend(pid)")))
        await until(lambda: site.value() == 1)
        assert transaction.id in world.core.confirmations.pending
        assert site.markers() == 1
    await until(
        lambda: (
            server.query(waiting.replace("pid", "pg_cancel_backend(pid)")) == []
            and site.markers() == 0
        )
    )


@contextlib.contextmanager
def standby_required(server):
    def set_to(level):
        server.query(f"alter system set synchronous_commit = {level}", "select pg_reload_conf()")

    set_to("on")
    try:
        yield
    finally:
        set_to("local")
