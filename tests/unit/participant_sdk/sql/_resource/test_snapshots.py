import asyncio
import contextlib

import pytest
from sqlalchemy import event, inspect, text
from sqlalchemy import select as query
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from participant_sdk import AbortReason, TransactionAborted, TransactionError, TransactionNotAllowed
from tests.support.sql import add, both_servers, drivers, execute, select, three_drivers
from tests.support.waiting import until

TOTAL = "select sum(n) from numbers"


class Base(DeclarativeBase):
    pass


class Number(Base):
    __tablename__ = "numbers"
    k: Mapped[str] = mapped_column(primary_key=True)
    n: Mapped[int]


@pytest.fixture(autouse=True)
async def patient_holds(world):
    await world.start_daemon(snapshot_hold_s=5)


async def total(resource):
    return (await execute(resource, TOTAL))[0][0]


async def is_left_clean(site, client, resource):
    """Its one connection writes again, and sees the present."""
    async with client.transaction():
        await execute(resource, add(1, "c"))
        assert await total(resource) == site.database.value(TOTAL) + 1
    await site.audit()
    return True


@three_drivers
async def test_it_shows_its_moment_locks_nothing_and_leaves_the_pool_clean(site, client):
    resource = await site.start(pool_size=1, isolation="read committed")
    await client.call("db", "add", amount=1)
    async with client.snapshot("db"):
        site.database.query(add(10), "insert into numbers values ('d', 100)")
        assert await total(resource) == 1
        await execute(resource, "set time zone 'UTC'" if site.is_postgres else "set @n = 1")
        site.database.query(add(10))
        assert await client.call("db", "get") == 1
    assert await is_left_clean(site, client, resource)


@both_servers
async def test_what_commits_while_it_waits_for_the_hold_is_in_it(site, client):
    resource = await site.start()
    open_snapshot = resource.open_snapshot

    async def open_and_write(work):
        await open_snapshot(work)
        site.database.query(add(1))

    resource.open_snapshot = open_and_write
    async with client.snapshot("db"):
        assert await total(resource) == 1


@both_servers
async def test_no_statement_writes_locks_or_moves_the_moment(site, client):
    refused = [add(1), f"{select()} for update", "select bump()", "commit", "rollback", "begin"]
    refused += ["create table other (n integer)", "set transaction read write"]
    if site.is_postgres:
        site.database.query(
            f"create function bump() returns int language sql as $$ {add(1)} returning n $$",
            "create function blob() returns oid language sql as $$ select lo_create(0) $$",
        )
        refused += [f"{select()} for share", "select blob()", "reset transaction_isolation"]
    else:
        site.database.query(
            f"create function bump() returns int begin {add(1)}; return 1; end",
            "create function peek() returns int "
            f"begin declare x int; {select()} lock in share mode into x; return x; end",
            "create index by_n on numbers (n)",
            "create procedure tally() begin declare x int; "
            "set x = (select count(*) from numbers force index (by_n)); select x; end",
        )
        refused += [f"{select()} lock in share mode", f"set @n = ({select()})", "select peek()"]
        refused += ["call tally()", "lock tables numbers read", "set autocommit = 0, @n = peek()"]
    resource = await site.start(pool_size=1)
    reasons = {}
    for sql in refused:
        with pytest.raises(TransactionError) as caught:
            async with client.snapshot("db"):
                site.database.query(add(1))
                with contextlib.suppress(Exception):
                    await execute(resource, sql)
        reasons[sql] = getattr(caught.value, "reason", None)
    assert {reasons[sql] for sql in refused[:3]} == {AbortReason.READ_ONLY_VIOLATED}
    assert site.value() == len(refused)
    assert await is_left_clean(site, client, resource)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg2", "pymysql"])
async def test_the_applications_sessions_keep_the_moment_however_they_end(site, client):
    resource = await site.start()

    def use(first, second):
        seen = []
        for end in (first.commit, first.rollback, first.close, second.close):
            site.database.query(add(1))
            seen += [first.scalar(text(TOTAL)), second.scalar(text(TOTAL))]
            end()
        with contextlib.suppress(Exception), first.begin_nested():
            first.execute(text("select nothing from numbers"))
        with contextlib.suppress(Exception):
            first.execute(text("select nothing from numbers"))
        first.rollback()
        streamed = first.scalars(text("select n from numbers").execution_options(yield_per=1))
        seen.append(sum(streamed))
        first.close()
        return seen

    async with client.snapshot("db"):
        if resource.engine.dialect.is_async:
            second = AsyncSession(resource.engine).sync_session
            seen = await AsyncSession(resource.engine).run_sync(use, second)
        else:
            seen = await asyncio.to_thread(use, Session(resource.engine), Session(resource.engine))
    assert seen == [0] * 9


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_objects_that_a_session_had_before_are_loaded_anew(site, client):
    resource = await site.start()
    async with AsyncSession(resource.engine, autoflush=False) as session:
        a, b, c = [await session.get(Number, key) for key in "abc"]
        for moment in (1, 2):
            site.database.query("update numbers set n = n + 1")
            async with client.snapshot("db"):
                site.database.query("update numbers set n = n + 10 where k = 'c'")
                assert (await session.get(Number, "a")).n == moment
                assert (await session.scalar(query(Number).filter_by(k="b"))).n == moment
        assert (a.n, b.n, c.n) == (2, 2, 0)
        a.n = 100
        with pytest.raises(TransactionNotAllowed, match="changes from before"):
            async with client.snapshot("db"):
                await session.scalars(query(Number))


