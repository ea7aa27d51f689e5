"""`txcoord doctor`, on real servers that are set up wrongly. Its fixes are run as printed."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile

import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.cli.databases import checkup
from participant_sdk.sql import ddl
from participant_sdk.sql.gids import Gid
from tests.support.programs import require_program
from tests.support.sql import Site, add
from tests.support.waiting import until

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
    findings = doctor(database.url)
    assert [(f["level"], f["detail"].split()[0]) for f in findings] == [
        ("fail", "max_prepared_transactions"),
        ("fail", "fsync"),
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
    database = private_mariadb(innodb_flush_log_at_trx_commit=2, log_bin="bin", server_id=1)
    database.query("create table old (n integer) engine = MyISAM")
    findings = doctor(database.url)
    assert [f["level"] for f in findings] == ["fail", "warn", "warn"]
    for finding in findings:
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
        [finding] = doctor(url, "privileges")
        assert finding["level"] == "fail"
        apply_fix(database, finding)
        assert [f["level"] for f in doctor(url, "privileges")] == ["ok"]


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
                apply_fix(database, await replication())
                await becomes("Synchronous")
                lazy = await replication(f"{database.url}?synchronous_commit=local")
                assert (lazy["level"], lazy["detail"][:12]) == ("warn", "Asynchronous")
            finally:
                standby.kill()
    await becomes("not connected")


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
def test_the_applications_own_url_works_and_a_wrong_password_is_never_shown(request, driver):
    database = request.getfixturevalue("mariadb" if "my" in driver else "postgres")
    url = database.driver_url(driver)
    assert [f["level"] for f in doctor(f" {url}\n", "privileges")] == ["ok"]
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
