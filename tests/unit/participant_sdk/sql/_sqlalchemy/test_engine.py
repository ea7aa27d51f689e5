"""The application's own sessions and connections, at the edges of a transaction."""

import asyncio
import contextlib
import contextvars
import itertools
import sys
from typing import Annotated

import fastapi
import httpx
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from participant_sdk import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
    TransactionNotAllowed,
    TransactionOption,
    TransactionRequired,
    sync,
)
from participant_sdk.integrations.asgi import TransactionMiddleware
from participant_sdk.sql import SQLAlchemy
from participant_sdk.sql._drivers.engine import EngineConnection
from tests.support.sql import CANCELLING_ASYNCPG, Site, add, make_resource
from tests.support.waiting import until
from tests.unit.participant_sdk.sql._resource.test_block import CancelledAt
from tests.unit.participant_sdk.sql._sqlalchemy.session_scripts import bump, commit_bump
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import Number, engines, in_session

sync_engine = pytest.mark.parametrize("driver", ["psycopg"])
async_engine = pytest.mark.parametrize("driver", ["asyncpg"])


def engine_of(db):
    return getattr(db.engine, "sync_engine", db.engine)


async def blocking(db, function, *arguments):
    """Runs code that is written for a sync engine, on either kind."""
    run = greenlet_spawn if engine_of(db).dialect.is_async else asyncio.to_thread
    return await run(function, *arguments)


async def on_engine(db, function):
    return await blocking(db, function, engine_of(db))


@pytest.fixture
async def db(site):
    db = await site.start()
    yield db
    await on_engine(db, sa.Engine.dispose)


@engines
async def test_a_write_to_a_row_that_a_block_holds_joins_and_is_undone(site, client, db):
    def write_twice(engine):
        with sessionmaker(engine).begin() as session:
            bump(session)
        with engine.begin() as connection:
            bump(connection)

    async with client.transaction() as transaction:
        await in_session(db, bump)
        await on_engine(db, write_twice)
        assert await in_session(db, lambda session: session.get(Number, "a").n) == 3
        transaction.abort()
    await site.audit(a=0)


@sync_engine
async def test_an_earlier_copy_and_a_disposed_engine_join(site, world, client):
    engine = sa.create_engine(site.database.driver_url("psycopg"))
    copy = engine.execution_options(isolation_level="READ COMMITTED")
    with engine.connect() as oldest:
        await world.start(world.participant("db", SQLAlchemy(engine)))
        with pytest.raises(TransactionNotAllowed, match="before its engine"):
            async with client.transaction():
                await asyncio.to_thread(bump, oldest)
    for _ in range(2):
        async with client.transaction() as transaction:
            await asyncio.to_thread(commit_bump, copy)
            transaction.abort()
        engine.dispose()
    await site.audit(a=0, b=0)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_a_query_outside_a_transaction_stays_on_sqlalchemys_fast_path(db):
    def calls(engine):
        names = []
        for _ in range(2):
            names.clear()
            sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_qualname))
            try:
                with Session(engine) as session:
                    session.scalars(sa.select(Number)).all()
            finally:
                sys.setprofile(None)
        return names

    names = await on_engine(db, calls)
    assert "Connection._execute_context" in names
    assert not {"_JoinedListener.__init__", "Routed.route"} & set(names)


@sync_engine
async def test_the_applications_own_engine_listeners_run_in_the_transaction(db, site, client):
    sa.event.listen(db.engine, "engine_connect", bump)
    async with client.transaction() as transaction:
        await on_engine(db, lambda engine: engine.connect().commit())
        transaction.abort()
    await site.audit(a=0, b=0)
    async with client.transaction():
        await on_engine(db, lambda engine: engine.connect().commit())
    await site.audit(a=1, b=0)


@sync_engine
async def test_without_its_participant_the_engine_works_only_outside_transactions(site, client):
    db = make_resource(site.driver, site.database.url)
    await on_engine(db, commit_bump)
    with pytest.raises(TransactionAborted, match="while its participant runs"):
        async with client.transaction():
            with pytest.raises(TransactionRequired):
                await on_engine(db, commit_bump)
    db.engine.dispose()
    await site.audit(b=1)


