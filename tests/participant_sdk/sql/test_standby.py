"""A PostgreSQL whose synchronous standby does not answer."""

import asyncio

import pytest

from participant_sdk import AbortReason, TransactionAborted
from tests.support.databases import installed
from tests.support.sql import ON_POSTGRES, add, execute
from tests.support.waiting import until
from throwaway import PostgresServer

pytestmark = pytest.mark.parametrize("driver", ON_POSTGRES)


@pytest.fixture(scope="module")
def server():
    """Only a transaction that asks for the standby waits for it."""
    with installed(PostgresServer)(
        synchronous_standby_names="absent",
        synchronous_commit="local",
        client_min_messages="error",
        fsync="off",
    ) as server:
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
