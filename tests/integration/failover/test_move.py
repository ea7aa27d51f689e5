"""`txcoord move-log`."""

import pytest

from coordinator.core import NEVER_MS, Entry, Heuristic, Registration
from coordinator.log import LogUnusable, move
from coordinator.log.postgres import PostgresLog
from coordinator.log.sqlite import SqliteLog
from coordinator.server.daemon import CannotStart
from participant_sdk import Call, Command
from tests.integration.failover.site import command
from tests.support.contracts.log import FIRST, HARD_TEXT, SECOND, THIRD, OpenLog, decision

ADD = [Call("a", "add", {"amount": 1})]
PENDING = decision(1, operation_id=HARD_TEXT)
FINISHED = decision(2, expires_ms=50)
ENTRIES = [Entry("a", "kind", HARD_TEXT, None, HARD_TEXT), Entry("b", "kind", "é" * 300, NEVER_MS)]


@pytest.fixture
async def source(tmp_path):
    log = OpenLog(SqliteLog(tmp_path / "log"))
    await log.open(FIRST)
    await log.put(
        *ENTRIES,
        elapsed_ms=40,
        decisions=[PENDING, FINISHED, decision(7, expires_ms=1)],
        registrations=[Registration(HARD_TEXT, "store", 3)],
        heuristics=[Heuristic(PENDING.transaction_id, "a", True)],
    )
    await log.log.prune(1, 10)
    await log.open(SECOND, restored=True)
    await log.write(elapsed_ms=41)
    await log.log.close()
    yield log
    await log.log.close()


@pytest.fixture
async def target(postgres_schema):
    log = OpenLog(PostgresLog(postgres_schema))
    yield log
    await log.log.close()


async def test_everything_arrives_and_the_source_is_retired(
    source, target, tmp_path, postgres_schema
):
    twin = tmp_path / "twin"
    twin.mkdir()
    (twin / "log.sqlite").write_bytes(source.log.path.read_bytes())
    await move.move_log(tmp_path / "log", postgres_schema)
    unmoved = OpenLog(SqliteLog(twin))
    expected = await unmoved.open(THIRD)
    await unmoved.log.close()
    expected.is_shared = True
    assert await target.open(THIRD) == expected
    assert (await target.log.find([], [HARD_TEXT])).by_operation == {HARD_TEXT: PENDING}
    assert set(await target.log.find_entries([HARD_TEXT, "b"])) == set(ENTRIES)
    assert await target.watermark_ms() == 8
    assert [await target.log.prune(elapsed_ms, 10) for elapsed_ms in (49, 50)] == [0, 1]
    with pytest.raises(LogUnusable, match=r"has moved to postgresql://postgres:\*\*\*@"):
        await source.open(THIRD)


@pytest.mark.parametrize("is_retired", [False, True], ids=["before retiring", "after retiring"])
async def test_an_interrupted_move_leaves_at_most_one_log_and_can_be_finished(
    source, target, tmp_path, postgres_schema, monkeypatch, is_retired
):
    retire = move._retire

    async def crash(*arguments):
        if is_retired:
            await retire(*arguments)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(move, "_retire", crash)
        await move.move_log(tmp_path / "log", postgres_schema)
    with pytest.raises(LogUnusable, match="unfinished"):
        await target.open(THIRD)
    later = [] if is_retired else [decision(9, THIRD)]
    if later:
        await source.open(THIRD)
        await source.write(decisions=later)
        await source.log.close()
    for _ in range(2):
        await move.move_log(tmp_path / "log", postgres_schema)
    assert sorted((await target.open("d" * 16)).unconfirmed, key=str) == sorted(
        [PENDING, *later], key=str
    )


async def test_a_copy_made_before_the_moved_log_first_serves_lacks_later_history(
    source, target, tmp_path, postgres_schema, postgres_server
):
    await move.move_log(tmp_path / "log", postgres_schema)
    # A restored dump has new tables.
    schema = postgres_schema.rpartition("=")[2]
    postgres_server.query(
        f"alter table {schema}.txcoord_log_head rename to original",
        f"create table {schema}.txcoord_log_head as table {schema}.original",
    )
    assert [epoch.whole for epoch in (await target.open(THIRD)).epochs] == [False, False, True]


async def test_a_log_moves_only_once_and_only_into_an_empty_place(
    source, target, tmp_path, postgres_schema, postgres
):
    await target.open(THIRD)
    with pytest.raises(LogUnusable, match="already holds"):
        await move.move_log(tmp_path / "log", postgres_schema)
    await move.move_log(tmp_path / "log", postgres.url)
    with pytest.raises(LogUnusable, match=f"already moved to .*/{postgres.name}"):
        await move.move_log(tmp_path / "log", postgres_schema)


async def test_participants_and_operation_ids_carry_on_after_the_command(site):
    await site.start_daemon()
    folder, client = str(site.folder / "log"), await site.client()
    participant = await site.start(site.counter("a"))
    await client.transact(ADD, operation_id="order")
    assert "already in use" in (await command("move-log", folder, site.url)).output
    assert "no decision log" in (await command("move-log", f"{folder}x", site.url)).output
    await site.stop(participant)
    await site.stop_daemon()
    assert (await command("move-log", folder, site.url)).exit_code == 0
    with pytest.raises(CannotStart, match="has moved"):
        await site.start_daemon()
    await site.add_daemon()
    await site.start(site.counter("a"))
    client = await site.client()
    assert await client.transact(ADD, operation_id="order") == [1]
    assert await client.transact(ADD) == [2]


async def test_a_search_finds_operation_ids_after_a_move_and_a_failover(site):
    async def commit(namespace):
        client = await site.client()
        await client.transact(ADD, operation_id=f"{namespace}/order-1")
        steps = [Command("a", "add", {"amount": 1}, compensate=None)]
        await (await client.start_saga(steps, operation_id=f"{namespace}/trip-1")).result()

    await site.start_daemon()
    counter = await site.start(site.counter("a"))
    await commit("before")
    await site.stop(counter)
    await site.stop_daemon()
    await move.move_log(site.folder / "log", site.url)
    await site.add_daemon()
    await site.start(site.counter("a"))
    await commit("später")
    leader = await site.usurp()
    for text in ("order-1", "trip-1"):
        shown = (await command("show", text, "--address", leader.address)).output
        assert f"before/{text}" in shown and f"später/{text}" in shown and "Warning" not in shown