@engines
async def test_suppress_and_create_leave_the_transaction_with_an_idle_session(site, client, db):
    session = Session(engine_of(db))

    def keep(key):
        bump(session, key)
        session.commit()

    async with client.transaction() as transaction:
        await blocking(db, keep, "a")
        for key, option in {"b": TransactionOption.SUPPRESS, "c": TransactionOption.CREATE}.items():
            await blocking(db, session.get, Number, "a")
            async with client.transaction(option=option):
                await blocking(db, keep, key)
        transaction.abort()
    await site.audit(a=0, b=1, c=1)


@engines
async def test_a_session_with_work_in_one_transaction_is_refused_elsewhere(site, client, db):
    for option in (TransactionOption.SUPPRESS, TransactionOption.CREATE):
        session = Session(engine_of(db))
        with pytest.raises(TransactionAborted, match="outside that transaction"):
            async with client.transaction():
                await blocking(db, bump, session)
                with pytest.raises(TransactionNotAllowed):
                    async with client.transaction(option=option):
                        await blocking(db, session.commit)
        await blocking(db, session.close)
    await site.audit(a=0)


@sync_engine
async def test_a_session_is_refused_to_a_thread_that_has_lost_its_transaction(site, client, db):
    def write_elsewhere(session):
        with pytest.raises(TransactionNotAllowed, match="copy_context"):
            contextvars.Context().run(bump, session)

    def own_session(engine):
        with Session(engine) as session:
            write_elsewhere(session)

    for way in (lambda: on_engine(db, own_session), lambda: in_session(db, write_elsewhere)):
        with pytest.raises(TransactionError, match="outside that transaction"):
            async with client.transaction():
                await way()
    await site.audit(a=0)


@engines
async def test_a_session_that_only_read_beforehand_joins_and_is_reusable(site, client, db):
    session = Session(engine_of(db))
    number = await blocking(db, session.get, Number, "a")
    for commits in (False, True, True):
        async with client.transaction() as transaction:
            number.n += 1
            await blocking(db, session.commit)
            await blocking(db, session.get, Number, "b")
            if not commits:
                transaction.abort()
        await blocking(db, getattr, number, "n")
    number.n += 10
    await blocking(db, session.commit)
    await site.audit(a=12)


@engines
async def test_work_that_began_before_the_transaction_never_commits_inside_it(site, client, db):
    def lock(session):
        session.get(Number, "a", with_for_update=True)

    def use_a_cursor(session):
        session.connection().connection.cursor().execute(add(1))

    for begin, go_on in itertools.product([bump, lock, use_a_cursor], [bump, Session.commit]):
        session = Session(engine_of(db))
        await blocking(db, begin, session)
        with pytest.raises(TransactionNotAllowed, match="began its work outside"):
            async with client.transaction():
                await blocking(db, go_on, session)
        await blocking(db, session.close)
    await site.audit(a=0)


@sync_engine
async def test_what_was_read_beforehand_cannot_enter_an_exclusive_transaction(site, client, db):
    with Session(db.engine) as session:
        number = session.get(Number, "a")
        with pytest.raises(TransactionNotAllowed, match="began its work outside"):
            async with client.transaction(exclusive=True):
                number.n += 1
                await asyncio.to_thread(session.commit)
    await site.audit(a=0)


@sync_engine
async def test_a_sessions_close_frees_no_lock_that_a_block_took(site, client, db):
    def lock_twice(engine):
        with Session(engine) as outer:
            outer.get(Number, "a", with_for_update=True)
            with db.session() as inner:
                inner.get(Number, "b", with_for_update=True)

    async with client.transaction():
        await on_engine(db, lock_twice)
        assert site.database.query("select k from numbers for update skip locked") == [("c",)]


@engines
async def test_what_is_uncommitted_at_the_end_is_undone_and_can_never_commit(site, client, db):
    def change(session):
        session.loaded.n = 5

    for leave in (
        bump,
        change,
        lambda session: session.add(Number(k="d", n=1)),
        lambda session: session.delete(session.loaded),
    ):
        session = Session(engine_of(db))
        session.loaded = await blocking(db, session.get, Number, "a")
        async with client.transaction():
            await on_engine(db, commit_bump)
            await blocking(db, leave, session)
        with pytest.raises(TransactionEnded, match="that work is lost"):
            await blocking(db, session.commit)
        await blocking(db, session.rollback)
        await blocking(db, bump, session, "c")
        await blocking(db, session.commit)
    await site.audit(a=0, b=4, c=4)
    assert site.database.value("select count(*) from numbers") == 3


