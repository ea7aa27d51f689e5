"""Under each server setting, all works, or `doctor` and the start both refuse and name it."""

import asyncio
import contextlib
import itertools
import json
from dataclasses import dataclass
from typing import Any

import pytest
import structlog
from click.testing import CliRunner

from coordinator.cli import txcoord
from participant_sdk import ResourceUnusable
from participant_sdk.sql._dialects import mysql_session
from tests.support.databases import PooledDatabase, installed, pooling
from tests.support.sql import ON_MARIADB, ON_POSTGRES, Site, add, execute, hold_back, reply_promptly
from tests.support.waiting import until
from tests.unit.coordinator.cli.databases.test_recover import recover
from tests.unit.participant_sdk.sql._resource.test_orphans import crash
from throwaway import Database, MariadbServer, PostgresServer

POSTGRES_WORKS = [
    # Parsing, names and types
    "standard_conforming_strings = off",
    "backslash_quote = off",
    "array_nulls = off",
    "transform_null_equals = on",
    "quote_all_identifiers = on",
    "search_path = elsewhere, public",
    'search_path = "Odd ""Schema", public',
    "bytea_output = escape",
    "datestyle = 'German, DMY'",
    "intervalstyle = sql_standard",
    "timezone = 'Pacific/Chatham'",
    "extra_float_digits = -15",
    "client_encoding = LATIN1",
    "client_min_messages = error",
    "client_min_messages = debug1",
    # Commit behaviour and replication
    "default_transaction_isolation = serializable",
    "default_transaction_isolation = 'repeatable read'",
    "default_transaction_deferrable = on",
    "synchronous_commit = off",
    "synchronous_commit = remote_apply",
    "commit_delay = 1000",
    "session_replication_role = replica",
    # Limits, plans and timeouts
    "row_security = off",
    "exit_on_error = on",
    "track_activities = off",
    "temp_file_limit = 0",
    "enable_indexscan = off",
    "plan_cache_mode = force_generic_plan",
    "statement_timeout = '5s'",
    "lock_timeout = '1s'",
    "deadlock_timeout = '1ms'",
    "idle_in_transaction_session_timeout = '5s'",
    "idle_session_timeout = '5s'",
]
POSTGRES_REFUSED = ["default_transaction_read_only = on"]

MARIADB_WORKS = [
    # Parsing, names and types
    "sql_mode = ''",
    "sql_mode = 'ANSI_QUOTES'",
    "sql_mode = 'ANSI'",
    "sql_mode = 'ORACLE'",
    "sql_mode = 'MSSQL'",
    "sql_mode = 'TRADITIONAL,ONLY_FULL_GROUP_BY'",
    "sql_mode = 'NO_BACKSLASH_ESCAPES'",
    "sql_mode = 'EMPTY_STRING_IS_NULL'",
    "sql_mode = 'PAD_CHAR_TO_FULL_LENGTH,HIGH_NOT_PRECEDENCE,SIMULTANEOUS_ASSIGNMENT'",
    "sql_auto_is_null = 1",
    "sql_quote_show_create = 0",
    "lc_messages = 'de_DE'",
    "time_zone = '+13:00'",
    "character_set_server = latin1",
    "character_set_server = utf16",
    "collation_server = utf8mb4_bin",
    "init_connect = 'SET NAMES latin1'",
    "default_storage_engine = MyISAM",
    # Commit behaviour and replication
    "autocommit = 0",
    "init_connect = 'SET autocommit = 0'",
    "completion_type = 'CHAIN'",
    "completion_type = 'RELEASE'",
    "tx_isolation = 'READ-UNCOMMITTED'",
    "tx_isolation = 'SERIALIZABLE'",
    "innodb_snapshot_isolation = 1",
    "innodb_flush_log_at_trx_commit = 3",
    "binlog_format = 'ROW'",
    "rpl_semi_sync_master_wait_point = 'AFTER_SYNC'",
    # Limits, plans and timeouts
    "sql_safe_updates = 1",
    "sql_select_limit = 1",
    "max_join_size = 1000",
    "max_error_count = 0",
    "max_allowed_packet = 16384",
    "max_prepared_stmt_count = 0",
    "innodb_force_primary_key = 1",
    "innodb_table_locks = 0",
    "foreign_key_checks = 0",
    "unique_checks = 0",
    "optimizer_switch = 'derived_merge=off,derived_with_keys=off'",
    "max_statement_time = 5",
    "innodb_lock_wait_timeout = 0",
    "lock_wait_timeout = 1",
    "idle_transaction_timeout = 5",
    "wait_timeout = 5",
]
MARIADB_REFUSED = [
    "binlog_format = 'STATEMENT'",
    "sync_binlog = 0",
    "read_only = 1",
    "tx_read_only = 1",
    "innodb_flush_log_at_trx_commit = 0",
    "innodb_flush_log_at_trx_commit = 2",
]

