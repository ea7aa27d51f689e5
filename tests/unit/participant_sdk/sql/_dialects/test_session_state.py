"""A branch finds its connection as it was set up, whatever the last one ran (rule 22)."""

import asyncio
import contextlib
import contextvars

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from participant_sdk import TransactionNotAllowed
from participant_sdk.sql import Postgres, SQLAlchemy
from participant_sdk.sql._base.gids import Gid
from tests.support.sql import ON_MARIADB, ON_POSTGRES, add, execute, hold_back
from tests.support.waiting import until

TENANT = "select coalesce(current_setting('app.tenant', true), '')"
SESSION = (
    "select current_user::text, current_setting('timezone'), current_setting('search_path'), "
    "coalesce(current_setting('app.region', true), ''), "
    "coalesce(current_setting('app.tenant', true), ''), "
    "(select count(*)::int from pg_locks where locktype = 'advisory' "
    "and database = (select oid from pg_database where datname = current_database()))"
)
both_resources = pytest.mark.parametrize("driver", ["Postgres", "psycopg"])
on_mariadb = pytest.mark.parametrize("driver", ON_MARIADB)


async def commit(client, db, *statements):
    async with client.transaction():
        return await execute(db, *statements)


async def end_in_every_way(client, db, *statements):
    """Yields after a branch that only read, one that was prepared, and one that aborted."""
    for more, aborts in (((), False), ((add(1),), False), ((add(100),), True)):
        async with client.transaction() as transaction:
            await execute(db, *more, *statements)
            if aborts:
                transaction.abort()
        await until(lambda: not db._open.branches)
        yield


def on_connect(db, *statements, autocommit=False):
    @sa.event.listens_for(getattr(db.engine, "sync_engine", db.engine), "connect")
    def set_up(connection, _):
        if autocommit:
            connection.autocommit = True
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        cursor.close()
        connection.commit()
        if autocommit:
            connection.autocommit = False


def resource_with(driver, url, *statements):
    """One connection, set up by these statements, and fit for any pooler."""
    if driver == "Postgres":

        async def init(connection):
            for statement in statements:
                await connection.execute(statement)

        zone = {"timezone": "Asia/Tokyo"}
        return Postgres(url, pool_size=1, init=init, statement_cache_size=0, server_settings=zone)
    options = {
        "asyncpg": {
            "statement_cache_size": 0,
            "prepared_statement_cache_size": 0,
            "prepared_statement_name_func": str,
        },
        "psycopg2": {},
    }.get(driver, {"prepare_threshold": None})
    create = sa.create_engine if driver in ("psycopg", "psycopg2") else create_async_engine
    url = url.replace("://", f"+{driver}://", 1)
    db = SQLAlchemy(create(url, pool_size=1, max_overflow=0, connect_args=options))
    on_connect(db, "set timezone = 'Asia/Tokyo'", autocommit=True)
    on_connect(db, *statements)
    return db


@pytest.mark.parametrize(
    ("driver", "pooling"),
    [
        *((driver, pooling) for driver in ON_POSTGRES for pooling in (None, "transaction")),
        ("Postgres", "session"),
        ("psycopg2", "session"),
    ],
)
async def test_the_set_up_survives_and_nothing_else_does(site, world, client, pgbouncer, pooling):
    database = site.database
    owner, tenant = f"owner_{database.name}", f"tenant_{database.name}"
    database.query(
        f"create role {owner}",
        f"create role {tenant}",
        f"grant all on schema public to {owner}",
        f"grant all on numbers to {owner}, {tenant}",
        "create function settle() returns void language sql "
        "as $$ select set_config('app.region', 'é;''%', false) $$",
        f"""create function meddle() returns void language plpgsql as $$ begin
            perform set_config('app.tenant', '7', false), set_config('app.region', 'x', false);
            perform pg_advisory_lock(1);
            set timezone = 'UTC'; set search_path = pg_catalog; set role {tenant};
        end $$""",
    )
    url = pgbouncer(database, pooling) if pooling else database.url
    set_up = f"set role {owner}", 'set search_path = "A, b", public', "select settle()"
    db = resource_with(site.driver, url, *set_up)
    await world.start(world.participant("db", db))
    expected = [(owner, "Asia/Tokyo", '"A, b", public', "é;'%", "", 0)]
    if pooling == "transaction":
        assert await asyncio.to_thread(sessions_of_other_clients, url) == {*database.query(SESSION)}
    assert await commit(client, db, SESSION) == expected
    async for _ in end_in_every_way(client, db, "select meddle()"):
        assert await commit(client, db, SESSION) == expected
    await site.audit(a=1)
    await until(lambda: site.markers() == 0)
    if pooling:
        [(*stock, _)] = database.query(SESSION)
        assert await asyncio.to_thread(sessions_of_other_clients, url) == {(*stock, 0)}