@async_engine
async def test_a_begin_block_that_outlasts_the_transaction_aborts_it(site, client, db):
    for change in (bump, lambda session: session.add(Number(k="d", n=1))):
        with pytest.raises(TransactionAborted, match="uncommitted changes"):
            async with async_sessionmaker(db.engine).begin() as session, client.transaction():
                await on_engine(db, commit_bump)
                await session.run_sync(change)
    await site.audit(a=0, b=0)


@engines
async def test_a_rollback_that_would_undo_another_sessions_work_aborts(site, client, db):
    def roll_back(engine):
        with Session(engine) as outer:
            bump(outer)
            commit_bump(engine)

    def roll_back_a_savepoint(engine):
        with Session(engine) as outer, contextlib.suppress(Exception), outer.begin_nested():
            bump(outer)
            commit_bump(engine)
            raise KeyError

    def leave_open(engine):
        bump(outer := Session(engine))
        commit_bump(engine)
        return outer

    def free_anothers_lock(engine):
        with Session(engine) as first, Session(engine) as second:
            bump(first)
            second.get(Number, "b", with_for_update=True)
            first.rollback()

    for script in (roll_back, roll_back_a_savepoint, leave_open, free_anothers_lock):
        with pytest.raises(TransactionAborted, match="on top of its changes") as raised:
            async with client.transaction():
                await on_engine(db, script)
        assert not raised.value.retryable
    await site.audit(a=0, b=0)


@async_engine
async def test_an_open_session_holds_up_neither_a_call_nor_parallel_sessions(site, client, db):
    scoped = async_scoped_session(async_sessionmaker(db.engine), asyncio.current_task)

    async def keep(key):
        await scoped.execute(sa.text(add(1, key)))
        await scoped.commit()
        await scoped.remove()

    async with client.transaction(), db.engine.begin() as connection:
        await connection.execute(sa.text(add(1)))
        await client.call("db", "add", amount=1)
        await asyncio.gather(*map(keep, "abcabc"))
    await site.audit(a=4, b=2, c=2)


@sync_engine
async def test_autocommit_and_another_isolation_level_are_refused(site, world, client, db):
    url = site.database.driver_url("psycopg")
    engines = [
        db.engine.execution_options(isolation_level=x) for x in ("AUTOCOMMIT", "SERIALIZABLE")
    ]
    for name, options in {
        "by-option": {"isolation_level": "AUTOCOMMIT"},
        "by-driver": {"connect_args": {"autocommit": True}},
    }.items():
        engines.append(sa.create_engine(url, **options))
        await world.start(world.participant(name, SQLAlchemy(engines[-1])))
    for engine in engines:
        with pytest.raises(TransactionNotAllowed, match="SUPPRESS"):
            async with client.transaction():
                await asyncio.to_thread(commit_bump, engine)
    with engines[0].connect() as earlier:
        with pytest.raises(TransactionNotAllowed, match="isolation_level"):
            async with client.transaction():
                await asyncio.to_thread(bump, earlier)
        bump(earlier, "c")
    await site.audit(a=0, b=0, c=1)


@sync_engine
async def test_a_sync_engine_on_the_event_loop_is_refused(site, client, db):
    with pytest.raises(TransactionAborted, match="to_thread"):
        async with client.transaction():
            with pytest.raises(RuntimeError):
                commit_bump(db.engine)
    await site.audit(b=0)


@sync_engine
async def test_one_session_spans_two_participants(site, world, client, db, new_database):
    class Base(DeclarativeBase):
        pass

    class Far(Base):
        __table__ = Number.__table__.to_metadata(Base.metadata)

    far_site = Site(world, site.driver, new_database())
    far = await far_site.start("far")

    def change_both():
        with Session(binds={Number: db.engine, Far: far.engine}) as session:
            session.get(Number, "a").n += 1
            session.get(Far, "b").n += 1
            session.commit()

    async with client.transaction() as transaction:
        await asyncio.to_thread(change_both)
        transaction.abort()
    async with client.transaction():
        await asyncio.to_thread(change_both)
    await site.audit(a=1, b=0)
    await far_site.audit(a=0, b=1)


