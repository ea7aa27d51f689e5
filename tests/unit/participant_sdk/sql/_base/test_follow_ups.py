"""A rollback drops what was to follow the commit."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from participant_sdk import Call, TransactionAborted, TransactionOption, current_transaction
from tests.support.sql import add
from tests.support.waiting import until
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import Number, engines, in_session


def note(heard, what):
    current_transaction().on_commit(lambda: heard.append(what))


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_savepoint_takes_its_callbacks_with_it(site, client):
    db, heard = await site.start(), []
    async with client.transaction(), db.connection() as connection:
        note(heard, "before")
        with contextlib.suppress(KeyError):
            async with connection.transaction():
                async with connection.transaction():
                    note(heard, "released, inside one that is undone")
                raise KeyError
        async with connection.transaction():
            note(heard, "released")
    assert heard == ["before", "released"]


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_and_its_calls_and_sagas_also_in_a_method(site, world, client):
    participant, sent = site.participant(), []
    participant.method(name="send", compensate=None)(lambda what: sent.append(what))

    @participant.method
    async def work() -> None:
        async with participant.resource.connection() as connection:
            with contextlib.suppress(KeyError):
                async with connection.transaction():
                    current_transaction().enqueue(Call("db", "send", {"what": "call"}))
                    await client.start_saga([Call("db", "send", {"what": "saga"})])
                    raise KeyError
        current_transaction().enqueue(Call("db", "send", {"what": "kept"}))

    await world.start(participant)
    await client.transact([Call("db", "work")])
    await until(lambda: sent and not world.core.sagas.table.size_bytes)
    assert sent == ["kept"]


@engines
async def test_so_does_a_nested_session_that_has_run_nothing_yet(site, client):
    db, heard = await site.start(), []

    def work(session):
        with contextlib.suppress(sa.exc.IntegrityError), session.begin_nested():
            note(heard, "duplicate")
            session.add(Number(k="a", n=1))
        with contextlib.suppress(KeyError), session.begin_nested():
            note(heard, "raised")
            raise KeyError
        with session.begin_nested():
            note(heard, "new")
            session.add(Number(k="new", n=1))

    async with client.transaction():
        await in_session(db, work)
    assert heard == ["new"]


async def on_own_session(db, work):
    """With a session of the application's own, which is closed afterwards."""

    def in_thread():
        with Session(db.engine) as session:
            work(session)

    if isinstance(db.engine, sa.Engine):
        return await asyncio.to_thread(in_thread)
    async with AsyncSession(db.engine) as session:
        return await session.run_sync(work)


@engines
@pytest.mark.parametrize("run", [on_own_session, in_session])
async def test_a_rollback_drops_what_was_asked_for_with_its_changes(site, client, run):
    db, heard = await site.start(), []

    def work(session):
        for key in ("a", "new"):
            session.add(Number(k=key, n=1))
            note(heard, key)
            try:
                session.commit()
            except sa.exc.IntegrityError:
                note(heard, "after the failure")
                session.rollback()
        number = session.get(Number, "a")
        note(heard, "after a read")
        number.n += 1
        note(heard, "changed")
        session.rollback()
        session.execute(sa.text(add(1)))
        note(heard, "executed")
        session.rollback()
        with contextlib.suppress(KeyError), session.begin():
            note(heard, "begun")
            raise KeyError
        session.execute(sa.text(add(1, "b")))
        note(heard, "executed and kept")
        session.commit()
        session.get(Number, "b").n += 1
        session.flush()
        note(heard, "kept only by a block")

    async with client.transaction():
        await run(db, work)
    kept = ["after the failure", "new", "after a read", "executed and kept"]
    assert heard == kept + ["kept only by a block"] * (run is in_session)


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_only_the_running_codes_own_changes_count(site, client):
    db, heard = await site.start(), []

    async def change(session):
        session.add(Number(k="d", n=1))

    async with client.transaction(), AsyncSession(db.engine) as session:
        await asyncio.create_task(change(session))
        note(heard, "beside a task")
        await change(session)
        async with client.transaction(TransactionOption.CREATE):
            note(heard, "in a child")
        await session.rollback()
        async with db.connection() as connection:
            await connection.execute(sa.text(add(1)))
            note(heard, "in a block")
    assert heard == ["in a child", "beside a task", "in a block"]


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_a_call_that_is_tied_to_kept_and_to_undone_changes_aborts(site, client):
    db = await site.start()
    with pytest.raises(TransactionAborted, match="only one of them then committed"):
        async with client.transaction() as tx, AsyncSession(db.engine) as undone:
            undone.add(Number(k="d", n=1))
            async with db.session() as kept:
                kept.add(Number(k="e", n=1))
                tx.enqueue(Call("db", "send"))
