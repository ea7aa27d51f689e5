"""Things change while an operator reads a prompt, and programs call the service with no prompt."""

import asyncio
import shutil
import sys

import grpc
import pytest

from coordinator.core import Heuristic
from participant_sdk import StateStore, TransactionError
from tests.integration.operating.console import audited, cli, die_prepared, report
from tests.integration.operating.test_mistakes import lose_log, start_and_accept
from tests.integration.sagas.desk import HANG, Desk
from tests.support.secured import SecuredWorld
from tests.support.waiting import until
from txcoord.v1 import operator_pb2, operator_pb2_grpc


@pytest.fixture
def at_prompt(monkeypatch):
    """Has the operator agree only after `happening()` has run."""

    def arrange(module, happening):
        loop = asyncio.get_running_loop()

        def confirm(*_):
            asyncio.run_coroutine_threadsafe(happening(), loop).result(20)

        monkeypatch.setattr(sys.modules[f"coordinator.cli.{module}"], "confirm", confirm)

    return arrange


@pytest.fixture
async def half_applied(world, client):
    """In doubt at "b", in a new log that has not heard of "a", which applied it."""
    a = await world.start(world.counter("a"))
    [transaction_id] = await die_prepared(world, client)
    await world.stop(a)
    await lose_log(world)
    await start_and_accept(world, world.counter("b"))
    await until(lambda: world.core.gauges().in_doubt)
    return transaction_id


async def hear_from_a(world):
    await start_and_accept(world, world.counter("a"))
    await until(lambda: world.core.participants.records["a"].applied_unlogged)


async def resolve_directly(world, **fields):
    async with grpc.aio.insecure_channel(world.address) as channel:
        await operator_pb2_grpc.OperatorStub(channel).Resolve(operator_pb2.ResolveRequest(**fields))


@pytest.mark.parametrize(("flags", "answer"), [([], "--force"), (["--force"], "has changed")])
async def test_an_abort_is_refused_if_evidence_of_a_commit_came_during_the_prompt(
    world, client, half_applied, at_prompt, flags, answer
):
    at_prompt("resolve", lambda: hear_from_a(world))
    refusal = await cli(world, "resolve", half_applied, "abort", *flags)
    assert (refusal.exit_code, answer in refusal.stderr) == (1, True)
    assert ("resolve", half_applied) not in await audited(world)
    await resolve_directly(world, transaction_id=half_applied, commit=True)
    assert await client.call("a", "get") == await client.call("b", "get") == 7


async def test_a_program_needs_force_to_abort_what_was_applied(world, client, half_applied):
    await hear_from_a(world)
    with pytest.raises(grpc.aio.AioRpcError, match="applied it"):
        await resolve_directly(world, transaction_id=half_applied)
    await resolve_directly(world, transaction_id=half_applied, force=True)
    assert await client.call("b", "get") == 0
    assert (await report(world, "audit"))["records"][0]["detail"] == "abort, forced"


async def test_a_participant_is_not_heard_until_its_evidence_has_come(world, half_applied):
    handlers, held = world.core.attaching.handlers, []
    handlers["acknowledge"] = lambda *message: held.append(message)
    await start_and_accept(world, world.counter("a"))
    await until(lambda: held)
    with pytest.raises(grpc.aio.AioRpcError, match="may have applied it"):
        await resolve_directly(world, transaction_id=half_applied)


async def test_accept_refuses_a_store_that_came_during_the_prompt(world, at_prompt):
    async def ask_for_the_name(folder):
        store = StateStore(world.folder / folder)
        stranger = await world.start(world.counter("a", store), attached=False)
        await until(lambda: stranger._host.standing.quarantine)
        await world.stop(stranger)
        await until(lambda: not world.core.participants.attachments)

    await world.stop(await world.start(world.counter("a")))
    await ask_for_the_name("intended")
    at_prompt("participants", lambda: ask_for_the_name("other"))
    refusal = await cli(world, "participants", "accept", "a")
    assert (refusal.exit_code, "has changed" in refusal.stderr) == (1, True)
    assert await audited(world) == []


async def test_retire_refuses_to_give_up_commits_that_came_during_the_prompt(
    world, client, at_prompt
):
    async def leave_a_commit():
        await die_prepared(world, client)
        await until(lambda: not world.core.participants.records["b"].attachments)

    _, b = await world.start(world.counter("a"), world.counter("b"))
    await world.stop(b)
    await until(lambda: not world.core.participants.records["b"].attachments)
    at_prompt("participants", leave_a_commit)
    refusal = await cli(world, "participants", "retire", "b")
    assert (refusal.exit_code, "has changed" in refusal.stderr) == (1, True)
    assert not world.core.confirmations.heuristics


