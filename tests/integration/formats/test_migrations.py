"""Each real format, taken through a made-up second migration."""

import asyncio
import contextlib
import sqlite3
import subprocess

import pytest
from sqlalchemy import create_engine

from participant_sdk import Client, Participant, ResourceUnusable, StateStore, TransactionAborted
from participant_sdk.sql import SQLAlchemy, ddl
from participant_sdk.testing import LocalCoordinator
from tests.integration.formats.daemons import ANY_PORTS, serving, txcoord
from tests.integration.formats.next_release import migrations_with, program
from tests.support.waiting import until
from txcoord.storage import postgres_format
from txcoord.storage.formats import Format

LOG_FORMAT = 2
NEWER_LOG = f"has format {LOG_FORMAT + 1}"
# Fails if it runs twice.
SECOND = "create table added (n integer); insert into added values (7);\n"
BROKEN = f"{SECOND}insert into absent values (1);\n"


@pytest.fixture
async def address():
    async with LocalCoordinator() as coordinator:
        yield coordinator.address


@contextlib.contextmanager
def next_release(kind, sql):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Format, "migrations", migrations_with(kind, sql), raising=False)
        yield


def serve_once(folder, *options, **release):
    with serving(folder, *options, **release) as daemon:
        assert daemon.address


def refusal(folder, *options, **release):
    done = txcoord("serve", *ANY_PORTS, "--data-dir", folder, *options, **release)
    assert done.returncode
    return done.stderr


