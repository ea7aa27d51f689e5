"""PostgreSQL itself restarts, fails over, stalls or is copied."""

import asyncio
import contextlib
import socket
import subprocess

import pytest

from coordinator.core import LogWrite
from coordinator.log.postgres import PostgresLog
from coordinator.runtime.engine import Role
from participant_sdk import Call, Outcome, SagaStatus, StateStore
from tests.integration.failover.site import Site, command, get
from tests.integration.sagas.desk import HANG, Desk, reaches
from tests.support.contracts.log import FIRST, LOG_ID, SECOND, decision
from tests.support.programs import require_program
from tests.support.replication import replicated
from tests.support.waiting import until
from txcoord.storage import postgres as connections

ADD = [Call("a", "add", {"amount": 1})]


async def doctor(url):
    return (await command("doctor", "--log", url)).output


@pytest.fixture
async def site_at(tmp_path):
    sites = []
    yield lambda url: sites.append(Site(tmp_path, url)) or sites[-1]
    for site in sites:
        await site.close()


@pytest.fixture
async def log_at():
    logs = []
    yield lambda url: logs.append(PostgresLog(url)) or logs[-1]
    for log in logs:
        await log.close()


async def test_daemons_wait_out_a_crash_of_a_server_that_commits_lazily(private_postgres, site_at):
    database = private_postgres(synchronous_commit="off", wal_writer_delay="10s")
    site = site_at(f"{database.url}?synchronous_commit=off")
    daemons = [await site.add_daemon(), await site.add_daemon()]
    client = await site.client()
    await site.start(site.counter("a"))
    await client.transact(ADD, operation_id="order")
    await asyncio.to_thread(database.server.kill)
    await until(lambda: all(daemon.engine.role is Role.WAITING for daemon in daemons))
    assert await get(daemons[1], "/readyz") == (503, "not ready\n")
    await asyncio.to_thread(database.server.start)
    await site.leader()
    assert await client.transact(ADD, operation_id="order") == [1]
    assert await client.transact(ADD) == [2]
    assert site.core.history.gaps == 0


async def test_after_an_asynchronous_promotion_history_is_missing_and_sagas_pause(site_at):
    with replicated(synchronous=False) as pair:
        site = site_at(pair.url)
        daemon, client = await site.add_daemon(), await site.client()
        assert "WARN  replication: Asynchronous" in await doctor(pair.url)
        desk = Desk(site, "desk")
        desk.script["do b"].append(HANG)
        await site.start(desk.participant, site.counter("a"))
        saga = await client.start_saga([desk.step("a"), desk.step("b")])
        await until(lambda: desk.seen("do b"))
        [(position,)] = pair.primary.query("select pg_current_wal_flush_lsn()::text")
        await asyncio.to_thread(pair.wait_for, f"flush_lsn >= '{position}'")
        await asyncio.to_thread(pair.replica.stop)
        async with client.transaction(timeout=60) as lost:
            await client.call("a", "add", amount=1)
        await asyncio.to_thread(pair.fail_over)
        await until(lambda: daemon.engine.stats.log_promotions)
        assert await client.outcome(transaction_id=lost.id) is Outcome.UNKNOWN
        await reaches(saga, SagaStatus.PAUSED)


async def test_a_commit_that_stops_waiting_for_its_standby_counts_only_once_it_has_it(log_at):
    with replicated(synchronous=True) as pair:
        primary, log = pair.primary, log_at(pair.url + "?client_min_messages=error")

        def waiting():
            return primary.query("select pid from pg_stat_activity where wait_event = 'SyncRep'")

        await log.open(FIRST, LOG_ID)
        assert log.is_synchronous
        assert "ok    replication: Synchronous" in await doctor(pair.url)
        pair.replica.stop()
        await until(lambda: not primary.query("select 1 from pg_stat_replication"))
        assert "FAIL  replication: Commits wait" in await doctor(pair.url)
        writing = asyncio.create_task(log.write(LogWrite(1, 0, [decision(1)])))
        [(pid,)] = await until(waiting)
        primary.query(f"select pg_cancel_backend({pid})")
        with pytest.raises(ConnectionError, match="stopped waiting for its synchronous standby"):
            await writing
        assert primary.query("select count(*) from txcoord_log_decisions") == [(1,)]
        opening = asyncio.create_task(log.open(SECOND, LOG_ID))
        await until(waiting)
        assert not opening.done()
        pair.replica.start()
        assert (await opening).unconfirmed == [decision(1)]


@pytest.mark.parametrize("names", ["ANY 1 (*)", "ANY 1 (standby, archive)"])
async def test_a_commit_that_only_an_archiver_had_is_not_called_aborted(site_at, tmp_path, names):
    with replicated(synchronous=True) as pair:
        primary = pair.primary
        program = require_program("pg_receivewal", "postgresql")
        source = f"{primary.url('postgres')}?application_name=archive"
        (wal := tmp_path / "wal").mkdir()
        words = [program, "--synchronous", "--no-loop", "-D", wal, "-d", source]
        primary.restart(synchronous_standby_names=names)
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as archiver:
            try:
                pair.wait_for("application_name = 'archive' and sync_state = 'quorum'")
                site = site_at(pair.url)
                daemon, client = await site.add_daemon(), await site.client()
                await site.start(site.counter("a"))
                [(position,)] = primary.query("select pg_current_wal_flush_lsn()::text")
                await asyncio.to_thread(pair.wait_for, f"replay_lsn >= '{position}'")
                await asyncio.to_thread(pair.replica.stop)
                assert "WARN  replication: Not synchronous" in await doctor(pair.url)
                async with client.transaction(timeout=60) as lost:
                    await client.call("a", "add", amount=1)
                await asyncio.to_thread(pair.fail_over)
            finally:
                archiver.kill()
        await until(lambda: daemon.engine.stats.log_promotions)
        assert await client.outcome(transaction_id=lost.id) is Outcome.UNKNOWN