async def test_clear_keeps_an_outcome_that_came_during_the_prompt(world, half_applied, at_prompt):
    async def vanish(name):
        heuristic = Heuristic(half_applied, name, committed=True)
        world.daemon.engine.epoch.step(world.core.confirmations.add_heuristic, heuristic)

    await vanish("a")
    at_prompt("resolve", lambda: vanish("b"))
    refusal = await cli(world, "clear", half_applied)
    assert (refusal.exit_code, "has changed" in refusal.stderr) == (1, True)
    assert len(world.core.confirmations.heuristics) == 2


async def test_a_commit_needs_force_where_a_branch_was_rolled_back(world, half_applied):
    heuristic = Heuristic(half_applied, "c", committed=False, left_behind="MyISAM")
    world.daemon.engine.epoch.step(world.core.confirmations.add_heuristic, heuristic)
    with pytest.raises(grpc.aio.AioRpcError, match="rolled its branch back"):
        await resolve_directly(world, transaction_id=half_applied, commit=True)


async def test_cancel_leaves_a_saga_that_moved_on_during_the_prompt(world, client, at_prompt):
    async def move_on():
        await world.start(desk.participant)
        await until(lambda: desk.seen("do b"))

    desk = Desk(world, "desk")
    desk.script["do b"] = [HANG]
    await world.stop(await world.start(desk.participant))
    saga = await client.start_saga([desk.step("a"), desk.step("b", timeout=600)])
    at_prompt("sagas", move_on)
    refusal = await cli(world, "sagas", "cancel", saga.id)
    assert (refusal.exit_code, "moved on" in refusal.stderr) == (1, True)
    at_prompt("sagas", lambda: asyncio.sleep(0))
    assert (await cli(world, "sagas", "cancel", saga.id)).exit_code == 0


async def test_resume_leaves_sagas_that_were_paused_during_the_prompt(world, client, at_prompt):
    desk = Desk(world, "desk")
    await world.stop(await world.start(desk.participant))
    await client.start_saga([desk.step("a")])
    at_prompt("sagas", lambda: world.start_daemon(restored=True))
    refusal = await cli(world, "sagas", "resume", "--all")
    assert (refusal.exit_code, "has changed to 1" in refusal.stderr) == (1, True)


async def test_a_participant_that_is_newer_than_the_backup_shows_and_bars_an_abort(tmp_path):
    world = SecuredWorld(tmp_path)
    try:
        await world.start_daemon()
        client = await world.client_of("app")
        await world.token("b", "participant")
        await world.stop(await world.start(world.counter("b")))
        await world.stop_daemon()
        shutil.copytree(tmp_path / "log", tmp_path / "backup")
        await world.start_daemon()
        a = await world.start(await world.counter_of("a"))
        [transaction_id] = await die_prepared(world, client)
        await world.stop(a)
        await world.stop_daemon()
        shutil.rmtree(tmp_path / "log")
        shutil.copytree(tmp_path / "backup", tmp_path / "log")
        await world.start_daemon(restored=True)

        async def run(*words):
            return await cli(world, *words, token=world.admin)

        b = await world.start(world.counter("b"), attached=False)
        await until(lambda: b._host.standing.quarantine)
        await run("participants", "accept", "b", "-y")
        await until(lambda: b.is_attached and world.core.gauges().in_doubt)
        # Even before it has tried to attach.
        assert "--force" in (await run("resolve", transaction_id, "abort", "-y")).stderr
        with pytest.raises(TransactionError):
            await world.start(world.counter("a"))
        status = (await run("status")).stdout
        assert f'calls itself "a", with token {world.tokens["a"].split("_")[1]}' in status
        request = operator_pb2.ResolveRequest(transaction_id=transaction_id)
        with pytest.raises(grpc.aio.AioRpcError, match="refused for its token"):
            await world.ask(world.admin, "Operator.Resolve", request)

        a = await world.start(await world.counter_of("a"), attached=False)
        await until(lambda: a._host.standing.quarantine)
        assert "calls itself" not in (await run("status")).stdout
    finally:
        await world.close()


async def test_strangers_fill_one_line_of_the_status_and_hide_nobody(world):
    note = world.core.turned_away.note
    for number in range(1000):
        note(f"192.0.2.1:{number}", f'\x1b[2J"; run this\n{number}' + "x" * 5000, "")
    note("192.0.2.2:1", "stock", "0123456789ab")
    for number in range(1000):
        note(f"[2001:db8::{number:x}]:1", "x", "")
    [concern] = (await report(world, "status"))["concerns"]
    text = concern["text"]
    assert '192.0.2.2 that calls itself "stock"' in text
    assert text.isprintable() and len(text) < 1500
    assert len(world.core.turned_away.lately()) == 64