@pytest.mark.parametrize("driver", ["psycopg2", "pymysql"])
async def test_a_report_may_ask_for_repeatable_reads_and_for_tables_as_pandas_does(site, client):
    resource = await site.start(isolation="read committed")
    options = {"isolation_level": "REPEATABLE READ", "postgresql_readonly": True}

    def report():
        with resource.engine.connect().execution_options(**options) as connection:
            assert not inspect(connection).has_table(TOTAL)
            with contextlib.suppress(Exception):
                inspect(connection).has_table(TOTAL * 10)
            return connection.scalar(text(TOTAL))

    async with client.snapshot("db"):
        site.database.query(add(1))
        assert await asyncio.to_thread(report) == 0


@drivers("Postgres")
async def test_it_outlasts_the_servers_idle_timeouts_and_defaults(site, client):
    if site.is_postgres:
        for setting in (
            "idle_in_transaction_session_timeout = 300",
            "default_transaction_isolation = serializable",
            "default_transaction_deferrable = on",
        ):
            site.database.query(f"alter database {site.database.name} set {setting}")
    participant = site.participant()
    if not site.is_postgres:
        limits = "wait_timeout = 1, idle_readonly_transaction_timeout = 1"
        event.listen(
            participant.resource._engine,
            "connect",
            lambda dbapi, _: dbapi.cursor().execute(f"set {limits}, tx_isolation = 'serializable'"),
        )
    await site.world.start(participant)
    async with client.snapshot("db"):
        site.database.query(add(1))
        await asyncio.sleep(0.4 if site.is_postgres else 1.2)
        assert await total(participant.resource) == 0


@pytest.mark.parametrize("driver", ["psycopg"])
@pytest.mark.direct
async def test_behind_a_pooler_a_checkout_event_neither_takes_it_nor_is_lost(
    site, client, pgbouncer
):
    participant = site.participant(url=pgbouncer(site.database, "transaction"))
    resource, tenant = participant.resource, "select set_config('app.tenant', 'ida', false)"
    event.listen(resource.engine, "checkout", lambda dbapi, *_: dbapi.cursor().execute(tenant))
    open_snapshot = resource.open_snapshot

    async def open_and_write(work):
        await open_snapshot(work)
        site.database.query(add(1))

    resource.open_snapshot = open_and_write
    await site.world.start(participant)
    async with client.snapshot("db"):
        site.database.query(add(10))
        assert await total(resource) == 1
        assert await execute(resource, "select current_setting('app.tenant')") == [("ida",)]


@both_servers
async def test_a_table_that_was_truncated_since_fails_it_and_a_new_index_does_not(site, client):
    resource = await site.start()
    site.database.query(add(1))
    if site.is_postgres:
        async with client.snapshot("db"):
            site.database.query("create index on numbers (n)")
            assert await total(resource) == 1
    with pytest.raises(TransactionAborted, match=r"truncated|definition has changed") as caught:
        async with client.snapshot("db"):
            site.database.query("truncate table numbers")
            await total(resource)
    assert caught.value.retryable


@pytest.mark.parametrize("driver", ["psycopg2"])
async def test_a_replaced_table_fails_it_also_after_a_rollback_has_freed_its_lock(site, client):
    resource = await site.start()
    swap = "alter table numbers rename to t; alter table spare rename to numbers; "
    swap += "alter table t rename to spare"
    site.database.query("create table spare (like numbers)", "create table unread (n int)")

    def plainly(session):
        session.scalar(text(TOTAL))

    def by_index_in_a_savepoint(session):
        savepoint = session.begin_nested()
        session.execute(text("set local enable_seqscan = off"))
        session.scalar(text(select()))
        savepoint.rollback()

    def streaming(session):
        list(session.scalars(text(TOTAL).execution_options(yield_per=1)))

    async def report(change, read):
        def run():
            with Session(resource.engine) as session:
                read(session)

        async with client.snapshot("db"):
            site.database.query(change)
            await asyncio.to_thread(run)

    await report("truncate unread", streaming)
    for change in ("truncate numbers", swap):
        for read in (by_index_in_a_savepoint, streaming, plainly):
            with pytest.raises(TransactionAborted, match="may have looked empty"):
                await report(change, read)


@both_servers
async def test_a_lost_connection_is_never_replaced(site, client):
    resource = await site.start()
    own, kill = "select connection_id()", "kill {}"
    if site.is_postgres:
        own, kill = "select pg_backend_pid()", "select pg_terminate_backend({}, 10000)"
    with pytest.raises(TransactionAborted):
        async with client.snapshot("db"):
            site.database.query(kill.format((await execute(resource, own))[0][0]))
            for _ in range(2):
                with pytest.raises(TransactionAborted):
                    await total(resource)


@drivers("Postgres")
async def test_snapshots_leave_half_of_the_pool_to_writers(site, client):
    resource = await site.start(pool_size=2)
    totals, may_end = [], asyncio.Event()

    async def read():
        async with client.snapshot("db"):
            totals.append(await total(resource))
            await may_end.wait()

    readers = asyncio.gather(read(), read())
    await until(lambda: totals and len(resource._open.branches) == 2)
    await client.call("db", "add", amount=1)
    may_end.set()
    await readers
    assert totals == [0, 1]
