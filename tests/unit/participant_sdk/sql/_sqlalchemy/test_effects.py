"""A query may write where its text shows nothing, as through a view."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from participant_sdk import AbortReason, TransactionAborted, TransactionOption
from tests.support.sql import add
from tests.unit.participant_sdk.sql._sqlalchemy.session_scripts import bump, commit_bump
from tests.unit.participant_sdk.sql._sqlalchemy.test_engine import blocking, engine_of, on_engine
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import engines, in_session

pytestmark = engines


@pytest.fixture
async def db(site):
    body = f"begin {add(1)}; return 1; end"
    body = f"language plpgsql as $${body}$$" if site.is_postgres else body
    site.database.query(
        f"create function bump_a() returns int {body}",
        "create view bumping as select bump_a() as one",
    )
    return await site.start()


def look(session):
    session.execute(sa.text("select one from bumping")).all()


async def test_it_is_kept_by_a_commit_and_undone_otherwise(site, client, db):
    def in_sessions(engine):
        for end in (Session.rollback, Session.commit, Session.close, Session.commit, Session.close):
            with Session(engine) as session:
                look(session)
                end(session)

    def in_a_block(session):
        look(session)
        session.rollback()

    async with client.transaction():
        await in_session(db, in_a_block)
        await on_engine(db, in_sessions)
    await site.audit(a=2)


async def test_it_is_never_kept_or_lost_through_another_session(site, client, db):
    def kept_under_a_commit(engine):
        with Session(engine) as outer:
            look(outer)
            commit_bump(engine)

    def lost_to_a_rollback(engine):
        with Session(engine) as outer:
            bump(outer, "b")
            with Session(engine) as inner, inner.begin():
                look(inner)

    for script in (kept_under_a_commit, lost_to_a_rollback):
        with pytest.raises(TransactionAborted, match="on top of its changes"):
            async with client.transaction():
                await on_engine(db, script)
    await site.audit(a=0, b=0)


async def test_it_aborts_if_its_session_moves_on_or_stays_open(site, client, db):
    for moves_on in (True, False):
        session = Session(engine_of(db))
        with pytest.raises(TransactionAborted, match="uncommitted"):
            async with client.transaction():
                await blocking(db, look, session)
                if moves_on:
                    async with client.transaction(option=TransactionOption.SUPPRESS):
                        await blocking(db, session.scalar, sa.select(1))
                    await blocking(db, session.commit)
        await blocking(db, session.close)
    await on_engine(db, sa.Engine.dispose)
    await site.audit(a=0)


async def test_read_only_work_cannot_make_it(site, client, db):
    def commit_a_look(engine):
        with Session(engine) as session, session.begin():
            look(session)

    with pytest.raises(TransactionAborted) as raised:
        async with client.transaction(read_only=True):
            await on_engine(db, commit_a_look)
    assert raised.value.reason is AbortReason.READ_ONLY_VIOLATED
    await site.audit(a=0)
