"""A rollback to a savepoint drops what was to follow the commit."""

import contextlib

import pytest
import sqlalchemy as sa

from participant_sdk import Call, current_transaction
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