@sync_engine
async def test_an_engine_of_two_participants_joins_the_methods_own(site, world, client, db):
    second = world.participant("second", SQLAlchemy(db.engine))
    second.method(TransactionOption.CREATE_OR_JOIN, name="bump")(lambda: commit_bump(db.engine))
    await world.start(second)
    await client.call("second", "bump")
    with pytest.raises(TransactionNotAllowed, match='"db" and "second"'):
        async with client.transaction():
            await on_engine(db, commit_bump)
    await world.stop(second)
    async with client.transaction():
        await on_engine(db, commit_bump)
    await site.audit(b=2)


@engines
async def test_read_only_work_reads_and_cannot_write(site, client, db):
    body = f"begin {add(1)}; return 1; end"
    body = f"language plpgsql as $${body}$$" if site.is_postgres else body
    site.database.query(f"create function bump_a() returns int {body}")

    def run(statement):
        with Session(engine_of(db)) as session:
            session.execute(sa.text(statement))
            session.commit()

    async with client.transaction():
        async with client.transaction(read_only=True):
            await blocking(db, run, "select count(*) from numbers")
        await blocking(db, run, add(1, "b"))
    for statement in (add(1), "select bump_a()"):
        with pytest.raises(TransactionAborted) as raised:
            async with client.transaction(read_only=True):
                await blocking(db, run, statement)
        assert raised.value.reason is AbortReason.READ_ONLY_VIOLATED
    await site.audit(a=0, b=1)


@engines
async def test_a_lock_timeout_is_retryable_and_nowait_is_an_answer(site, client):
    db = await site.start(lock_acquire_timeout=0.05)

    def try_the_lock(engine):
        with Session(engine) as session, pytest.raises(sa.exc.DBAPIError):
            session.get(Number, "a", with_for_update={"nowait": True})
        commit_bump(engine)

    def flush(session):
        session.get(Number, "a").n = 9
        session.commit()

    holder = Session(engine_of(db))
    await blocking(db, bump, holder)
    async with client.transaction():
        await on_engine(db, try_the_lock)
    for way in (lambda: blocking(db, flush, Session(engine_of(db))), lambda: in_session(db, flush)):
        with pytest.raises(TransactionAborted) as raised:
            async with client.transaction():
                await way()
        assert raised.value.reason is AbortReason.LOCK_ACQUIRE_TIMEOUT
    await blocking(db, holder.close)
    await on_engine(db, sa.Engine.dispose)
    await site.audit(a=0, b=1)


@async_engine
async def test_a_write_on_the_drivers_own_connection_is_kept_or_aborts(site, client, db):
    async def write(connection):
        await (await connection.get_raw_connection()).driver_connection.execute(add(1))

    for new_connection in (db.connection, db.engine.begin):
        async with client.transaction(), new_connection() as connection:
            await write(connection)
    with pytest.raises(TransactionAborted):
        async with client.transaction(), db.engine.connect() as connection:
            await write(connection)
    await site.audit(a=2)


@async_engine
async def test_a_requests_clean_up_decides_about_what_it_left_uncommitted(site, client, db):
    async def serve(header, change, clean_up):
        async with site.last.join(header):
            await on_engine(db, commit_bump)
            session = Session(engine_of(db))
            await blocking(db, change, session)
        late.append(asyncio.create_task(after_the_response(session, clean_up)))

    async def after_the_response(session, clean_up):
        await until(lambda: not db._open_engine._lingering)
        with contextlib.suppress(TransactionEnded):
            await blocking(db, clean_up, session)
        await blocking(db, session.close)

    async def request(*details):
        async with client.transaction() as transaction:
            [header] = transaction.headers().values()
            await asyncio.create_task(serve(header, *details), context=contextvars.Context())

    late = []
    for change in (bump, lambda session: session.add(Number(k="d", n=1))):
        await request(change, Session.close)
        with pytest.raises(TransactionAborted, match="that work is lost"):
            await request(change, Session.commit)
    await asyncio.gather(*late)
    await site.audit(a=0, b=2)


