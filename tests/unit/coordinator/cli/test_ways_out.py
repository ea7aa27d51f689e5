"""Quarantine, lost history and heuristic outcomes, each with its way out on the command line."""

import asyncio
import json
import shutil

import pytest

from participant_sdk import Call, Outcome, TransactionAborted
from tests.integration.operating.console import cli
from tests.support.waiting import until


async def status(world, name="a"):
    listed = json.loads((await cli(world, "participants", "--json")).stdout)["participants"]
    return next((p for p in listed if p["name"] == name), {})


async def start_quarantined(world, cause, caplog):
    counter = await world.start(world.counter("a"), attached=False)
    await until(lambda: "txcoord participants accept a" in caplog.text)
    assert cause in (await status(world))["quarantine"]
    assert not counter.is_attached
    return counter


async def accept(world, counter):
    assert (await cli(world, "participants", "accept", "a", "--yes")).exit_code == 0
    await until(lambda: counter.is_attached)


async def write_and_stop(world, client, value):
    counter = await world.start(world.counter("a"))
    await client.call("a", "set", value=value)
    await world.settled()
    await world.stop(counter)


async def commit_but_stay_prepared(world, client):
    """Returns the id of a commit that "a", now stopped, has prepared and not applied."""
    counter = await world.start(world.counter("a"))
    counter.resource.commit = lambda _: asyncio.sleep(0, {})
    async with client.transaction() as transaction:
        await client.call("a", "set", value=7)
    await world.stop_daemon()
    await world.stop(counter)
    return transaction.id


def replace(folder, copy):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


async def test_a_wiped_store_takes_no_work_until_it_is_accepted(world, client, caplog):
    await write_and_stop(world, client, 1)
    shutil.rmtree(world.folder / "a")
    counter = await start_quarantined(world, "wiped volume", caplog)
    assert "quarantined" in (await cli(world, "participants")).stdout
    with pytest.raises(TransactionAborted, match="participants accept a"):
        await client.send(Call("a", "get"), timeout=0.2)
    await accept(world, counter)
    assert await client.call("a", "get") == 0


async def test_a_process_that_has_exited_can_be_accepted_through_a_restart(world, client, caplog):
    await write_and_stop(world, client, 1)
    shutil.rmtree(world.folder / "a")
    await world.stop(await start_quarantined(world, "wiped volume", caplog))
    await until(lambda: not world.core.participants.attachments)
    assert (await cli(world, "participants", "accept", "a", "--yes")).exit_code == 0
    await world.start_daemon()
    await world.start(world.counter("a"))
    assert await client.call("a", "get") == 0


async def test_an_older_copy_of_a_store_is_quarantined(world, client, caplog):
    await write_and_stop(world, client, 1)
    shutil.copytree(world.folder / "a", world.folder / "copy")
    await write_and_stop(world, client, 2)
    await world.start_daemon()
    replace(world.folder / "a", world.folder / "copy")
    await accept(world, await start_quarantined(world, "older copy", caplog))
    assert await client.call("a", "get") == 1


async def test_restarting_an_older_copy_again_and_again_does_not_catch_it_up(world, client, caplog):
    await write_and_stop(world, client, 1)
    shutil.copytree(world.folder / "a", world.folder / "copy")
    await write_and_stop(world, client, 2)
    replace(world.folder / "a", world.folder / "copy")
    for _ in range(12):
        caplog.clear()
        await world.stop(await start_quarantined(world, "older copy", caplog))


async def test_a_newcomer_with_a_taken_name_leaves_the_holder_alone(world, client):
    await world.start(world.counter("a"))
    async with client.transaction():
        await client.call("a", "add", amount=1)
        newcomer = world.counter("a", world.counter("elsewhere").resource)
        await world.start(newcomer, attached=False)
    refusal = await cli(world, "participants", "accept", "a", "--yes")
    assert (refusal.exit_code, "Stop it first" in refusal.stderr) == (1, True)
    assert await client.call("a", "get") == 1


async def test_dev_accepts_a_wiped_store_by_itself(world, client):
    await write_and_stop(world, client, 1)
    shutil.rmtree(world.folder / "a")
    await world.start_daemon(dev=True)
    await world.start(world.counter("a"))
    assert await client.call("a", "get") == 0


@pytest.mark.parametrize(("decision", "value"), [("commit", 7), ("abort", 0)])
@pytest.mark.parametrize("log", ["wiped", "restored", "restored in secret"])
async def test_lost_history_stays_in_doubt_until_resolved(
    world, client, caplog, log, decision, value
):
    await world.stop_daemon()
    shutil.copytree(world.folder / "log", world.folder / "copy")
    await world.start_daemon()
    transaction_id = await commit_but_stay_prepared(world, client)
    replace(world.folder / "log", world.folder / "copy")
    if log == "wiped":
        shutil.rmtree(world.folder / "log")
    await world.start_daemon(restored=log == "restored")
    counter = await start_quarantined(world, "wiped log" if log == "wiped" else "older", caplog)
    await accept(world, counter)

    assert await client.outcome(transaction_id) is Outcome.UNKNOWN
    await until(lambda: world.daemon.engine.gauges().in_doubt == 1)
    assert (await status(world))["in_doubt"] == [transaction_id]
    with pytest.raises(TransactionAborted):
        await client.send(Call("a", "get"), timeout=0.1)

    assert (await cli(world, "resolve", transaction_id, decision, "--yes")).exit_code == 0
    assert await client.call("a", "get") == value
    opposite = "abort" if decision == "commit" else "commit"
    assert (await cli(world, "resolve", transaction_id, opposite, "--yes")).exit_code == 1
    assert (await status(world))["in_doubt"] == []


async def test_a_declared_restore_presumes_nothing_in_the_open_epoch(world, client):
    async with client.transaction() as transaction:
        transaction.abort()
    await world.start_daemon(restored=True)
    assert await client.outcome(transaction.id) is Outcome.UNKNOWN


async def test_a_branch_that_vanished_is_heuristic_until_cleared(world, client, caplog):
    transaction_id = await commit_but_stay_prepared(world, client)
    shutil.rmtree(world.folder / "a")
    await world.start_daemon()
    await accept(world, await start_quarantined(world, "wiped volume", caplog))
    await world.settled()
    await world.start_daemon()
    assert (await status(world))["heuristic"] == [transaction_id]
    assert (await cli(world, "clear", transaction_id, "--yes")).exit_code == 0
    await world.start_daemon()
    assert (await status(world))["heuristic"] == []
