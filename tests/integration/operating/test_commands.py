import asyncio
import shutil

import pytest

from coordinator.core import NEVER_MS, Heuristic, Registration
from coordinator.core.operating import commands
from coordinator.core.participants.registry import ParticipantRecord
from coordinator.core.transactions import contention
from participant_sdk import (
    Call,
    Command,
    Outcome,
    SagaCompensated,
    TransactionAborted,
    TransactionError,
)
from tests.integration.operating.console import audited, cli, die_prepared, report
from tests.support.secured import SecuredWorld
from tests.support.waiting import until
from txcoord.v1.operator_pb2 import AbortTransactionRequest
from txcoord.v1.participant_pb2 import Wait, Waits


@pytest.fixture
async def a(world):
    return await world.start(world.counter("a"))


async def test_status_is_quiet_when_all_is_well_and_fails_with_no_coordinator(world, a):
    status = await cli(world, "status")
    assert (status.exit_code, "1 of 1 attached" in status.stdout) == (0, True)
    assert "No transaction is open, in doubt" in (await cli(world, "list")).stdout
    assert (await cli(world, "list", "in-doubt")).stdout == "No transaction is in doubt.\n"
    assert await report(world, "participants", "list") == await report(world, "participants")
    await world.stop_daemon()
    assert (await cli(world, "status")).exit_code == 1


async def test_abort_asks_first_then_frees_the_locks_and_is_audited(world, client, a):
    with pytest.raises(TransactionAborted, match="operator aborted"):
        async with client.transaction(timeout=60) as transaction:
            await client.call("a", "set", value=1)
            assert transaction.id in (await cli(world, "list", "Open")).stdout
            assert "its caller" in (await cli(world, "show", transaction.id)).stdout
            for typed in ("n\n", ""):
                declined = await cli(world, "abort", transaction.id, typed=typed)
                assert (declined.exit_code, '"a" will be undone' in declined.stderr) == (1, True)
            assert transaction.id in world.core.transactions.open
            spelt = f" {transaction.id.upper()}\r"
            assert (await cli(world, "abort", spelt, typed="y\n")).exit_code == 0
    assert await client.call("a", "get") == 0
    assert (await report(world, "show", transaction.id))["abort_reason"] == "REQUESTED"
    assert (await cli(world, "abort", transaction.id)).exit_code == 0
    assert await audited(world) == [("abort", transaction.id)]


async def test_nothing_contradicts_a_commit(world, client, a):
    [transaction_id] = await die_prepared(world, client)
    for words in (["abort", transaction_id], ["resolve", transaction_id, "abort"]):
        refusal = await cli(world, *words, "--yes")
        assert (refusal.exit_code, "commit" in refusal.stderr) == (1, True)
    assert (await cli(world, "clear", transaction_id, "--yes")).exit_code == 1
    assert await audited(world) == []


async def test_abort_is_refused_once_the_commit_record_is_on_its_way(world, client, a):
    log, gate = world.daemon.engine.log, asyncio.Event()
    write = log.write

    async def held(batch):
        if batch.decisions:
            await gate.wait()
        await write(batch)

    log.write = held
    commit = asyncio.create_task(client.transact([Call("a", "set", {"value": 1})]))
    try:
        rows = await until(lambda: listed(world, "TRANSACTION_STATE_DECIDING"))
        transaction_id = rows[0]["transaction_id"]
        assert "the log" in (await cli(world, "show", transaction_id)).stdout
        refusal = await world.daemon.engine.epoch.command(
            commands.Command(AbortTransactionRequest(transaction_id=transaction_id))
        )
        assert "too late" in refusal.message
    finally:
        gate.set()
    await commit


async def listed(world, state):
    return [t for t in (await report(world, "list"))["transactions"] if t["state"] == state]


