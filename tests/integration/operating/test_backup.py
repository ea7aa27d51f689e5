import asyncio
import shutil
import stat
import subprocess
import sys
import threading

import pytest

from coordinator.log.postgres import PostgresLog
from coordinator.log.sqlite import FILE_NAME, SqliteLog
from participant_sdk import Call, Command, Outcome, StateStore
from tests.integration.operating.console import audited, cli, die_prepared, report
from tests.support.waiting import until
from txcoord.storage import sqlite_copy


async def restore(world, backup):
    await world.stop_daemon()
    shutil.rmtree(world.folder / "log")
    assert (await cli(world, "restore", backup, world.folder / "log")).exit_code == 0
    await world.start_daemon()


@pytest.fixture
def held_copy(monkeypatch):
    """Stops a backup as it is about to read the file, until `go` is set."""
    copy_still, go = sqlite_copy.copy_still, threading.Event()
    go.reached = False

    def held(*arguments, **keywords):
        go.reached = True
        go.wait()
        copy_still(*arguments, **keywords)

    monkeypatch.setattr(sqlite_copy, "copy_still", held)
    yield go
    go.set()


async def test_backup_under_load_then_restore_gives_no_wrong_decision(world, client):
    await world.start(world.counter("a"), world.counter("c"))
    committed, stop = [], False

    async def load(key):
        while not stop:
            async with client.transaction(timeout=60) as transaction:
                await client.call("a", "add", amount=1, key=key)
                await client.call("c", "add", amount=1, key=key)
            committed.append(transaction.id)

    async with asyncio.TaskGroup() as group:
        for key in "stuvwxyz":
            group.create_task(load(key))
        await until(lambda: len(committed) > 50)
        before = list(committed)
        result = await cli(world, "backup", world.folder / "backup")
        covered = len(committed)
        await until(lambda: len(committed) > covered + 50)
        stop = True
    assert result.exit_code == 0, result.output
    [lost] = await die_prepared(world, client)

    # Served as it is: the copy must be safe with no help from `restore` or `mark-restored`.
    await world.start_daemon(SqliteLog(world.folder / "backup"))
    await world.start(world.counter("b"), attached=False)
    await until(lambda: world.daemon.engine.gauges().quarantined == 3)
    for name in "abc":
        assert (await cli(world, "participants", "accept", name, "-y")).exit_code == 0
    outcomes = dict(
        zip(committed, await asyncio.gather(*map(client.outcome, committed)), strict=True)
    )
    assert {outcomes[t] for t in before} == {Outcome.COMMITTED}
    assert set(outcomes.values()) == {Outcome.COMMITTED, Outcome.UNKNOWN}
    await until(
        lambda: world.daemon.engine.gauges().in_doubt and not world.core.confirmations.pending
    )
    assert (await cli(world, "list", "--ids")).stdout.split() == [lost]
    assert (await cli(world, "resolve", lost, "commit", "-y")).exit_code == 0
    assert await client.call("b", "get") == 7
    for name in "ac":
        assert sum([await client.call(name, "get", key=k) for k in "stuvwxyz"]) == len(committed)
    assert (await cli(world, "status")).exit_code == 0


async def test_commits_go_on_while_the_file_is_read_and_stay_out_of_it(world, client, held_copy):
    await world.start(world.counter("a"))
    backup = asyncio.create_task(cli(world, "backup", world.folder / "backup"))
    await until(lambda: held_copy.reached)
    # More than the write-ahead log takes before it is checkpointed.
    for number in range(6):
        await client.run(
            lambda: asyncio.sleep(0, "x" * 900_000), operation_id=str(number), request=None
        )
    assert "under way" in (await cli(world, "backup", world.folder / "second")).stderr
    held_copy.set()
    assert (await backup).exit_code == 0
    assert (world.folder / "backup" / FILE_NAME).stat().st_size < 900_000

    # A second one has them all, comes in several messages, and leaves the log locked.
    assert (await cli(world, "backup", world.folder / "second")).exit_code == 0
    probe = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('select * from meta')"
    command = [sys.executable, "-c", probe, world.folder / "log" / FILE_NAME]
    assert b"locked" in subprocess.run(command, capture_output=True).stderr
    assert not list((world.folder / "log").glob("*backup*"))
    await restore(world, world.folder / "second")
    assert await client.outcome(operation_id="5") is Outcome.COMMITTED


