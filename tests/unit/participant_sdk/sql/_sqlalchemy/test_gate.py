"""Failures and writes that do not pass through a cursor's `execute`."""

import contextlib

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from participant_sdk import TransactionAborted, TransactionNotAllowed
from tests.support.sql import add, execute
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import Number, in_session

DUPLICATE = "insert into numbers values ('b', 0)"


@pytest.mark.parametrize("driver", ["pymysql", "asyncmy"])
async def test_an_error_after_a_statements_first_result_aborts(site, client):
    site.database.query(f"create procedure late() begin {add(1)}; select 1; {DUPLICATE}; end")
    db = await site.start()

    async def by_cursor():
        def body(session):
            cursor = session.connection().connection.cursor()
            cursor.execute("call late()")
            with contextlib.suppress(Exception):
                cursor.nextset()

        await in_session(db, body)

    async def by_async_session():
        async with db.session() as session:
            with contextlib.suppress(Exception):
                await session.execute(sa.text("call late()"))

    ways = [lambda: execute(db, "call late()"), by_cursor]
    if site.driver == "asyncmy":
        ways += [by_async_session, lambda: execute(db, f"{add(1)}; {DUPLICATE}")]
    for way in ways:
        with pytest.raises(TransactionAborted, match="Duplicate"):
            async with client.transaction():
                await way()
    await site.audit(a=0)


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_a_caught_error_that_never_reached_the_server_aborts(site, client):
    db = await site.start()

    def body(session, scope):
        session.execute(sa.text(add(1)))
        with contextlib.suppress(sa.exc.SQLAlchemyError), scope(session):
            session.execute(sa.text("update numbers set n = :missing"))

    with pytest.raises(TransactionAborted, match="missing"):
        async with client.transaction():
            await in_session(db, lambda session: body(session, contextlib.nullcontext))
    async with client.transaction():
        await in_session(db, lambda session: body(session, Session.begin_nested))
    await site.audit(a=1)


@pytest.mark.parametrize("driver", ["asyncmy", "psycopg"])
async def test_a_write_by_the_drivers_own_methods_is_prepared(site, client):
    db = await site.start()

    def body(session):
        connection = session.connection().connection
        if site.driver == "psycopg":
            list(connection.cursor().stream(f"{add(1)} returning n"))
        else:
            connection.run_async(lambda driver: driver.query(add(1)))

    async with client.transaction():
        await in_session(db, body)
    await site.audit(a=1)
    # Only a branch that was prepared leaves a marker, whose deletion moves the position.
    assert site.markers() or site.database.value("select store_position from txcoord_stores")


@pytest.mark.parametrize("driver", ["asyncmy"])
async def test_a_session_cannot_be_routed_to_an_engine_that_is_no_participants(site, client):
    other = create_async_engine(site.database.driver_url(site.driver))

    class Routing(Session):
        def get_bind(self, *args, **options):
            if self.info.get("is_routed"):
                return other.sync_engine
            return super().get_bind(*args, **options)

    db = await site.start(session_class=Routing)

    def routed(session):
        session.info["is_routed"] = True
        for _ in range(2):
            with contextlib.suppress(Exception):
                session.execute(sa.text(add(1)))

    with pytest.raises(TransactionNotAllowed, match="get_bind"):
        async with client.transaction():
            await in_session(db, routed)
    await other.dispose()

    def undo_a_part(session):
        with contextlib.suppress(KeyError), session.begin_nested():
            session.add(Number(k="d", n=1))
            raise KeyError
        session.get(Number, "b").n = 1

    async with client.transaction():
        await in_session(db, undo_a_part)
    await site.audit(a=0, b=1)


@pytest.mark.parametrize("driver", ["asyncmy"])
async def test_a_savepoint_never_undoes_what_another_session_happened_to_flush(site, client):
    db = await site.start()
    with pytest.raises(TransactionAborted, match="another session"):
        async with client.transaction(), db.session() as outer:
            outer.add(Number(k="d", n=1))
            async with db.session() as inner:
                with contextlib.suppress(KeyError):
                    async with inner.begin_nested():
                        await inner.execute(sa.text(add(1)))
                        await outer.get(Number, "b")
                        raise KeyError
    # A session that was opened inside the savepoint is meant to be undone with it.
    async with client.transaction(), db.session() as outer:
        with contextlib.suppress(KeyError):
            async with outer.begin_nested():
                await outer.execute(sa.text(add(1)))
                async with db.session() as inner:
                    inner.add(Number(k="d", n=1))
                raise KeyError
    await site.audit(a=0)
    assert site.database.value("select count(*) from numbers") == 3