@sync_engine
async def test_a_block_that_a_def_dependency_opened_is_refused_to_its_handler(site, world, db):
    app = fastapi.FastAPI()
    billing = await world.start(world.counter("billing"))
    blocking_client = sync.Client(world.address)

    def get_db():
        with blocking_client.transaction(), db.session() as session:
            yield session

    @app.post("/orders")
    def order(session: Annotated[Session, fastapi.Depends(get_db)]):
        bump(session)
        blocking_client.call("billing", "set", value=1)
        raise fastapi.HTTPException(409)

    try:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            with pytest.raises(TransactionError, match="`def` dependency"):
                await http.post("http://test/orders")
    finally:
        await asyncio.to_thread(blocking_client.close)
    await site.audit(a=0)
    assert await billing.client.call("billing", "get") == 0


@sync_engine
async def test_fastapi_dependencies_join_or_are_refused(site, client, db):
    app = fastapi.FastAPI()
    app.add_middleware(TransactionMiddleware, participant=site.last)

    def committing():
        with Session(db.engine) as session:
            yield session
            session.commit()

    def closing():
        with Session(db.engine) as session:
            yield session

    def with_a_transaction_of_its_own():
        with blocking_client.transaction(), Session(db.engine) as session:
            yield session

    for get_db in (committing, closing, with_a_transaction_of_its_own):

        @app.post(f"/{get_db.__name__}")
        def handle(session: Annotated[Session, fastapi.Depends(get_db)]):
            session.get(Number, "a").n += 1
            session.flush()

    async def post(path, headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            await http.post(f"http://test/{path}", headers=headers)

    for path in ("committing", "closing"):
        async with client.transaction() as transaction:
            posting = post(path, transaction.headers())
            await asyncio.create_task(posting, context=contextvars.Context())
    blocking_client = sync.Client(site.world.address)
    with pytest.raises(TransactionError, match="`def` dependency"):
        await post("with_a_transaction_of_its_own", {})
    await asyncio.to_thread(blocking_client.close)
    await site.audit(a=1)


@pytest.mark.parametrize("driver", [CANCELLING_ASYNCPG, "asyncmy"])
async def test_a_session_cancelled_at_any_await_commits_everywhere_or_nowhere(
    site, world, client, db
):
    await world.start(world.counter("state"))

    async def transfer():
        async with client.transaction():
            async with async_sessionmaker(db.engine)() as session:
                await session.run_sync(bump)
                await session.commit()
                await session.run_sync(bump, "b")
            await client.call("state", "add", amount=1)

    for awaits in itertools.count():
        await asyncio.wait([task := asyncio.ensure_future(CancelledAt(transfer(), awaits))])
        await world.settled()
        await site.audit(a=await client.call("state", "get"), b=0)
        if not task.cancelled():
            task.result()
            break
    assert site.value() >= 1


@sync_engine
async def test_a_block_adds_no_round_trip_between_begin_and_prepare(site, client, db, monkeypatch):
    sent = []

    def record(name):
        send = getattr(EngineConnection, name)
        monkeypatch.setattr(EngineConnection, name, lambda *a: sent.append(a) or send(*a))

    def change(session):
        session.get(Number, "a").n += 1

    record("execute")
    record("_run_in_libpq")
    async with client.transaction() as transaction:
        await in_session(db, change)
    [begin, prepare, *_] = [(i, c) for i, (c, s) in enumerate(sent) if transaction.id in s]
    assert "PREPARE TRANSACTION" in sent[prepare[0]][1]
    assert [sql for c, sql in sent[begin[0] + 1 : prepare[0]] if c is begin[1]] == []
    await site.audit(a=1)


@sync_engine
@pytest.mark.parametrize("options", [{"poolclass": sa.NullPool}, {"pool_pre_ping": True}])
async def test_threads_join_through_any_pool(site, world, client, options):
    engine = sa.create_engine(site.database.driver_url("psycopg"), **options)
    await world.start(world.participant("db", SQLAlchemy(engine)))

    def create_and_refresh(key):
        with Session(engine) as session:
            session.add(number := Number(k=key, n=1))
            session.commit()
            session.refresh(number)

    for keys in ("defg", "hijk"):
        async with client.transaction() as transaction:
            await asyncio.gather(*(asyncio.to_thread(create_and_refresh, key) for key in keys))
            if keys == "defg":
                transaction.abort()
        engine.dispose()
    await site.audit()
    assert site.database.query("select k from numbers where n = 1 order by k") == [
        (key,) for key in "hijk"
    ]
