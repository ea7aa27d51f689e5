"""After an abort, the ORM's objects do not pass for stored, so a second try stores them."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from tests.unit.participant_sdk.sql._sqlalchemy.test_engine import blocking, engine_of, on_engine
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import Number, engines, in_session

pytestmark = engines


class Base(DeclarativeBase):
    pass


links = sa.Table(
    "links",
    Base.metadata,
    sa.Column("post", sa.ForeignKey("posts.id")),
    sa.Column("tag", sa.ForeignKey("tags.id")),
)


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    tags = relationship("Tag", secondary=links, backref="posts")


class Tag(Base):
    __tablename__ = "tags"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.mark.parametrize("way", ["same session", "same, unexpired", "new session", "block"])
async def test_a_second_try_with_the_same_objects_stores_them_once(site, client, way):
    db = await site.start()
    await on_engine(db, Base.metadata.create_all)
    session = Session(engine_of(db), expire_on_commit=way == "same session")
    a, b, c = [await blocking(db, session.get, Number, key) for key in "abc"]
    new, post = Number(k="d", n=4), Post(tags=[Tag(), Tag()])
    if not way.startswith("same"):
        await blocking(db, session.close)

    def change(session):
        session.add_all([new, post, a, b])
        a.n += 1
        b.n = 7
        session.delete(c)
        session.commit()
        assert a.n

    for aborts in (True, True, False):
        async with client.transaction() as transaction:
            await (in_session(db, change) if way == "block" else blocking(db, change, session))
            if way == "new session":
                await blocking(db, session.close)
            if aborts:
                transaction.abort()
    await blocking(db, session.close)
    await on_engine(db, sa.Engine.dispose)
    await site.audit()
    assert site.database.query("select * from numbers order by k") == [("a", 1), ("b", 7), ("d", 4)]
    assert site.database.value("select count(*) from links") == 2


async def test_a_reader_forgets_what_it_saw_of_an_aborted_transaction(site, client):
    db = await site.start()
    reader = Session(engine_of(db))
    async with client.transaction() as transaction:
        await client.call("db", "add", amount=5)
        seen = await blocking(db, reader.get, Number, "a")
        transaction.abort()
    assert await blocking(db, getattr, seen, "n") == 0
    await blocking(db, reader.close)
    await on_engine(db, sa.Engine.dispose)


async def test_what_another_engine_stored_still_counts_as_stored(site, client):
    db, other = await site.start(), sa.create_engine("sqlite://", poolclass=sa.NullPool)
    sa.event.listen(other, "connect", lambda c, _: c.execute("create table tags (id integer)"))
    new, tag = Number(k="d", n=4), Tag(id=1)

    def store():
        with Session(binds={Number: engine_of(db), Tag: other}) as session:
            session.add_all([new, tag])
            session.commit()

    async with client.transaction() as transaction:
        await blocking(db, store)
        transaction.abort()
    assert (sa.inspect(new).transient, sa.inspect(tag).transient) == (True, False)


async def test_a_second_try_after_a_timeout_stores_the_same_object(site, client):
    db, new = await site.start(), Number(k="d", n=4)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout, client.transaction():
            await in_session(db, lambda session: session.add(new))
            timeout.reschedule(0)
            await asyncio.Future()
    async with client.transaction():
        await in_session(db, lambda session: session.add(new))
    await site.audit(d=4)
