"""The ORM and Core as people write them."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from participant_sdk import (
    TransactionAborted,
    TransactionEnded,
    TransactionNotAllowed,
)
from participant_sdk.sql import SQLAlchemy
from tests.support.sql import add, execute

engines = pytest.mark.parametrize("driver", ["asyncpg", "pymysql"])
every_engine = pytest.mark.parametrize(
    "driver", ["asyncpg", "psycopg", "psycopg2", "psycopg_async", "asyncmy", "pymysql"]
)


class Base(DeclarativeBase):
    pass


class Number(Base):
    __tablename__ = "numbers"
    k: Mapped[str] = mapped_column(primary_key=True)
    n: Mapped[int]


async def in_session(db, body):
    def in_thread():
        with db.session() as session:
            return body(session)

    if isinstance(db.engine, sa.Engine):
        return await asyncio.to_thread(in_thread)
    async with db.session() as session:
        return await session.run_sync(body)


@every_engine
async def test_the_orm_flushes_at_the_end_of_the_block_and_survives_a_savepoint(site, client):
    db = await site.start()

    def body(session):
        session.get(Number, "a").n += 1
        with pytest.raises(sa.exc.IntegrityError), session.begin_nested():
            session.add(Number(k="b", n=9))
        streamed = sa.select(Number.n).order_by(Number.k).execution_options(yield_per=1)
        assert session.scalars(streamed).all() == [1, 0, 0]
        session.add_all(added := [Number(k="d", n=4), Number(k="e", n=5)])
        return added

    async with client.transaction():
        added = await in_session(db, body)
    assert [number.n for number in added] == [4, 5]
    await site.audit(a=1, b=0, d=4, e=5)


@engines
async def test_commit_on_the_session_only_flushes(site, client):
    db = await site.start()

    def body(session):
        with session.begin():
            session.add(Number(k="d", n=1))
        session.get(Number, "a").n += 1
        session.commit()
        session.close()

    with pytest.raises(KeyError):
        async with client.transaction():
            await in_session(db, body)
            assert site.value() == 0
            raise KeyError
    await site.audit(a=0)
    async with client.transaction():
        await in_session(db, body)
    await site.audit(a=1, d=1)


@engines
async def test_rollback_or_close_in_a_block_undoes_only_its_own_work(site, client):
    db = await site.start()
    for ending in ("rollback", "close"):

        def body(session, ending=ending):
            session.execute(sa.text(add(1)))
            session.add(Number(k="d", n=1))
            getattr(session, ending)()
            session.execute(sa.text(add(1, "c")))

        async with client.transaction():
            await execute(db, add(1, "b"))
            await in_session(db, body)
    await site.audit(a=0, b=2, c=2)
    assert site.database.value("select count(*) from numbers") == 3


@engines
async def test_a_flush_error_that_is_caught_with_no_rollback_aborts_with_its_cause(site, client):
    db = await site.start()

    def body(session):
        session.execute(sa.text(add(1)))
        session.add(Number(k="b", n=9))
        with contextlib.suppress(sa.exc.IntegrityError):
            session.flush()

    with pytest.raises(TransactionAborted, match="uplicate"):
        async with client.transaction():
            await in_session(db, body)
    await site.audit(a=0)


@engines
async def test_a_session_kept_after_its_block_takes_no_object(site, client):
    db = await site.start()
    async with client.transaction():
        kept = await in_session(db, lambda session: session)
    for _ in range(2):
        with pytest.raises(TransactionEnded):
            kept.add(Number(k="d", n=1))


@engines
async def test_the_connection_cannot_be_taken_out_of_the_transaction(site, client):
    db = await site.start()
    for escape in (
        lambda session: session.connection(execution_options={"isolation_level": "AUTOCOMMIT"}),
        lambda session: session.connection().begin_twophase(),
        lambda session: session.connection().connection.cursor().execute("commit"),
        lambda session: setattr(session.connection().connection, "autocommit", True),
    ):
        with pytest.raises(TransactionNotAllowed):
            async with client.transaction():
                await execute(db, add(1))
                await in_session(db, escape)
    await site.audit(a=0)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "asyncpg"])
async def test_a_transaction_ended_through_the_bare_driver_never_votes_yes(site, client):
    db = await site.start()

    def body(session):
        ending = session.connection().connection.driver_connection.execute("rollback")
        if site.driver != "psycopg":
            sa.util.await_only(ending)

    with pytest.raises(TransactionAborted, match="ended by something other than txcoord"):
        async with client.transaction():
            await execute(db, add(1))
            await in_session(db, body)
    await site.audit(a=0)
    assert site.markers() == 0


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_nested_sessions_have_savepoints_of_their_own(site, client):
    db = await site.start()

    def work():
        with db.session() as outer, outer.begin_nested():
            outer.execute(sa.text(add(1)))
            with db.session() as inner, inner.begin_nested():
                inner.execute(sa.text(add(1)))

    async with client.transaction():
        await asyncio.to_thread(work)
    await site.audit(a=2)


@pytest.mark.parametrize(
    ("driver", "query"),
    [("psycopg", "show transaction_isolation"), ("pymysql", "select @@tx_isolation")],
)
async def test_the_engines_isolation_and_events_apply_and_its_pool_is_left_alone(
    site, world, client, query
):
    engine = sa.create_engine(site.database.driver_url(site.driver), isolation_level="SERIALIZABLE")
    seen = []
    sa.event.listen(engine, "before_cursor_execute", lambda *event: seen.append(event[2]))
    db = (await world.start(world.participant("db", SQLAlchemy(engine)))).resource
    async with client.transaction():
        assert (await execute(db, query))[0][0].lower() == "serializable"
    assert seen == [query]
    assert engine.pool.checkedin() == engine.pool.checkedout() == 0


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_the_wrong_kind_of_with_is_explained(site, client):
    db = await site.start()
    with pytest.raises(TypeError, match="use `with`"):
        async with db.session():
            pass
    with pytest.raises(RuntimeError, match="would block the event loop"), db.session():
        pass


@engines
async def test_the_callers_error_passes_an_open_savepoint_unchanged(site, client):
    db = await site.start()

    def body(session):
        session.begin_nested()
        session.execute(sa.text(add(1)))
        raise KeyError

    with pytest.raises(KeyError):
        async with client.transaction():
            await in_session(db, body)
    await site.audit(a=0)


@pytest.mark.parametrize("driver", ["psycopg2"])
async def test_psycopg2_runs_batches_and_leaves_a_stream_unfinished(site, world, client):
    url = site.database.driver_url("psycopg2")
    engine = sa.create_engine(url, executemany_mode="values_plus_batch")
    db = (await world.start(world.participant("db", SQLAlchemy(engine)))).resource

    def body(session):
        session.execute(sa.update(Number), [{"k": "a", "n": 1}, {"k": "b", "n": 2}])
        streamed = sa.select(Number.n).where(Number.k.like("%")).order_by(Number.k)
        return next(session.scalars(streamed.execution_options(yield_per=1)))

    async with client.transaction():
        assert await in_session(db, body) == 1
    await site.audit(a=1, b=2)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg_async", "asyncmy"])
async def test_an_async_session_streams(site, client):
    db = await site.start()
    keys = sa.select(Number.k).order_by(Number.k).execution_options(yield_per=1)
    for new_session in (db.session, async_sessionmaker(db.engine)):
        async with client.transaction(), new_session() as session:
            assert [key async for key in await session.stream_scalars(keys)] == ["a", "b", "c"]
