"""SQLAlchemy's `after_commit` tells of the real commit."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session, sessionmaker

from participant_sdk import (
    TransactionAborted,
    TransactionOption,
    current_transaction,
    sync,
)
from tests.support.sql import execute
from tests.support.waiting import until
from tests.unit.participant_sdk.sql._sqlalchemy.test_engine import blocking, engine_of, on_engine
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import Number, engines, in_session


def listen(site, target):
    """Returns what the listeners have heard."""
    heard = []

    def on_commit(session):
        heard.append((session.info["number"].n, site.value(), current_transaction()))

    sa.event.listen(target, "after_commit", on_commit)
    sa.event.listen(target, "after_rollback", lambda _: heard.append("rollback"))
    return heard


def add_two(session):
    number = session.info["number"] = session.get(Number, "a")
    with session.begin_nested():
        number.n += 1
    session.commit()
    number.n += 1
    session.commit()


def in_own_session(maker):
    with maker() as session:
        add_two(session)


@engines
async def test_it_fires_once_after_the_real_commit_and_never_after_an_abort(site, client):
    class Heard(Session):
        pass

    db = await site.start(session_class=Heard)
    maker, heard = sessionmaker(engine_of(db), class_=Heard), listen(site, Heard)
    for total, way in [
        (2, lambda: blocking(db, in_own_session, maker)),
        (4, lambda: in_session(db, add_two)),
    ]:
        async with client.transaction():
            await way()
            assert not heard
        with pytest.raises(KeyError):
            async with client.transaction():
                await way()
                raise KeyError
        with pytest.raises(TransactionAborted):
            async with client.transaction():
                await way()
                with pytest.raises(sa.exc.DBAPIError):
                    await execute(db, "select * from missing")
        assert heard == [(total, total, None), "rollback", "rollback"]
        heard.clear()


@engines
async def test_in_a_method_it_waits_for_the_callers_commit(site, world, client):
    participant = site.participant()
    db = participant.resource
    maker = sessionmaker(engine_of(db))
    heard = listen(site, maker)

    @participant.method(TransactionOption.JOIN)
    async def change() -> None:
        await blocking(db, in_own_session, maker)

    await world.start(participant)
    async with client.transaction() as transaction:
        await client.call("db", "change")
        transaction.abort()
    await until(lambda: heard)
    async with client.transaction():
        await client.call("db", "change")
        assert heard == ["rollback"]
    await until(lambda: heard == ["rollback", (2, 2, None)])


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_a_late_listener_waits_too_and_its_error_hides_no_commit(site, client, caplog):
    db = await site.start()
    session, heard = Session(db.engine), []

    def fail(_):
        heard.append(site.value("d"))
        raise KeyError("from the listener")

    sa.event.listen(
        session, "after_flush", lambda *_: sa.event.listen(session, "after_commit", fail)
    )
    async with client.transaction():
        session.add(Number(k="d", n=4))
        await blocking(db, session.commit)
    assert heard == [4]
    assert "from the listener" in caplog.text
    # Outside a transaction it fires at once, as ever.
    with pytest.raises(KeyError):
        session.commit()
    await on_engine(db, sa.Engine.dispose)


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_a_blocking_run_hears_of_each_attempt_before_it_returns(site, world):
    maker = sessionmaker((await site.start()).engine)
    heard = listen(site, maker)

    def attempt():
        in_own_session(maker)
        if not heard:
            with maker() as session:
                session.execute(sa.text("do $$ begin raise sqlstate '40P01'; end $$"))

    def run():
        with sync.Client(world.address) as client:
            client.run(attempt)
            return list(heard)

    assert await asyncio.to_thread(run) == ["rollback", (2, 2, None)]
