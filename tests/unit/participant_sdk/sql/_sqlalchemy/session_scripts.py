"""What applications do with an engine. Each script takes one, and returns what it saw."""

import contextlib
import gc

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError, StatementError
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from tests.support.sql import add
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import Number

SCRIPTS = []
DUPLICATE = sa.text("insert into numbers values ('a', 0)")
ORDERED = sa.select(Number).order_by(Number.k)


def script(function):
    SCRIPTS.append(function)
    return function


def bump(target, key="a", amount=1):
    target.execute(sa.text(add(amount, key)))


def commit_bump(engine, key="b"):
    with Session(engine) as session:
        bump(session, key)
        session.commit()


@script
def add_change_delete_and_commit(engine):
    with Session(engine) as session:
        session.add(new := Number(k="d", n=4))
        session.get(Number, "a").n += 1
        session.delete(session.get(Number, "c"))
        session.commit()
        return new.n


@script
def mask_a_field_and_never_commit(engine):
    with Session(engine) as session:
        session.get(Number, "a").n = -1
        return [number.n for number in session.scalars(ORDERED)]


@script
def flush_for_a_preview(engine):
    commit_bump(engine)
    with Session(engine) as session:
        session.add(Number(k="d", n=4))
        session.flush()
        preview = session.scalar(sa.select(sa.func.sum(Number.n)))
    commit_bump(engine, "c")
    return preview


@script
def get_or_create(engine):
    commit_bump(engine, "a")
    found = []
    with Session(engine) as session:
        for key in ("d", "a", "e"):
            try:
                session.add(Number(k=key, n=7))
                session.commit()
            except IntegrityError:
                session.rollback()
            found.append(session.get(Number, key).n)
    return found


@script
def commit_then_roll_back_then_commit(engine):
    with Session(engine) as session:
        for key, end in zip("abc", [session.commit, session.rollback, session.commit], strict=True):
            session.get(Number, key).n += 1
            session.flush()
            end()


@script
def begin_blocks_with_and_without_an_error(engine):
    maker = sessionmaker(engine)
    with maker.begin() as session:
        bump(session)
    with contextlib.suppress(KeyError), maker.begin() as session:
        bump(session, "b")
        raise KeyError
    with contextlib.suppress(IntegrityError), engine.begin() as connection:
        bump(connection, "c")
        connection.execute(DUPLICATE)
    with engine.begin() as connection:
        bump(connection)


@script
def savepoints(engine):
    with Session(engine) as session:
        for key in "dae":
            with contextlib.suppress(IntegrityError), session.begin_nested():
                bump(session, "b")
                session.add(Number(k=key, n=1))
        session.commit()
        with session.begin_nested():
            bump(session, "c")
        session.rollback()
        session.begin_nested()
        bump(session)
        session.commit()


@script
def core_commits_as_it_goes(engine):
    with engine.connect() as connection:
        connection.execute(sa.insert(Number), [{"k": "d", "n": 1}, {"k": "e", "n": 2}])
        connection.commit()
        connection.execute(sa.delete(Number))
        connection.rollback()
        count = connection.execute(sa.update(Number).values(n=Number.n + 1)).rowcount
        connection.commit()
        bump(connection)
    return count


@script
def a_failed_read_and_a_rollback(engine):
    commit_bump(engine)
    with engine.connect() as connection:
        try:
            connection.execute(sa.text("select * from missing"))
        except DBAPIError:
            connection.rollback()
        bump(connection)
        connection.commit()


@script
def a_parameter_that_does_not_fit(engine):
    with engine.begin() as connection:
        bump(connection)
        with contextlib.suppress(StatementError):
            connection.execute(sa.text("update numbers set n = :missing"))


@script
def go_on_after_a_duplicate_where_the_server_does(engine):
    with engine.connect() as connection:
        bump(connection)
        try:
            connection.execute(DUPLICATE)
        except IntegrityError:
            if engine.name == "postgresql":
                connection.rollback()
        bump(connection, "b")
        connection.commit()


@script
def log_an_error_elsewhere_before_rolling_back(engine):
    with engine.connect() as connection:
        bump(connection, "c")
        try:
            connection.execute(sa.text("select * from missing"))
        except DBAPIError:
            commit_bump(engine)
            connection.rollback()


