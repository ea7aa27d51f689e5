"""What the servers really do, where the resources rely on it."""

import asyncio
import contextlib

import psycopg
import pymysql
import pytest

from participant_sdk.sql._base.gids import Gid
from tests.support.sql import Site, add, create_numbers, hold_back, select
from tests.support.waiting import until

XID = "'x'"
COM_RESET_CONNECTION = 31


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(database):
            connection = database.server.connect(database.name)
            stack.callback(lambda: getattr(connection, "open", True) and connection.close())
            return connection

        yield connect


def run(connection, *statements):
    cursor = connection.cursor()
    for statement in statements:
        cursor.execute(statement)
    return cursor


def code_of(action, *arguments):
    with pytest.raises((psycopg.Error, pymysql.Error)) as raised:
        action(*arguments)
    error = raised.value
    return error.sqlstate if isinstance(error, psycopg.Error) else error.args[0]


def test_postgres_prepare_fails_in_silence_or_prepares_the_wrong_transaction(postgres, connect):
    create_numbers(postgres)
    connection = connect(postgres)
    assert code_of(run, connection, "begin", add(1), "select 1/0") == "22012"
    assert run(connection, "prepare transaction 'x'").statusmessage == "ROLLBACK"
    assert code_of(run, connection, f"{add(1)}; savepoint s; prepare transaction 'x'") == "25P01"
    assert postgres.prepared() == []
    run(connection, f"{add(1)}; prepare transaction 'x'")
    assert postgres.prepared() == ["x"]


def test_a_postgres_gid_is_per_server_and_only_its_database_and_role_finish_it(new_postgres):
    home, other = new_postgres(), new_postgres()
    role = f"stranger_{home.name}"
    home.query(f"create role {role}", "begin", "prepare transaction 'x'")
    assert other.query("select gid from pg_prepared_xacts") == [("x",)]
    assert code_of(other.query, "begin", "prepare transaction 'x'") == "42710"
    assert code_of(other.query, "commit prepared 'x'") == "0A000"
    assert code_of(home.query, f"set role {role}", "commit prepared 'x'") == "42501"
    assert code_of(home.query, "begin", "commit prepared 'x'") == "25001"
    assert code_of(home.query, "commit prepared 'x'", "commit prepared 'x'") == "42704"


def test_postgres_assigns_an_id_to_writes_and_row_locks_but_not_to_notify(postgres):
    create_numbers(postgres)
    has_id = "select pg_current_xact_id_if_assigned() is not null"
    statements = select(), "notify news", f"{select()} for update", add(1)
    assert [postgres.query("begin", s, has_id)[0][0] for s in statements] == [0, 0, 1, 1]


def test_lock_timeout_interrupts_a_blocked_postgres_prepare(postgres):
    insert = "insert into late values (1)"
    postgres.query("create table late (i int unique deferrable initially deferred)")
    postgres.query("begin", insert, "prepare transaction 'first'")
    second = "begin", "set local lock_timeout = 10", insert, "prepare transaction 'second'"
    assert code_of(postgres.query, *second) == "55P03"


async def test_postgres_runs_out_of_slots_and_calls_a_gid_busy(private_postgres):
    database = private_postgres(max_prepared_transactions=1)
    database.query("begin", "create table t (i int)", "prepare transaction 'x'")
    assert code_of(database.query, "begin", "prepare transaction 'y'") == "53200"
    # A commit that waits for a standby, which never comes, keeps the gid in hand.
    database.server.restart(synchronous_standby_names="absent")
    waiting = asyncio.create_task(asyncio.to_thread(database.query, "commit prepared 'x'"))
    waiters = "from pg_stat_activity where wait_event = 'SyncRep'"
    await until(lambda: database.query(f"select pid {waiters}"))
    assert code_of(database.query, "commit prepared 'x'") == "55000"
    database.query(f"select pg_cancel_backend(pid) {waiters}")
    await waiting


def test_the_longest_names_fit(postgres, mariadb):
    gid = Gid("f" * 16, f"{'a' * 16}-{'b' * 12}-{'c' * 20}")
    assert postgres.query(f"set application_name = '{gid.label}'", "show application_name") == [
        (gid.label,)
    ]
    postgres.query("begin", f"prepare transaction '{gid}'")
    assert [Gid.parse(text) for text in postgres.prepared()] == [gid]
    steps = [f"xa {verb} {gid.xid}" for verb in ("start", "end", "prepare")]
    [(format_id, gtrid_bytes, _, data)] = mariadb.query(*steps, "xa recover")
    assert Gid.parse_xid(format_id, gtrid_bytes, data) == gid


def prepare(connection, *statements):
    run(connection, f"xa start {XID}", *statements, f"xa end {XID}", f"xa prepare {XID}")


def test_an_error_does_not_poison_a_mariadb_branch_and_an_implicit_commit_fails(mariadb, connect):
    create_numbers(mariadb)
    connection = connect(mariadb)
    run(connection, f"xa start {XID}", add(1))
    assert code_of(run, connection, "insert into numbers values ('a', 0)") == 1062
    assert code_of(run, connection, "execute immediate 'truncate numbers'") == 1399
    run(connection, f"xa end {XID}", f"xa prepare {XID}", f"xa commit {XID}")
    assert mariadb.value(select()) == 1


async def disconnect(database, connection):
    query = f"select id from information_schema.processlist where id = {connection.thread_id()}"
    connection.close()
    await until(lambda: not database.query(query))


async def test_only_its_own_connection_finishes_a_mariadb_branch_while_it_lives(mariadb, connect):
    create_numbers(mariadb)
    prepare(connection := connect(mariadb), add(1))
    assert mariadb.prepared() == ["x"]
    assert code_of(mariadb.query, f"xa commit {XID}") == 1397
    await disconnect(mariadb, connection)
    assert code_of(mariadb.query, "set autocommit = 0", select(), f"xa commit {XID}") == 1400
    mariadb.query(f"xa commit {XID}")
    assert mariadb.value(select()) == 1
    prepare(connection := connect(mariadb), select())
    await disconnect(mariadb, connection)
    assert code_of(mariadb.query, f"xa commit {XID}") == 1402


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_a_mariadb_commit_that_does_nothing_is_not_believed(
    driver, private_mariadb, world, client, connect
):
    """After COM_RESET_CONNECTION, XA COMMIT answers OK, commits nothing and keeps the locks."""
    site = Site(world, driver, private_mariadb())
    db = await site.start()
    hold_back(db, "scan")
    gid = Gid(db._open.store.id, f"{'a' * 16}-{'b' * 12}-{'c' * 20}")
    connection = connect(site.database)
    run(connection, f"xa start {gid.xid}", add(1), f"insert into txcoord_applied values {(*gid,)}")
    run(connection, f"xa end {gid.xid}", f"xa prepare {gid.xid}")
    connection._execute_command(COM_RESET_CONNECTION, b"")
    connection._read_ok_packet()
    assert await db.commit([gid.transaction_id]) == {}
    assert (site.database.prepared(), site.value()) == ([], 0)
    await asyncio.to_thread(site.database.server.restart)
    assert await db.commit([gid.transaction_id]) == {gid.transaction_id: True}
    assert site.value() == 1
    await world.stop(site.last)
