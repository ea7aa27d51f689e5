"""What one branch does to its connection does not reach the next."""

import contextvars

import pytest
import sqlalchemy as sa

from participant_sdk import ResourceUnusable
from tests.support.sql import add, execute

TENANT = "select coalesce(current_setting('app.tenant', true), '')"


async def commit(client, db, *statements):
    async with client.transaction():
        return await execute(db, *statements)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_asyncpg_forgets_what_a_function_or_a_statement_left(site, client):
    site.database.query(
        "create function enter() returns text language sql "
        "as $$ select set_config('app.tenant', '7', false) $$"
    )
    db = await site.start(pool_size=1, server_settings={"timezone": "Asia/Tokyo"})
    await commit(client, db, "select enter()")
    assert await commit(client, db, TENANT) == [("",)]
    for _ in range(2):
        await commit(client, db, "declare held cursor with hold for select 1")
    await commit(client, db, "set session authorization pg_monitor")
    query = "select current_user::text, current_setting('timezone')"
    assert await commit(client, db, query) == [("postgres", "Asia/Tokyo")]


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_setting_in_init_that_would_not_last_is_refused(site):
    async def init(connection):
        await connection.execute("set timezone = 'Asia/Tokyo'")

    with pytest.raises(ResourceUnusable, match=r"TimeZone.*server_settings"):
        await site.start(init=init)


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_an_engine_on_postgres_keeps_a_connection_only_after_local_settings(site, client):
    db = await site.start(pool_size=1)
    for setting in ("set app.tenant = '7'", "select set_config('app.tenant', '7', false)"):
        await commit(client, db, setting, add(1))
        assert await commit(client, db, TENANT) == [("",)]
    local = "set local app.tenant = '7'", "select set_config('app.tenant', '7', true)"
    backend = await commit(client, db, *local, "select pg_backend_pid()")
    assert await commit(client, db, "select pg_backend_pid()") == backend


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_mariadb_forgets_settings_temporary_tables_and_the_default_database(site, client):
    db = await site.start(pool_size=1)
    for _ in range(2):
        await commit(client, db, "create temporary table scratch (i int)")
    await commit(client, db, "set foreign_key_checks = 0", "set @password = 1")
    assert await commit(client, db, "select @@foreign_key_checks, @password") == [(1, None)]
    await commit(client, db, "use mysql")
    assert await commit(client, db, "select database()") == [(site.database.name,)]


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_a_checkout_event_sees_the_context_of_the_code_that_opened_the_block(site, client):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []
    participant = site.participant()
    db = participant.resource
    sa.event.listen(db.engine, "checkout", lambda *_: seen.append(tenant.get()))
    await site.world.start(participant)
    tenant.set(7)
    await commit(client, db, "select 1")
    assert seen[-1] == 7