async def test_show_names_the_lock_and_its_holder_and_status_the_key(world, client, a):
    key = "hot\u202e[red]"
    go = asyncio.Event()

    async def wait():
        await go.wait()
        await client.transact([Call("a", "set", {"value": 2, "key": key})], operation_id="next")

    waiter = asyncio.create_task(wait())
    async with client.transaction() as holder:
        await client.call("a", "set", value=1, key=key)
        go.set()
        await until(lambda: world.core.deadlocks.reports)
        shown = (await cli(world, "show", "next")).stdout
        status = (await cli(world, "status")).stdout
    await waiter
    assert f"behind {holder.id}" in shown
    assert "hot" in status
    assert "\u202e" not in shown + status
    ended = await report(world, "show", "next")
    assert ended["state"] in ("TRANSACTION_STATE_COMMITTED", "TRANSACTION_STATE_CONFIRMING")


async def test_show_explains_ended_pruned_and_unknown_ids_and_bars_none(world, client, a):
    async with client.transaction() as committed:
        await client.call("a", "set", value=1)
    await world.settled()
    await world.start_daemon(retention_s=0.001)
    assert "Nothing is left to do" in (await cli(world, "show", committed.id)).stdout
    async with client.transaction() as pruned:
        await client.call("a", "set", value=2)

    async def is_pruned():
        return "retention is over" in (await cli(world, "show", pruned.id)).stdout

    await until(is_pruned)
    unborn = world.core.history.new_id()
    assert "not begun" in (await cli(world, "show", unborn)).stdout
    assert world.core.history.may_start(unborn)
    typo = await cli(world, "show", committed.id[:-1])
    assert (typo.exit_code, "No commit is on record" in typo.stderr) == (1, True)


async def test_only_an_admin_reads_an_error_that_may_quote_data(tmp_path):
    world = SecuredWorld(tmp_path)
    await world.start_daemon()
    try:
        monitor, client = await world.token("eye", "monitor"), await world.client_of("shop")
        with pytest.raises(ValueError, match="card"):
            async with client.transaction() as transaction:
                raise ValueError("card 4111\x1b[2J")
        await until(lambda: world.core.history.recent_abort(transaction.id))
        seen = (await cli(world, "show", transaction.id, token=monitor)).stdout
        assert ("APPLICATION_ERROR" in seen, "4111" in seen) == (True, False)
        assert "4111\\x1b" in (await cli(world, "show", transaction.id, token=world.admin)).stdout
    finally:
        await world.close()


async def test_a_retired_store_that_returns_is_quarantined_and_gets_the_true_decision(
    world, client
):
    await world.start_daemon(retention_s=0.001)
    await world.start(world.counter("a"))
    [transaction_id] = await die_prepared(world, client)
    assert (await cli(world, "participants", "retire", "a", "-y")).exit_code == 1
    assert (await cli(world, "participants", "retire", "b", "-y")).exit_code == 0
    with pytest.raises(TransactionError, match="retired"):
        await client.call("b", "get")
    await world.settled()
    await world.daemon.engine.log.prune(NEVER_MS - 1, 100)
    await world.start_daemon()
    b = await world.start(world.counter("b"), attached=False)
    await until(lambda: world.core.participants.records["b"].quarantined)
    assert "retired it" in (await cli(world, "status")).stdout
    accepted = await cli(world, "participants", "accept", "b", "-y")
    assert accepted.exit_code == 0
    assert "will become a heuristic outcome" in accepted.stderr and "roll" not in accepted.stderr
    await until(lambda: b.is_attached)
    assert await client.call("b", "get") == 7
    assert await client.outcome(transaction_id) is Outcome.COMMITTED


async def test_retirement_survives_a_restart_while_another_branch_is_unconfirmed(world, client):
    counters = await world.start(world.counter("a"), world.counter("b"))
    for counter in counters:
        counter.resource.commit = lambda _: asyncio.sleep(0, {})
        counter._runner._is_busy = lambda: False
    await client.transact([Call(name, "set", {"value": 7}) for name in "ab"])
    for counter in counters:
        await world.stop(counter)
    await until(lambda: not world.core.participants.attachments)
    await cli(world, "participants", "retire", "b", "-y")
    [transaction_id] = (await cli(world, "list", "heuristic", "--ids")).stdout.split()
    await cli(world, "clear", transaction_id, "-y")
    await world.start_daemon()
    await world.start(world.counter("a"))
    await world.settled()
    assert (await cli(world, "status")).exit_code == 0