_numbers = itertools.count()


def cases(settings, drivers):
    """The drivers take turns. With `--matrix`, each has every setting."""
    return [
        pytest.param(setting, driver, marks=() if driver == usual else pytest.mark.matrix)
        for setting, usual in zip(settings, itertools.cycle(drivers))
        for driver in drivers
    ]


@dataclass(frozen=True)
class Watched(Database):
    """The URL is an ordinary user's. The test's own connection is older than the setting."""

    connection: Any

    @property
    def url(self):
        return super().url.replace(f"//{self.server.user}:", "//app:")

    def query(self, *statements):
        with self.connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def prepared(self):
        is_postgres = isinstance(self.server, PostgresServer)
        return self.query("select gid from pg_prepared_xacts" if is_postgres else "xa recover")


@pytest.fixture(scope="module")
def own_postgres():
    with installed(PostgresServer)(fsync="off") as server:
        server.query(f"create role app login password '{server.password}'")
        yield server


@pytest.fixture(scope="module")
def own_mariadb():
    with installed(MariadbServer)(log_bin="bin", server_id=1, sync_binlog=1) as server:
        server.query(f"create user app identified by '{server.password}'")
        yield server


@contextlib.contextmanager
def postgres_with(server, setting):
    with server.connect() as connection:
        database = Watched(server, "postgres", connection)
        schemas = "public", '"Odd ""Schema"'
        database.query(
            "select pg_terminate_backend(pid) from pg_stat_activity where usename = 'app'",
            *(f"rollback prepared '{gid}'" for (gid,) in database.prepared()),
            *(f"drop schema if exists {schema} cascade" for schema in schemas),
            *(f"create schema {schema} authorization app" for schema in schemas),
            "alter default privileges grant all on tables to app",
            f"set search_path = {', '.join(schemas)}",
            "alter role app reset all",
            f"alter role app set {setting}",
        )
        yield database


@contextlib.contextmanager
def mariadb_with(server, setting):
    name, variable = f"db_{next(_numbers)}", setting.split()[0]
    with server.connect() as connection:
        database = Watched(server, name, connection)
        database.query(f"set @old = @@global.{variable}", f"grant all on {name}.* to app")
        database.query(f"set global {setting}", f"create database {name}", f"use {name}")
        if variable == "character_set_server":
            database.query(f"alter database {name} character set {setting.split()[-1]}")
        try:
            yield database
        finally:
            database.query(f"set global {variable} = @old")
            server.drop_database(name)


@pytest.fixture
def database(request, driver, setting):
    with (
        postgres_with(request.getfixturevalue("own_postgres"), setting)
        if driver in ON_POSTGRES
        else mariadb_with(request.getfixturevalue("own_mariadb"), setting)
    ) as database:
        yield database


@pytest.fixture(autouse=True)
def quick_and_quiet(monkeypatch):
    reply_promptly(monkeypatch, 0)
    monkeypatch.setattr("coordinator.core.transactions.confirmations.LAZY_WRITE_S", 0.02)
    monkeypatch.setattr(
        "coordinator.core.transactions.confirmations.FIRST_CONFIRMATION_RETRY_S", 0.2
    )
    monkeypatch.setattr("participant_sdk.sql._resource.store._FORGET_EVERY_S", 0.02)
    # The daemon would log into the commands' output.
    with structlog.testing.capture_logs():
        yield