@both_resources
async def test_a_set_up_script_survives_a_pooler_however_it_begins(site, world, client, pgbouncer):
    set_up = (
        "-- Ours.\nset app.region = 'north'",
        "with t as (select '7' as id) select set_config('app.tenant', id, false) from t",
        "create extension if not exists plpgsql; set search_path = public",
    )
    db = resource_with(site.driver, pgbouncer(site.database, "transaction"), *set_up)
    await world.start(world.participant("db", db))
    [session] = await commit(client, db, SESSION)
    assert session[2:5] == ("public", "north", "7")


def sessions_of_other_clients(url):
    with contextlib.ExitStack() as stack:
        # Each holds a session of the pooler, so that together they see them all.
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(6)]
        return {client.execute(SESSION).fetchone() for client in clients}


@both_resources
@pytest.mark.parametrize("tables", ["numbers", "all tables in schema public"])
async def test_a_role_that_a_function_takes_on_does_not_strand_the_branch(site, client, tables):
    name, password = site.database.name, site.database.server.password
    site.database.query(
        f"create role tenant_{name}",
        f"create role app_{name} login password '{password}' in role tenant_{name}",
        f"grant all on schema public to app_{name}",
        "create function enter() returns void language plpgsql "
        f"as $$ begin set local role tenant_{name}; end $$",
    )
    db = await site.start(url=site.database.url.replace("postgres:", f"app_{name}:"))
    site.database.query(f"grant all on {tables} to tenant_{name}")
    await commit(client, db, "select enter()", add(1))
    await site.audit(a=1)


@both_resources
async def test_a_connection_is_reused_whatever_it_has_set(site, client):
    db = await site.start(pool_size=1)
    backend = await commit(client, db, "select pg_backend_pid()")
    for statement in (
        "select set_config('app.tenant', n::text, false) from numbers where (k = 'a') = true",
        "select set_config('app.tenant', '7', 1 = 1)",
        "set app.tenant = '7'; set app.password = 'x'; set session authorization pg_monitor",
        "declare held cursor with hold for select 1",
        "declare held cursor with hold for select 2",
    ):
        await commit(client, db, statement)
        assert await commit(client, db, TENANT) == [("",)]
    assert await commit(client, db, "select pg_backend_pid()") == backend


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_session_lock_lasts_until_the_decision(site, client):
    db = await site.start()
    let_go = hold_back(db, "commit")
    locks = "select pg_advisory_lock(-5), pg_advisory_lock_shared(-1, 2)"
    committing = asyncio.create_task(commit(client, db, locks, add(1)))
    await until(site.database.prepared)
    try_both = "select pg_try_advisory_xact_lock(-5), pg_try_advisory_xact_lock(-1, 2)"
    assert site.database.query(try_both) == [(False, False)]
    let_go()
    await committing
    await until(lambda: site.database.query(try_both) == [(True, True)])


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_deferred_trigger_runs_under_the_branchs_settings(site, client):
    site.database.query(
        "create table seen (tenant text)",
        "create function note() returns trigger language plpgsql as $$ begin "
        "insert into seen values (current_setting('app.tenant')); return null; end $$",
        "create constraint trigger late after update on numbers initially deferred "
        "for each row execute function note()",
    )
    await commit(client, await site.start(), "set app.tenant = '7'", add(1))
    assert site.database.value("select tenant from seen") == "7"


@both_resources
async def test_a_commit_is_seen_however_the_session_reads_backslashes(site, client):
    db = await site.start()
    with pytest.raises(TransactionNotAllowed):
        await commit(client, db, "set standard_conforming_strings = off", r"do '\''; commit")


