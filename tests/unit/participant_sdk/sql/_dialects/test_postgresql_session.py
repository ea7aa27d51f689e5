"""A login that acts as another role, as rotated credentials do."""

import asyncio
import contextlib

import asyncpg
import pytest

from participant_sdk import AbortReason, TransactionAborted
from participant_sdk.sql._base.gids import Gid
from tests.support.sql import add, execute, reply_promptly
from tests.support.waiting import until
from tests.unit.participant_sdk.sql._dialects.test_session_state import sessions_of_other_clients
from tests.unit.participant_sdk.sql._resource.test_orphans import crash, decided_but_not_told
from throwaway import PgBouncer

pytestmark = pytest.mark.parametrize("driver", ["Postgres"])


@pytest.fixture
def url(site, monkeypatch):
    reply_promptly(monkeypatch)
    database = site.database
    owner, login = f"owner_{database.name}", f"login_{database.name}"
    database.query(
        f"create role {owner}",
        f"create role {login} login password '{database.server.password}' in role {owner}",
        f"alter role {login} set role = {owner}",
        f"grant all on schema public to {owner}",
        f"grant all on numbers to {owner}",
    )
    return database.url.replace("postgres:", f"{login}:")


async def test_a_backend_that_may_not_be_ended_does_not_hold_up_phase_two(site, world, client, url):
    await site.start(url=url)
    dying = site.last
    gid, _ = await decided_but_not_told(site, client)
    async with client.transaction() as aborted:
        aborted.abort()
    # What a vanished host that had another login leaves behind.
    label = Gid(gid.store_id, aborted.id).label
    left = await asyncpg.connect(site.database.url, server_settings={"application_name": label})
    try:
        db = await site.start(url=url)
        await asyncio.gather(db.rollback(aborted.id), return_exceptions=True)
        await crash(world, dying)
        await site.audit(a=1)
    finally:
        await left.close()


async def test_a_deadlock_is_found_and_its_victims_statement_is_ended(site, client, url):
    first = await site.start("first", url=url, lock_acquire_timeout=600)
    second = await site.start("second", url=url, lock_acquire_timeout=600)
    has_locked = []

    async def transfer(one, key, other, other_key):
        async with client.transaction(timeout=600):
            await execute(one, add(1, key))
            has_locked.append(key)
            await until(lambda: len(has_locked) == 2)
            await execute(other, add(1, other_key))

    both = transfer(first, "a", second, "b"), transfer(second, "b", first, "a")
    results = await asyncio.wait_for(asyncio.gather(*both, return_exceptions=True), 60)
    [victim] = filter(None, results)
    assert isinstance(victim, TransactionAborted) and victim.reason is AbortReason.DEADLOCK
    await site.audit(a=1, b=1)


@pytest.mark.direct
@pytest.mark.parametrize("pooling", [None, "session", "transaction"])
async def test_a_branch_that_another_role_of_the_login_prepared_is_finished(
    site, world, client, url, pooling
):
    database = site.database
    login, tenant = f"login_{database.name}", f"tenant_{database.name}"
    database.query(f"create role {tenant} role {login}")
    await site.start(url=url)
    committed, _ = await decided_but_not_told(site, client)
    async with client.transaction() as transaction:
        transaction.abort()
    aborted = Gid(committed.store_id, transaction.id)
    await crash(world, site.last)
    database.query(f"rollback prepared '{committed}'")
    marker = f"insert into txcoord_applied values {(*committed,)}"
    for gid, *work in ((committed, add(1), marker), (aborted, add(1, "b"))):
        database.query("begin", *work, f"set local role {tenant}", f"prepare transaction '{gid}'")

    with contextlib.ExitStack() as stack:
        if pooling:
            pooler = stack.enter_context(PgBouncer(database.server, pool_mode=pooling))
            url = url.replace(f":{database.server.port}/", f":{pooler.port}/")
        before = await asyncio.to_thread(sessions_of_other_clients, url)
        await site.start(url=url, statement_cache_size=0)
        await site.audit(a=1, b=0)
        await until(lambda: site.markers() == 0)
        await world.stop(site.last)
        assert await asyncio.to_thread(sessions_of_other_clients, url) == before
    assert not world.core.confirmations.heuristics