async def doctors_complaints(site):
    database, driver = site.database, site.driver.removesuffix("_async")
    url = database.url if driver == "Postgres" else database.driver_url(driver)
    result = await asyncio.to_thread(CliRunner().invoke, txcoord, ["doctor", url, "--json"])
    findings = json.loads(result.stdout)["findings"]
    return [f for f in findings if f["level"] == "fail" or f["check"] == "clean-up"]


async def check_that_all_works(site, client):
    assert await doctors_complaints(site) == []
    dying = await site.start()
    hold_back(dying, "commit")
    left = []
    for key in "ab":
        async with client.transaction() as transaction:
            await execute(dying, add(1, key))
        left.append(transaction.id)
    await crash(site.world, site.last)
    assert sorted((await recover(site, "--dry-run"))["db"]["committed"]) == sorted(left)
    resource = await site.start()
    await site.audit(a=1, b=1)

    await client.run(lambda: execute(resource, add(10)))
    async with client.transaction() as aborted:
        await execute(resource, add(100))
        aborted.abort()
    await site.audit(a=11)
    assert await client.call("db", "get") == 11
    await until(lambda: site.markers() == 0)
    assert not site.world.core.confirmations.heuristics


@pytest.mark.parametrize(
    ("setting", "driver"), cases(POSTGRES_WORKS, ON_POSTGRES) + cases(MARIADB_WORKS, ON_MARIADB)
)
async def test_all_works_under_a_setting(database, driver, world, client):
    await check_that_all_works(Site(world, driver, database), client)


@pytest.mark.parametrize(
    ("setting", "driver"), cases(POSTGRES_REFUSED, ON_POSTGRES) + cases(MARIADB_REFUSED, ON_MARIADB)
)
async def test_doctor_and_the_start_both_refuse_and_name_a_setting(
    database, setting, driver, world
):
    site, name = Site(world, driver, database), setting.split()[0]
    [complaint] = await doctors_complaints(site)
    assert complaint["check"] == "start" and name in complaint["detail"]
    with pytest.raises(ResourceUnusable, match=name):
        await site.start()


@pytest.mark.parametrize(
    ("setting", "driver"),
    cases(["idle_session_timeout = '1s'"], ON_POSTGRES) + cases(["wait_timeout = 1"], ON_MARIADB),
)
async def test_work_goes_on_after_a_pause_past_the_idle_timeout(database, driver, world, client):
    site = Site(world, driver, database)
    resource = await site.start()
    await client.run(lambda: execute(resource, add(1)))
    await asyncio.sleep(1.5)
    async with client.transaction():
        await execute(resource, add(1))
    await site.audit(a=2)


@pytest.mark.parametrize(("setting", "driver"), cases(["binlog_format = 'ROW'"], ON_MARIADB))
async def test_others_may_commit_while_a_connection_is_set_up(
    database, driver, world, client, monkeypatch
):
    site, list_variables = Site(world, driver, database), mysql_session._variables

    async def after_a_commit(*arguments):
        database.query(add(1, "b"))
        return await list_variables(*arguments)

    monkeypatch.setattr(mysql_session, "_variables", after_a_commit)
    resource = await site.start()
    async with client.transaction():
        await execute(resource, add(1))
    await site.audit(a=1)


@pytest.fixture(scope="module", params=["session", "transaction"])
def pooler(request, own_postgres):
    with pooling(own_postgres, request.param) as pooler:
        yield pooler


@pytest.fixture
def pooled(pooler, own_postgres):
    database = own_postgres.create_database()
    yield PooledDatabase(own_postgres, database.name, pooler)
    database.drop()


@pytest.mark.parametrize("driver", ON_POSTGRES)
async def test_all_works_through_pgbouncer(pooled, driver, world, client):
    await check_that_all_works(Site(world, driver, pooled), client)


async def test_a_password_that_pgbouncer_refuses_gets_advice(pooled):
    wrong = pooled.url.replace(pooled.server.password, "Xyzzy")
    result = await asyncio.to_thread(CliRunner().invoke, txcoord, ["doctor", wrong])
    assert "Check the user and password" in result.output