def starting(release, folder, *options):
    command = [*release, "serve", *ANY_PORTS, "--data-dir", folder, *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def file_state(path):
    """Its version, and what the second migration has added."""
    with contextlib.closing(sqlite3.connect(path)) as file:
        [(version,)] = file.execute("pragma user_version")
        exists = file.execute("pragma table_info(added)").fetchall()
        return version, file.execute("select n from added").fetchall() if exists else None


def postgres_state(database, table):
    exists = database.value("select to_regclass('added')")
    added = database.query("table added") if exists else None
    return database.value(f"table {table}"), added


async def test_a_log_file_survives_a_kill_and_an_error_halfway(tmp_path):
    serve_once(tmp_path)
    path, wal = tmp_path / "log.sqlite", tmp_path / "log.sqlite-wal"
    # It outgrows the cache, so that the unfinished work is on disk, and then never ends.
    endless = f"""{SECOND} drop table epochs; insert into added values (zeroblob(20000000));
        with recursive n(i) as (select 1 union all select i from n) select count(*) from n;"""
    with starting(program("SqliteFormat", endless), tmp_path) as process:
        try:
            await until(lambda: wal.exists() and wal.stat().st_size > 1_000_000)
            assert "already in use" in refusal(tmp_path, program=program("SqliteFormat", SECOND))
        finally:
            process.kill()
    serve_once(tmp_path)
    assert "absent" in refusal(tmp_path, program=program("SqliteFormat", BROKEN))
    assert file_state(path) == (LOG_FORMAT, None)
    serve_once(tmp_path, program=program("SqliteFormat", SECOND))
    assert file_state(path) == (LOG_FORMAT + 1, [(7,)])


def test_an_older_backup_is_restored_and_a_newer_one_is_refused(tmp_path):
    old, new, newer = tmp_path / "old", tmp_path / "new", program("SqliteFormat", SECOND)
    with serving(tmp_path / "log") as daemon:
        assert txcoord("backup", old, "--address", daemon.address).returncode == 0
    assert txcoord("restore", old, new, program=newer).returncode == 0
    serve_once(new, program=newer)
    before = (new / "log.sqlite").read_bytes()
    assert NEWER_LOG in txcoord("restore", new, tmp_path / "back").stderr
    assert not list(tmp_path.glob("back/*"))
    assert NEWER_LOG in refusal(new)
    assert (new / "log.sqlite").read_bytes() == before


async def test_a_state_file_is_created_with_every_migration_once(tmp_path, address):
    with next_release("SqliteFormat", SECOND):
        for _ in range(2):
            async with Participant("bank", StateStore(tmp_path), address=address):
                pass
    assert file_state(tmp_path / "state.sqlite") == (2, [(7,)])


@pytest.mark.parametrize("sql", ["", "-- Only the records change."])
@pytest.mark.parametrize("kind", ["SqliteFormat", "PostgresFormat"])
async def test_a_migration_with_no_statement_still_shuts_out_the_older_release(
    request, tmp_path, address, kind, sql
):
    place = tmp_path if kind == "SqliteFormat" else request.getfixturevalue("postgres").url
    await start_store(place, address)
    with next_release(kind, sql):
        await start_store(place, address)
    with pytest.raises(ResourceUnusable, match="has format 2"):
        await start_store(place, address)


async def start_store(place, address):
    async with Participant("bank", StateStore(place), address=address):
        pass


async def test_a_role_that_may_not_migrate_is_told_who_may(postgres, address):
    await start_store(postgres.url, address)
    postgres.query("grant select on txcoord_state_format to pg_write_all_data")
    with next_release("PostgresFormat", SECOND):
        with pytest.raises(ResourceUnusable, match="once as the role that owns"):
            await start_store(f"{postgres.url}?role=pg_write_all_data", address)
        await start_store(postgres.url, address)


async def test_a_migration_that_a_backup_blocks_says_so(postgres, address, monkeypatch):
    monkeypatch.setattr(postgres_format, "_UPGRADE", postgres_format._UPGRADE.replace("5s", "50ms"))
    await start_store(postgres.url, address)
    with postgres.server.connect(postgres.name) as backup, backup.transaction():
        backup.execute("table txcoord_state_stores")
        with (
            next_release("PostgresFormat", SECOND),
            pytest.raises(ResourceUnusable, match="such as a backup"),
        ):
            await start_store(postgres.url, address)
    assert postgres_state(postgres, "txcoord_state_format") == (1, None)


def test_a_shared_log_is_not_migrated_under_an_older_leader(postgres, tmp_path):
    options, newer = ("--dev", "--log", postgres.url), program("PostgresFormat", SECOND)
    with serving(tmp_path, *options) as leader:
        assert "Stop the older daemons" in refusal(tmp_path, *options, program=newer)
        assert postgres_state(postgres, "txcoord_log_format") == (LOG_FORMAT, None)
        assert txcoord("status", "--address", leader.address).returncode == 0
    serve_once(tmp_path, *options, program=newer)
    assert postgres_state(postgres, "txcoord_log_format") == (LOG_FORMAT + 1, [(7,)])
    assert NEWER_LOG in refusal(tmp_path, *options)
    # As an older standby would, whose connection outlived the migration.
    with pytest.raises(Exception, match="newer_format"):
        postgres.query("update txcoord_log_head set epoch_id = 'older'")


def sleepers(database):
    return database.value("select count(*) from pg_stat_activity where wait_event = 'PgSleep'")


async def test_a_shared_log_survives_a_kill_and_an_error_halfway(private_postgres, tmp_path):
    postgres = private_postgres()
    options = ("--log", postgres.url)
    serve_once(tmp_path, *options)
    endless = program("PostgresFormat", f"{SECOND}perform pg_sleep(600);")
    with starting(endless, tmp_path, *options) as process:
        try:
            await until(lambda: sleepers(postgres))
        finally:
            process.kill()
    postgres.server.restart()
    assert "absent" in refusal(tmp_path, *options, program=program("PostgresFormat", BROKEN))
    assert postgres_state(postgres, "txcoord_log_format") == (LOG_FORMAT, None)
    serve_once(tmp_path, *options)


async def test_two_stores_that_start_at_once_migrate_once_and_depose_the_older(postgres, address):
    def bank(name):
        store = StateStore(postgres.url)
        return Participant(name, store, address=address), store.state("names", list[str])

    async def start(name):
        async with bank(name)[0]:
            pass

    async def start_both():
        waiters = "select count(*) from pg_stat_activity where wait_event_type = 'Lock'"
        with postgres.server.connect(postgres.name) as gate, gate.transaction():
            gate.execute("select from txcoord_state_format for update")
            both = asyncio.gather(start("a"), start("b"))
            await until(lambda: postgres.value(waiters) == 2)
        await both

    older, names = bank("older")
    with pytest.raises(ResourceUnusable, match="no longer belongs"):
        async with older, Client(address) as client:
            await client.run(lambda: names["all"].update(lambda all: all.append("ida")))
            with next_release("PostgresFormat", SECOND):
                await start_both()
            with contextlib.suppress(TransactionAborted):
                await names.keys("")
    assert postgres_state(postgres, "txcoord_state_format") == (2, [(7,)])
    with next_release("PostgresFormat", SECOND):
        newer, names = bank("older")
        async with newer, Client(address) as client:
            assert await client.run(names["all"].read) == ["ida"]


REPEATABLE = "CREATE TABLE IF NOT EXISTS added (n integer);\n"


@pytest.fixture(params=[("postgres", "psycopg"), ("mariadb", "pymysql")], ids=lambda p: p[0])
def tables(request, address):
    server, driver = request.param
    database = request.getfixturevalue(server)

    async def start(name):
        engine = create_engine(database.driver_url(driver))
        try:
            async with Participant(name, SQLAlchemy(engine), address=address):
                pass
        finally:
            engine.dispose()

    def create_as_administrator():
        for statement in ddl(server).split(";\n"):
            if statement and not statement.startswith("GRANT"):
                database.query(statement)

    return database, start, create_as_administrator


async def test_a_participants_tables_are_migrated(tables):
    database, start, _ = tables

    def versions():
        return {version for (version,) in database.query("select version from txcoord_stores")}

    await start("a")
    with (
        next_release("Format", f"{REPEATABLE}DROP TABLE absent;\n"),
        pytest.raises(ResourceUnusable, match=r"(?s)could not be migrated.*run:\s+CREATE TABLE"),
    ):
        await start("a")
    assert versions() == {1}
    with next_release("Format", REPEATABLE):
        await asyncio.gather(start("a"), start("b"))
    assert database.query("select n from added") == []
    with pytest.raises(ResourceUnusable, match="has format 2"):
        await start("a-new-name")
    assert versions() == {2}


async def test_tables_that_no_participant_has_used_are_migrated(tables):
    database, start, create_as_administrator = tables
    create_as_administrator()
    # Its last statement has no semicolon.
    with next_release("Format", REPEATABLE.rstrip(";\n")):
        await start("a")
    assert database.query("select n from added") == []


async def test_unused_tables_of_the_next_release_are_known_as_such(tables):
    database, start, create_as_administrator = tables
    with next_release("Format", "CREATE TABLE added (n integer);\n"):
        create_as_administrator()
    with pytest.raises(ResourceUnusable, match="has format 2"):
        await start("a")
    with next_release("Format", "CREATE TABLE added (n integer);\n"):
        await start("a")
    assert database.value("select count(*) from txcoord_stores where name = 'a'") == 1
