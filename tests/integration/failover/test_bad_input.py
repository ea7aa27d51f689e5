"""Whatever is wrong with `--log`, the daemon says so in one line that has no password in it."""

import socket

import pytest
import structlog
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.log import LogUnusable
from coordinator.log.postgres import PostgresLog
from coordinator.log.postgres.schema import FORMAT

ANY_PORTS = ("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")


@pytest.fixture
def refusal(tmp_path, postgres_server):
    def serve(url, *options):
        words = ["serve", *ANY_PORTS, "--data-dir", str(tmp_path), "--log", url, *options]
        result = CliRunner().invoke(txcoord, words, catch_exceptions=False)
        assert result.exit_code in (1, 2)
        for password in (postgres_server.password, "hunter2"):
            assert password not in result.output
        *usage, line = result.output.splitlines()
        assert line.startswith("Error: ") and (result.exit_code == 2 or not usage)
        return line

    configuration = structlog.get_config()
    yield serve
    structlog.configure(**configuration)


def test_an_unreachable_database(refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://ida:hunter2@127.0.0.1:{closed.getsockname()[1]}/log"
        assert "Check that it is running" in refusal(url)


def test_wrong_credentials_and_a_missing_database(refusal, postgres_server):
    url = postgres_server.url("postgres")
    assert "authentication failed" in refusal(url.replace(postgres_server.password, "hunter2"))
    assert '"absent" does not exist' in refusal(postgres_server.url("absent"))


def test_a_read_only_database(refusal, postgres_schema):
    assert "it is read-only" in refusal(f"{postgres_schema}&default_transaction_read_only=on")


def test_a_newer_schema(refusal, postgres):
    postgres.query("create table txcoord_log_format as select 3 as version")
    assert "has format 3, and this release reads format 2" in refusal(postgres.url)


def test_a_missing_schema_and_a_role_without_rights(refusal, postgres_server):
    url = postgres_server.url("postgres")
    assert "Create the schema" in refusal(f"{url}?search_path=absent")
    postgres_server.query("create role guest login password 'hunter2'")
    guest = url.replace(f"postgres:{postgres_server.password}", "guest:hunter2")
    assert "must be able to create tables" in refusal(guest)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("revoke execute on function pg_current_wal_lsn from public", "pg_current_wal_lsn"),
        (
            "create function pg_current_wal_lsn() returns pg_lsn language plpgsql "
            "as $$ begin raise 'Not on this service'; end $$",
            "Not on this service",
        ),
        ("revoke delete on txcoord_log_expiries from {role}", "txcoord_log_expiries"),
    ],
    ids=["revoked function", "failing function", "revoked delete"],
)
def test_doctor_refuses_in_the_words_of_serve(refusal, postgres, change, cause):
    role = f"role_{postgres.name}"
    postgres.query(
        FORMAT.ddl,
        f"create role {role} login password 'hunter2'",
        f"grant all on all tables in schema public to {role}",
    )
    url = f"postgresql://{role}:hunter2@{postgres.url.partition('@')[2]}"
    url += "?search_path=public,pg_catalog"
    assert "ok    start" in CliRunner().invoke(txcoord, ["doctor", "--log", url]).output
    postgres.query(change.format(role=role))
    line = refusal(url).removeprefix("Error: ")
    assert cause in line
    assert f"FAIL  start: {line}" in CliRunner().invoke(txcoord, ["doctor", "--log", url]).output


def test_a_server_that_does_not_sync_is_refused_as_by_doctor(refusal, postgres_schema):
    assert "fsync = off" in refusal(postgres_schema)
    output = CliRunner().invoke(txcoord, ["doctor", "--log", postgres_schema]).output
    assert "FAIL  durability: fsync = off" in output


def test_doctor_checks_the_log_and_not_the_applications_database(postgres_schema):
    variables = {"TXCOORD_LOG": postgres_schema, "DATABASE_URL": "sqlite:///application.db"}
    output = CliRunner().invoke(txcoord, ["doctor", "--log"], env=variables).output
    assert "ok    connection" in output


async def test_a_neighbours_log_further_down_the_search_path_is_not_joined(
    postgres_schema, postgres_server
):
    postgres_server.query("create schema newcomer")
    neighbour = PostgresLog(postgres_schema)
    newcomer = PostgresLog(postgres_schema.replace("search_path=", "search_path=newcomer,"))
    try:
        await neighbour.watch("token")
        with pytest.raises(LogUnusable, match=r"\?search_path=newcomer for a new log"):
            await newcomer.watch("token")
    finally:
        await neighbour.close()
        await newcomer.close()


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("mysql://ida:hunter2@127.0.0.1/log", "give a URL like"),
        ("host=127.0.0.1 password=hunter2", "give a URL like"),
        ("postgresql://ida:hunter2@127.0.0.1:port/log", "Check the URL"),
        ("postgresql://ida:hunter2@127.0.0.1:99999/log", "Check the URL"),
    ],
)
def test_a_malformed_url(refusal, url, advice):
    assert advice in refusal(url)


def test_a_lease_that_no_leader_could_keep(refusal, postgres_schema):
    assert "--lease is under 500ms" in refusal(postgres_schema, "--lease", "10ms")


def test_check_reads_a_url_as_typed_and_hides_its_password(
    tmp_path, postgres_server, postgres_schema
):
    words = [
        "serve",
        "--check",
        "--dev",
        "--data-dir",
        str(tmp_path),
        "--log",
        f" {postgres_schema.replace('postgresql', 'Postgres', 1)}\n",
    ]
    output = CliRunner().invoke(txcoord, words).output
    assert f"postgresql://{postgres_server.user}:***@127.0.0.1" in output
    assert "0.25s" in output
