"""`txcoord doctor`, on real servers that are set up wrongly. Its fixes are run as printed."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import tempfile

import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.cli.databases import checkup, trial_stores
from coordinator.cli.databases.connection import Database
from coordinator.cli.databases.trial import Trial
from participant_sdk.sql import ddl
from participant_sdk.sql._base.gids import Gid
from tests.support.programs import require_program
from tests.support.sql import Site, add
from tests.support.waiting import until
from tests.unit.coordinator.cli.test_ways_out import cli
from throwaway import PostgresReplica

both_servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr(checkup, "LINGER_S", 0)


def doctor(url, check=None):
    """The findings of one check, or else all those that are not ok."""
    result = CliRunner().invoke(txcoord, ["doctor", url, "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    levels = {finding["level"] for finding in report["findings"]}
    assert report["passed"] == (result.exit_code == 0) == ("fail" not in levels)
    return [f for f in report["findings"] if (f["check"] == check if check else f["level"] != "ok")]


def apply_fix(database, finding):
    database.query(*finding["fix"].split(";")[:-1])


def test_the_fixes_for_a_misconfigured_postgres_make_it_pass(private_postgres):
    database = private_postgres()
    server = database.server
    del server.settings["max_prepared_transactions"]
    server.query("alter system set fsync = off", "alter system set full_page_writes = off")
    database.query("create unlogged table cache (n integer)")
    server.restart()
    start, *findings = doctor(database.url)
    assert start["level"] == "fail" and "max_prepared_transactions = 0" in start["detail"]
    assert [(f["level"], f["detail"].split()[0]) for f in findings] == [
        ("warn", "max_prepared_transactions"),
        ("warn", "fsync"),
        ("warn", "full_page_writes"),
        ("warn", "A"),
    ]
    for finding in findings:
        finding["fix"] = finding["fix"].rpartition(": ")[2]
        apply_fix(database, finding)
    server.restart()
    assert doctor(database.url) == []
    assert database.value("select to_regclass('txcoord_stores')") is None


def test_the_fixes_for_a_misconfigured_mariadb_make_it_pass(private_mariadb):
    database = private_mariadb(innodb_flush_log_at_trx_commit=2)
    database.query("create table old (n integer) engine = MyISAM")
    findings = doctor(database.url)
    assert [f["level"] for f in findings] == ["fail", "warn"]
    assert "innodb_flush_log_at_trx_commit" in findings[0]["detail"]
    database.query("set global innodb_flush_log_at_trx_commit = 1")
    for finding in findings[1:]:
        finding["fix"] = finding["fix"].rpartition(": ")[2]
        apply_fix(database, finding)
    assert doctor(database.url) == []
    assert database.query("show tables") == [("old",)]


@both_servers
def test_missing_rights_are_named_with_the_statements_that_grant_them(request, kind):
    database = request.getfixturevalue(kind)
    server, user = database.server, f"patient_{database.name}"
    if kind == "postgres":
        database.query(
            f"create role {user} login password '{server.password}'",
            "revoke create on schema public from public",
        )
    else:
        database.query(
            f"create user {user} identified by '{server.password}'",
            f"grant select on {database.name}.* to {user}",
        )
    url = database.url.replace(f"//{server.user}:", f"//{user}:")
    for damage in ("select 1", f"revoke delete on txcoord_applied from {user}"):
        database.query(damage)
        [finding] = [f for f in doctor(url) if f["level"] == "fail"]
        apply_fix(database, finding)
        assert [f["level"] for f in doctor(url, "housekeeping")] == ["ok"]


def contents(database):
    return [database.query(f"select * from {t}") for t in ("txcoord_stores", "txcoord_applied")]


def tables(database):
    where = f"table_name like 'txcoord%' and '{database.name}' in (table_schema, table_catalog)"
    return database.query(f"select table_name from information_schema.tables where {where}")


@pytest.mark.parametrize("driver", ["", "asyncpg", "psycopg", "psycopg2", "asyncmy", "pymysql"])
def test_the_trial_takes_each_step_and_leaves_an_unused_database_empty(request, driver):
    database = request.getfixturevalue("mariadb" if "my" in driver else "postgres")
    url = database.driver_url(driver) if driver else database.url
    shown = CliRunner().invoke(txcoord, ["doctor", f" {url}\n"]).stdout
    for step in ("start", "commit", "rollback", "read", "recovery", "housekeeping"):
        assert f"ok    {step}: " in shown
    assert tables(database) == database.prepared() == []


@both_servers
async def test_trials_run_side_by_side_with_a_participant(request, kind, world, client):
    database = request.getfixturevalue(kind)
    site = Site(world, "Postgres" if kind == "postgres" else "pymysql", database)
    await site.start()

    def examine():
        with Database(database.url) as connected:
            return {f.check for f in checkup.examine(connected) if f.level == "ok"}

    trials, count = asyncio.gather(*(asyncio.to_thread(examine) for _ in range(2))), 0
    while not trials.done():
        await client.call("db", "add", amount=1)
        count += 1
    assert all("housekeeping" in passed for passed in trials.result())
    await site.audit(a=count)
    await until(lambda: site.markers() == 0)
    assert database.value("select count(*) from txcoord_stores") == 1


@both_servers
def test_a_trial_that_is_interrupted_while_prepared_cleans_up(request, kind, monkeypatch):
    database = request.getfixturevalue(kind)

    async def interrupt(*_):
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()

    monkeypatch.setattr(Trial, "_commit", interrupt)
    assert "Aborted" in CliRunner().invoke(txcoord, ["doctor", database.url]).output
    assert tables(database) == database.prepared() == []


@both_servers
async def test_what_a_killed_trial_left_is_no_participant_and_is_removed_later(
    request, kind, world, monkeypatch
):
    database = request.getfixturevalue(kind)
    dying = (
        "import os; from coordinator.cli import main; from coordinator.cli.databases import trial;"
        "trial.Trial._commit = lambda *_: os._exit(9); main()"
    )
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", dying, "doctor", database.url
    )
    assert await process.wait() == 9
    for abandoned_s, left in ((300, 1), (-1, 0)):
        monkeypatch.setattr(trial_stores, "ABANDONED_S", abandoned_s)
        result = await cli(world, "recover", database.url, "--json")
        assert (result.exit_code, json.loads(result.stdout)["participants"]) == (0, [])
        assert len(database.prepared()) == left
    assert contents(database) == [[], []]


@pytest.mark.parametrize("command", ["doctor", "recover"])
def test_a_hosted_providers_url_works_or_its_option_is_named(postgres, command):
    def output(options):
        return CliRunner().invoke(txcoord, [command, f"{postgres.url}?{options}"]).output

    works = "ok    housekeeping" if command == "doctor" else "No Python participant has used"
    assert works in output("connect_timeout=5&keepalives=1&channel_binding=prefer")
    assert "the URL's channel_binding" in output("channel_binding=require")


@both_servers
async def test_old_prepared_branches_are_told_apart_by_owner(request, kind, world):
    database = request.getfixturevalue(kind)
    site = Site(world, "Postgres" if kind == "postgres" else "pymysql", database)
    store_id = (await (await site.start("orders")).scan()).store_id
    await world.stop(site.last)
    transaction_id = f"{'0' * 16}-{'0' * 12}-{'0' * 20}"
    gids = [Gid(store_id, transaction_id), Gid("1" * 16, transaction_id)]
    if kind == "postgres":
        for key, gid in zip("abc", [*gids, "\x1b[2J"], strict=True):
            database.query("begin", add(1, key), f"prepare transaction '{gid}'")
    else:
        for key, xid in zip("abc", [*(gid.xid for gid in gids), "'\x1b[2J'"], strict=True):
            database.query(f"xa start {xid}", add(1, key), f"xa end {xid}", f"xa prepare {xid}")
    ours, unclaimed, foreign = await asyncio.to_thread(doctor, database.url, "branches")
    assert f'"orders" hold their locks: {transaction_id}' in ours["detail"]
    assert "txcoord recover" in ours["fix"]
    assert "another database" in unclaimed["detail"]
    assert "not txcoord's" in foreign["detail"]
    shown = await asyncio.to_thread(
        CliRunner().invoke, txcoord, ["doctor", database.url], color=True
    )
    assert "\\x1b[2J" in shown.stdout
    assert len(database.prepared()) == 3


def test_another_format_version_fails(postgres):
    postgres.query(ddl("postgresql", "postgres"), "insert into txcoord_stores values ('a', 99, '')")
    assert "format version 99" in doctor(postgres.url, "branches")[0]["detail"]


async def test_postgres_replication_is_reported_as_it_is(private_postgres):
    database = private_postgres()

    async def replication(url=database.url):
        [finding] = await asyncio.to_thread(doctor, url, "replication")
        return finding

    async def becomes(words):
        async def check():
            return words in (await replication())["detail"]

        await until(check)

    await becomes("None")
    receiver = require_program("pg_receivewal", "postgresql")
    with tempfile.TemporaryDirectory() as folder:
        command = [receiver, "--synchronous", "--no-loop", "-D", folder, "-d", database.url]
        with subprocess.Popen(command) as standby:
            try:
                await becomes("Asynchronous")
                database.query(
                    "alter system set synchronous_standby_names = 'ANY 1 (*)'",
                    "select pg_reload_conf()",
                )
                await becomes("Not only a standby")
                assert "*" not in (await replication())["fix"]
                lazy = await replication(f"{database.url}?synchronous_commit=local")
                assert (lazy["level"], lazy["detail"][:12]) == ("warn", "Asynchronous")
            finally:
                standby.kill()
    await until(lambda: not database.query("select 1 from pg_stat_replication"))
    await becomes("not connected")


async def test_a_named_standby_counts_as_synchronous(private_postgres):
    database = private_postgres()
    with PostgresReplica(database.server, cluster_name="db2"):
        database.query(
            "alter system set synchronous_standby_names = db2", "select pg_reload_conf()"
        )
        is_in_step = "sync_state = 'sync' and replay_lsn is not null"
        await until(lambda: database.query(f"select 1 from pg_stat_replication where {is_in_step}"))
        [finding] = await asyncio.to_thread(doctor, database.url, "replication")
    assert (finding["level"], finding["detail"][:11]) == ("ok", "Synchronous")


async def test_mariadb_replication_is_reported_as_it_is(private_mariadb):
    database = private_mariadb(log_bin="bin", server_id=1)
    server, replica = database.server, private_mariadb(server_id=2).server

    async def says(words):
        [finding] = await asyncio.to_thread(doctor, database.url, "replication")
        return finding["detail"].startswith(words)

    assert await says("None")
    replica.query(
        f"change master to master_host = '127.0.0.1', master_port = {server.port}, "
        f"master_user = '{server.user}', master_password = '{server.password}'",
        "set global rpl_semi_sync_slave_enabled = on",
        "start slave io_thread",
    )
    await until(lambda: says("Asynchronous"))
    server.query("set global rpl_semi_sync_master_enabled = on")
    replica.query("stop slave", "start slave io_thread")
    await until(lambda: says("Semi-synchronous"))


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "asyncmy", "pymysql"])
def test_a_wrong_password_is_never_shown(request, driver):
    database = request.getfixturevalue("mariadb" if "my" in driver else "postgres")
    url = database.driver_url(driver)
    for command in ("doctor", "recover"):
        wrong = url.replace(database.server.password, "Xyzzy")
        result = CliRunner().invoke(txcoord, [command], env={"DATABASE_URL": wrong})
        assert result.exit_code == 1
        assert "Check the user and password" in result.output
        assert "Xyzzy" not in result.output


@pytest.mark.parametrize("scheme", ["postgres", "MariaDB"])
def test_a_server_that_is_down_is_named(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        [finding] = doctor(f"{scheme}://ida:Xyzzy@{address}/shop")
    assert f"ida:***@{address}" in finding["detail"]
    assert "that the server runs" in finding["fix"]


def test_another_kind_of_url_is_refused_without_its_password():
    result = CliRunner().invoke(txcoord, ["doctor", "oracle://ida:Xyzzy@127.0.0.1/shop"])
    assert result.exit_code == 2
    assert "postgresql://" in result.output
    assert "Xyzzy" not in result.output


def test_a_missing_driver_names_its_install_command(monkeypatch, postgres):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    assert 'pip install ".[postgres]"' in doctor(postgres.url)[0]["fix"]