async def test_with_the_log_lost_a_state_stores_evidence_decides(world, client, a):
    [transaction_id] = await die_prepared(world, client)
    await world.stop_daemon()
    shutil.rmtree(world.folder / "log")
    await world.start_daemon()
    await world.start(world.counter("b"), attached=False)
    await until(lambda: world.daemon.engine.gauges().quarantined == 2)
    assert "accept" in (await report(world, "show", transaction_id))["advice"]
    for name in "ab":
        assert (await cli(world, "participants", "accept", name, "-y")).exit_code == 0

    async def commands():
        return (await report(world, "show", transaction_id))["commands"]

    commit = f"txcoord resolve {transaction_id} commit"
    await until(lambda: world.core.participants.records["a"].applied_unlogged)
    assert await commands() == [commit]
    assert (await cli(world, "list", "in_doubt", "--ids")).stdout.split() == [transaction_id]
    assert "--force" in (await cli(world, "resolve", transaction_id, "abort", "-y")).stderr
    assert (await cli(world, *commit.split()[1:], "-y")).exit_code == 0
    assert await client.call("b", "get") == 7
    assert (await cli(world, "status")).exit_code == 0


async def test_replies_fit_a_message_however_much_is_wrong(world):
    core = world.core
    expected = set()
    for number in range(150):
        name = f"{number:0256}"
        member = core.participants.records[name] = ParticipantRecord(
            name, Registration(name, "store")
        )
        member.in_doubt = {f"{0:016x}-{n:012x}-{number:020x}": None for n in range(20)}
        expected |= member.in_doubt.keys()
        for n in range(600):
            core.confirmations.heuristics[Heuristic(f"{1:016x}-{n:012x}-{0:020x}", name, True)] = (
                None
            )
    assert len((await report(world, "participants"))["participants"]) == 150
    ids = (await cli(world, "list", "in-doubt", "--limit", 0, "--ids")).stdout.split()
    assert (len(ids), set(ids)) == (len(expected), expected)
    assert (await report(world, "list", "heuristic", "--limit", 7))["remaining"] == 593
    status = await report(world, "status")
    assert (len(status["concerns"]), status["concern_count"]) == (100, 450)


def test_contention_counts_each_wait_once_stays_bounded_and_fades():
    table = contention.Contention()
    hot = Waits(waits=[Wait(transaction_id=t, key="hot") for t in "xyz"])
    table.observe("a", hot, None, 0)
    table.observe("a", hot, hot, 0)
    for number in range(3 * contention.MAX_KEYS):
        table.observe("a", Waits(waits=[Wait(key=str(number))]), None, 1)
    assert table.top(1, 2) == [(("a", "hot"), 3)]
    assert len(table.top(10**6, 2)) <= contention.MAX_KEYS
    assert table.top(1, 3 * contention.GENERATION_S) == []


async def test_aborting_a_sagas_step_turns_the_saga_back_as_show_says(world, client):
    a = world.counter("a")

    @a.method()
    async def hang() -> None:
        await asyncio.Event().wait()

    await world.start(a)
    saga = await client.start_saga([Command("a", "hang", compensate=None)])
    [transaction_id] = await until(lambda: list(world.core.transactions.open))
    assert saga.id in (await report(world, "show", transaction_id))["advice"]
    assert (await cli(world, "abort", transaction_id, "-y")).exit_code == 0
    with pytest.raises(SagaCompensated):
        await saga.result(timeout=20)


@pytest.mark.parametrize("group", [(), ("sagas",), ("token",), ("participants",)])
async def test_help_gives_each_summary_whole(world, group):
    commands = (await cli(world, *group, "--help")).stdout.partition("Commands:")[2]
    assert commands and "..." not in commands
