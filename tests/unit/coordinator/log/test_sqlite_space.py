import dataclasses

import pytest

from coordinator.core import LogWrite
from coordinator.log import sqlite, sqlite_space
from tests.support.contracts.log import FIRST, LOG_ID, SECOND, decision
from txcoord.storage import sqlite_copy

MIB = 1 << 20


@pytest.fixture(params=["new", "released"])
async def pruned(request, tmp_path, monkeypatch):
    """A log of 12 MiB, of which one small decision is left. The release made none that shrinks."""
    with monkeypatch.context() as patch:
        if request.param == "released":
            first = sqlite.FORMAT.migrations[:1]
            old = dataclasses.replace(sqlite.FORMAT, migrations=first, can_shrink=False)
            patch.setattr(sqlite, "FORMAT", old)
        log = sqlite.SqliteLog(tmp_path)
    await log.open(FIRST, LOG_ID)
    large = [decision(n, results_json=["1" * MIB], expires_ms=1) for n in range(12)]
    await log.write(LogWrite(1, decisions=[*large, decision(99)]))
    await log.close()
    log = sqlite.SqliteLog(tmp_path)
    await log.open(SECOND, LOG_ID)
    assert bool((await log._pages()).can_shrink) == (request.param == "new")
    await log.prune(2, 100)
    yield log
    await log.close()


async def test_pruned_space_goes_back_to_the_disk(pruned):
    assert pruned.path.stat().st_size > 12 * MIB
    while await pruned.shrink():
        pass
    assert pruned.path.stat().st_size == (await pruned.measure()).size_bytes < 5 * MIB
    await pruned.write(LogWrite(1, decisions=[decision(100)]))
    kept = [decision(n).transaction_id for n in (99, 100)]
    assert sorted((await pruned.find(kept, [])).by_transaction) == kept


async def test_the_file_is_left_alone_while_a_backup_reads_it(pruned, monkeypatch):
    monkeypatch.setattr(sqlite_copy, "_being_copied", {pruned.connection})
    assert not await pruned.shrink()


@pytest.mark.parametrize(("room_bytes", "is_erased"), [(100 * MIB, True), (20 * MIB, False)])
async def test_pruned_results_are_erased_if_the_disk_has_room_for_it(
    tmp_path, monkeypatch, room_bytes, is_erased
):
    monkeypatch.setattr(sqlite_space, "room_beside", lambda _: room_bytes)
    log = sqlite.SqliteLog(tmp_path / "log")
    await log.open(FIRST, LOG_ID)
    private = decision(1, results_json=[f'"{"private " * 10_000}"'], expires_ms=1)
    await log.write(LogWrite(1, decisions=[private]))
    await log.prune(2, 100)
    with sqlite_copy.new_file(tmp_path / "backup") as part:
        await sqlite_copy.copy_live(log.connection, log.path, part)
    await log.close()
    for path in (log.path, tmp_path / "backup"):
        assert (b"private" not in path.read_bytes()) == is_erased