async def test_a_backup_that_the_log_closes_under_leaves_no_file(world, held_copy):
    backup = asyncio.create_task(cli(world, "backup", world.folder / "backup"))
    await until(lambda: held_copy.reached)
    await world.daemon.engine.log.close()
    held_copy.set()
    assert (await backup).exit_code == 1
    assert list((world.folder / "backup").iterdir()) == []


async def test_a_restore_pauses_sagas_and_the_files_are_private(world, client):
    await world.stop(await world.start(world.counter("a")))
    await client.start_saga([Command("a", "set", {"value": 1}, compensate=None)])
    backup = world.folder / "new" / "backup"
    await cli(world, "backup", backup)
    assert (await report(world, "status"))["sagas"]["paused"] == 0
    modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in (backup, *backup.iterdir())}
    assert modes == {"backup": 0o700, FILE_NAME: 0o600}
    original = (backup / FILE_NAME).read_bytes()
    await restore(world, backup)
    assert "Paused by a restore: 1 saga" in (await cli(world, "status")).stdout
    assert [action for action, _ in await audited(world)] == ["backup"]
    assert [p.read_bytes() for p in backup.iterdir()] == [original]


async def test_nothing_is_overwritten_and_no_bad_file_is_restored(world):
    folder, target = world.folder, world.folder / "target"
    await cli(world, "backup", folder / "backup")
    whole = (folder / "backup" / FILE_NAME).read_bytes()
    for name, content in (("cut", whole[:5000]), ("text", b"hello" * 999), ("empty", b"")):
        (folder / name).mkdir()
        (folder / name / FILE_NAME).write_bytes(content)
    for words, complaint in (
        (["backup", folder / "backup"], "never replaced"),
        (["backup", folder / "log"], "never replaced"),
        (["restore", folder / "backup", folder / "log"], "never replaced"),
        (["restore", folder / "nowhere", target], "Cannot find"),
        (["restore", folder / "log", target], "locked"),
        (["restore", folder / "cut", target], "malformed"),
        (["restore", folder / "text", target], "not a database"),
        (["restore", folder / "empty", target], "not a txcoord"),
    ):
        result = await cli(world, *words)
        assert (result.exit_code, complaint in result.stderr) == (1, True), result.output
    assert list(target.iterdir()) == []


async def test_a_state_store_is_copied_whole_while_it_is_written(world, client):
    a = await world.start(world.counter("a"))
    done, stop = [], False

    async def load(key):
        calls = [Call("a", "add", {"amount": 1, "key": key + side}) for side in "12"]
        while not stop:
            done.append(await client.transact(calls))

    async with asyncio.TaskGroup() as group:
        for key in "wxyz":
            group.create_task(load(key))
        await until(lambda: len(done) > 40)
        await a.resource.backup(world.folder / "copy")
        covered = len(done)
        await until(lambda: len(done) > covered + 20)
        stop = True
    with pytest.raises(OSError, match="never replaced"):
        await a.resource.backup(world.folder / "copy")
    await world.stop(a)
    with pytest.raises(OSError, match="while its participant runs"):
        await a.resource.backup(world.folder / "late")

    copy = await world.start(world.counter("a", StateStore(world.folder / "copy")), attached=False)
    await until(lambda: world.daemon.engine.gauges().quarantined)
    assert "older copy" in (await cli(world, "participants", "accept", "a", "-y")).stderr
    await until(lambda: copy.is_attached)
    ones, twos = [[await client.call("a", "get", key=k + s) for k in "wxyz"] for s in "12"]
    assert ones == twos
    assert 40 < sum(ones) < len(done)


async def test_a_log_in_a_database_is_left_to_that_databases_tools(postgres, world):
    await world.start_daemon(PostgresLog(postgres.url))
    result = await cli(world, "backup", world.folder / "backup")
    assert (result.exit_code, "mark-restored" in result.stderr) == (1, True)