async def test_a_log_and_a_state_store_work_under_hostile_defaults(postgres, site_at):
    defaults = {
        "default_transaction_isolation": "serializable",
        "default_transaction_deferrable": "on",
        "synchronous_commit": "off",
        "idle_session_timeout": "1min",
        "idle_in_transaction_session_timeout": "1ms",
        "lock_timeout": "1ms",
        "standard_conforming_strings": "off",
        "backslash_quote": "off",
        "quote_all_identifiers": "on",
        "array_nulls": "off",
        "transform_null_equals": "on",
        "bytea_output": "escape",
        "client_encoding": "LATIN1",
        "enable_indexscan": "off",
        "session_replication_role": "replica",
        "plpgsql.extra_errors": "all",
    }
    postgres.query(
        *(f"alter database {postgres.name} set {n} = '{v}'" for n, v in defaults.items())
    )
    assert "ok    start" in await doctor(postgres.url)
    site = site_at(postgres.url)
    first, _ = await site.add_daemon(), await site.add_daemon()
    await site.start(site.counter("a", StateStore(postgres.url)))
    client = await site.client()
    assert await client.transact(ADD, operation_id="é") == [1]
    await site.remove(first)
    assert await client.transact(ADD, operation_id="é") == [1]
    with contextlib.closing(connections.Database(postgres.url, {})) as line:
        assert await line.fetch("show idle_session_timeout") == [("0",)]


async def test_doctor_leaves_no_table_behind_and_does_not_wait_for_a_leader(postgres, log_at):
    assert "would start a new, empty log" in await doctor(postgres.url)
    assert postgres.query("select to_regclass('txcoord_log_head')") == [(None,)]
    log = log_at(postgres.url)
    await log.open(FIRST, LOG_ID)
    with postgres.server.connect(postgres.name) as writer, writer.transaction():
        writer.execute("select from txcoord_log_head for update")
        assert "would stand by" in await doctor(postgres.url)
    await log.write(LogWrite(1))


async def test_doctor_warns_of_a_log_with_no_replica_or_no_syncs(postgres_schema):
    output = await doctor(postgres_schema)
    assert "WARN  replication: None" in output
    assert "FAIL  durability: fsync = off" in output


async def test_a_restored_dump_lacks_its_open_epochs_history_without_being_declared(
    new_postgres, log_at
):
    original, copy = new_postgres(), new_postgres()
    await log_at(original.url).open(FIRST, LOG_ID)
    dump = subprocess.check_output([require_program("pg_dump", "postgresql"), original.url])
    restore = [require_program("psql", "postgresql"), "--no-psqlrc", copy.url]
    subprocess.run(restore, input=dump, check=True, capture_output=True)
    recovered = await log_at(copy.url).open(SECOND, LOG_ID)
    assert [epoch.whole for epoch in recovered.epochs] == [False, True]


async def test_a_plain_role_with_its_password_in_the_environment_is_enough(
    postgres, site_at, monkeypatch
):
    postgres.query("create role plain login password 'p'", "create schema authorization plain")
    monkeypatch.setenv("PGPASSWORD", "p")
    site = site_at(f"postgresql://plain@{postgres.url.partition('@')[2]}")
    first, second = await site.add_daemon(), await site.add_daemon()
    assert second.engine.role is Role.STANDBY
    await site.remove(first)
    assert await site.leader() is second


async def test_a_stranger_with_the_last_leaders_process_id_does_not_hold_the_lease(
    postgres, log_at
):
    log = log_at(postgres.url)
    await log.open(FIRST, LOG_ID)
    with postgres.server.connect(postgres.name) as stranger:
        stranger.execute("update txcoord_log_head set holder_pid = pg_backend_pid()")
        assert not (await log.watch("token")).is_held


async def test_an_epoch_never_goes_on_over_a_new_connection(postgres, log_at):
    log = log_at(postgres.url)
    await log.open(FIRST, LOG_ID)
    postgres.query("select pg_terminate_backend(holder_pid, 60000) from txcoord_log_head")
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await log.write(LogWrite(1))


async def test_a_silent_first_host_does_not_hide_the_second(postgres_schema, log_at, monkeypatch):
    monkeypatch.setattr(connections, "_CONNECT_TIMEOUT_S", 600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = postgres_schema.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        assert (await log_at(url).open(FIRST, LOG_ID)).log_id == LOG_ID


async def test_a_daemon_does_not_take_another_log_for_its_own(postgres, log_at):
    log = log_at(postgres.url)
    await log.open(FIRST, LOG_ID)
    await log.close()
    postgres.query("drop schema public cascade", "create schema public")
    with pytest.raises(ConnectionError, match=f"no longer holds log {LOG_ID}"):
        await log.open(SECOND, "2" * 16)


async def test_two_deployments_share_a_database_in_their_own_schemas(
    site, postgres_server, site_at
):
    postgres_server.query("create schema neighbour")
    neighbour = site_at(f"{postgres_server.url('postgres')}?search_path=neighbour")
    daemons = [await site.add_daemon(), await neighbour.add_daemon()]
    assert [daemon.engine.role for daemon in daemons] == [Role.LEADER] * 2
    client = await site.client()
    await site.start(site.counter("a"))
    await client.transact(ADD, operation_id="order")
    assert await (await neighbour.client()).outcome(operation_id="order") is Outcome.UNKNOWN