@script
def an_outer_reader_and_an_inner_writer(engine):
    with Session(engine) as outer:
        outer.scalar(sa.select(sa.func.count(), sa.func.now()).select_from(Number))
        outer.get(Number, "a", with_for_update=True)
        commit_bump(engine)
        outer.get(Number, "c")


@script
def an_outer_session_writes_after_an_inner_one_and_rolls_back(engine):
    with Session(engine) as outer:
        number = outer.get(Number, "a", with_for_update=True)
        commit_bump(engine)
        number.n += 1
        outer.flush()
        outer.rollback()


@script
def an_outer_writer_and_inner_sessions_that_keep_nothing(engine):
    for end in (Session.commit, Session.rollback):
        with Session(engine) as outer:
            bump(outer)
            with Session(engine) as inner:
                inner.get(Number, "b")
                inner.commit()
                bump(inner, "b")
            bump(outer, "c")
            end(outer)


@script
def two_writers_interleave_and_both_commit(engine):
    with Session(engine) as first, Session(engine) as second:
        for _ in range(2):
            bump(first)
            bump(second, "b")
        first.commit()
        second.commit()


@script
def the_earlier_writer_commits_and_the_later_does_not(engine):
    with Session(engine) as first, Session(engine) as second:
        second.get(Number, "c")
        bump(first)
        bump(second, "b")
        first.commit()


@script
def each_of_two_sessions_has_savepoints(engine):
    with Session(engine) as outer:
        with outer.begin_nested():
            bump(outer)
            with Session(engine) as inner, inner.begin():
                with contextlib.suppress(KeyError), inner.begin_nested():
                    bump(inner, "b")
                    raise KeyError
                bump(inner, "c")
        outer.commit()


@script
def stream_in_one_session_and_write_in_another(engine):
    with Session(engine) as reader:
        for number in reader.scalars(ORDERED.execution_options(yield_per=1)):
            with Session(engine) as writer:
                bump(writer, number.k)
                if number.k != "b":
                    writer.commit()


@script
def a_write_that_hides_in_a_function(engine):
    for end in (Session.close, Session.commit, Session.rollback):
        with Session(engine) as session:
            session.scalar(sa.select(sa.func.bump_a()))
            end(session)


@script
def a_scoped_session(engine):
    scoped = scoped_session(sessionmaker(engine))
    bump(scoped)
    scoped.commit()
    bump(scoped, "b")
    scoped.remove()
    bump(scoped, "c")
    scoped.commit()


@script
def a_session_joins_a_connections_transaction(engine):
    with engine.begin() as connection:
        for end in (Session.commit, Session.rollback):
            with Session(connection, join_transaction_mode="create_savepoint") as session:
                bump(session)
                end(session)


@script
def a_copy_of_the_engine(engine):
    with engine.execution_options(logging_token="copy").begin() as connection:
        bump(connection)


@script
def a_raw_connection(engine):
    with contextlib.closing(engine.raw_connection()) as connection:
        cursor = connection.cursor()
        for key, end in zip("abc", [connection.commit, connection.rollback, list], strict=True):
            cursor.execute(add(1, key))
            end()


@script
def a_connection_is_left_to_the_garbage_collector(engine):
    if not engine.dialect.is_async:
        bump(engine.connect())
        gc.collect()
    commit_bump(engine)


@script
def many_short_sessions(engine):
    for turn in range(12):
        with Session(engine) as session:
            session.get(Number, "a").n += turn
            session.commit() if turn % 3 else session.flush()


@script
def a_stream_outlasts_the_first_writers_rollback(engine):
    with Session(engine) as reader:
        for number in reader.scalars(ORDERED.execution_options(yield_per=1)):
            with Session(engine) as writer:
                bump(writer, number.k)


@script
def a_writer_rolls_back_over_a_reader_that_committed(engine):
    with Session(engine) as outer:
        bump(outer)
        with Session(engine) as inner, inner.begin():
            inner.get(Number, "b")
        outer.get(Number, "c")


@script
def bulk_operations(engine):
    with Session(engine) as session:
        session.bulk_insert_mappings(Number, [{"k": "d", "n": 1}, {"k": "e", "n": 2}])
        session.execute(sa.update(Number), [{"k": "a", "n": 5}, {"k": "b", "n": 6}])
        session.merge(Number(k="f", n=3))
        session.commit()
        session.bulk_save_objects([Number(k="g", n=1)])
        session.query(Number).filter_by(k="c").delete()