@pytest.mark.parametrize("driver", ["psycopg2", "asyncpg"])
@pytest.mark.parametrize("pooling", [None, "session", "transaction"])
async def test_what_a_checkout_event_sets_is_for_that_transaction_alone(
    site, world, client, pgbouncer, pooling
):
    tenant = contextvars.ContextVar("tenant", default=None)
    url = pgbouncer(site.database, pooling) if pooling else site.database.url
    db = resource_with(site.driver, url, "set app.tenant = 'nobody'")

    @sa.event.listens_for(getattr(db.engine, "sync_engine", db.engine), "checkout")
    def enter(connection, *_):
        if tenant.get():
            connection.cursor().execute(f"set app.tenant = {tenant.get()}")

    await world.start(world.participant("db", db))
    tenant.set(7)
    async with client.transaction():
        assert await execute(db, add(1), TENANT) == [("7",)]
        if pooling:
            others = await asyncio.to_thread(sessions_of_other_clients, url)
            assert others == {*site.database.query(SESSION)}
    tenant.set(None)
    assert await commit(client, db, TENANT) == [("nobody",)]


@on_mariadb
async def test_mariadb_keeps_its_connection_and_its_set_up_and_nothing_else(site, world, client):
    role = f"role_{site.database.name}"
    site.database.query(
        f"create role {role}",
        """create procedure meddle() begin
            set foreign_key_checks = 0, time_zone = '+00:00', @tenant = 7, @region = 'x';
            create temporary table scratch (i int);
            do get_lock(database(), 0);
        end""",
    )
    participant = site.participant(pool_size=1)
    db = participant.resource
    on_connect(db, "set time_zone = '+09:00', sql_mode = '', @region = 'é', @rate = 1.50")
    await world.start(participant)
    query = (
        "select connection_id(), @@foreign_key_checks, @@time_zone, @@sql_mode, @tenant, @region, "
        "concat(@rate), database(), current_role(), is_free_lock(database()), @@autocommit, "
        "@@character_set_client, last_insert_id()"
    )
    [expected] = await commit(client, db, query)
    assert expected[1:8] == (1, "+09:00", "", None, "é", "1.50", site.database.name)
    meddling = "call meddle()", f"set role {role}", "use mysql", "set names latin1"
    more = "set @a = last_insert_id(5), autocommit = 0", "set sql_mode = 'ORACLE'"
    async for _ in end_in_every_way(client, db, *meddling, *more):
        assert await commit(client, db, query) == [expected]
    await site.audit(a=1)
    assert not world.core.confirmations.heuristics


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_a_temporary_table_of_the_set_up_is_there_for_every_branch(site, world, client):
    participant = site.participant(pool_size=1)
    db = participant.resource
    on_connect(db, "create temporary table scratch (i int)")
    await world.start(participant)
    for _ in range(2):
        await commit(client, db, "insert into scratch values (1)")
        assert await commit(client, db, "select count(*) from scratch") == [(0,)]


@on_mariadb
async def test_the_application_cannot_observe_txcoords_statements(site, client):
    site.database.query(
        "create table log (id serial, n int)", "create table old (i int) engine=Aria"
    )
    db = await site.start()
    await commit(client, db, "update numbers set n = 1", "insert into log (n) values (row_count())")
    finding = "select sql_calc_found_rows * from numbers limit 1"
    await commit(client, db, finding, "insert into log (n) values (found_rows())")
    await commit(
        client,
        db,
        "insert into log (n) values (0)",
        "update log set n = last_insert_id() where n = 0",
    )
    assert site.database.query("select n from log order by id") == [(3,), (3,), (3,)]
    [(_, code, _)] = await commit(client, db, "select 1 / 0", "show warnings")
    assert code == 1365


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_a_branch_cannot_be_committed_by_its_own_xid(site, client):
    db = await site.start()
    with pytest.raises(TransactionNotAllowed):
        async with client.transaction() as transaction:
            xid = Gid(db._open.store.id, transaction.id).xid
            await execute(db, add(1), f"xa end {xid}", f"xa commit {xid} one phase")
    await site.audit(a=0)


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_mariadb_runs_what_does_not_end_the_branch(site, client):
    site.database.query("create table old (i int) engine=MyISAM", "insert into old values (5)")
    db = await site.start()
    for statement in (
        "update numbers join old set n = i where k = 'a'",
        "analyze select * from numbers",
        f"begin not atomic {add(1)}; end",
        "set @old = @@sql_mode",
    ):
        await commit(client, db, statement)
    async with client.transaction() as transaction:
        await execute(db, "set @a = 0, autocommit = 0", add(100))
        transaction.abort()
    await site.audit(a=6)
