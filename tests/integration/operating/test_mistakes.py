"""An operator in a hurry does things too soon, or to the wrong store."""

import shutil
import sys

import pytest

from coordinator.core import NEVER_MS
from participant_sdk import StateStore
from tests.integration.operating.console import audited, cli, die_prepared, report
from tests.support.waiting import until
from txcoord.v1.operator_pb2 import ParticipantStatus


@pytest.fixture
async def a(world):
    return await world.start(world.counter("a"))


async def start_and_accept(world, participant):
    await world.start(participant, attached=False)
    await until(lambda: participant._host.standing.quarantine)
    assert (await cli(world, "participants", "accept", participant.name, "-y")).exit_code == 0
    await until(lambda: participant.is_attached)
    return participant


async def lose_log(world):
    await world.stop_daemon()
    shutil.rmtree(world.folder / "log")
    await world.start_daemon()


async def test_a_store_that_was_replaced_by_mistake_still_gets_its_commit(world, client, a):
    await die_prepared(world, client)
    empty = await start_and_accept(world, world.counter("b", StateStore(world.folder / "empty")))
    await world.settled()
    await world.stop(empty)
    await world.daemon.engine.log.prune(NEVER_MS - 1, 100)
    await start_and_accept(world, world.counter("b"))
    assert await client.call("b", "get") == await client.call("a", "get") == 7


async def test_resolve_will_not_abort_before_every_participant_is_heard(world, client, a):
    [transaction_id] = await die_prepared(world, client)
    await lose_log(world)
    await start_and_accept(world, world.counter("b"))
    await until(lambda: a._host.standing.quarantine and world.daemon.engine.gauges().in_doubt)
    refusal = await cli(world, "resolve", transaction_id, "abort", "-y")
    assert (refusal.exit_code, 'accept "a"' in refusal.stderr) == (1, True)
    assert (await cli(world, "resolve", transaction_id, "abort", "-y", "--force")).exit_code == 0


async def test_an_empty_store_that_took_a_name_does_not_speak_for_the_real_one(world, client, a):
    [transaction_id] = await die_prepared(world, client)
    await world.stop(a)
    await lose_log(world)
    await world.start(world.counter("a", StateStore(world.folder / "empty")))
    real = await world.start(world.counter("a"), attached=False)
    await start_and_accept(world, world.counter("b"))
    await until(lambda: real._host.standing.quarantine and world.daemon.engine.gauges().in_doubt)
    assert (await report(world, "show", transaction_id))["commands"] == []


@pytest.mark.parametrize("command", ["accept", "retire"])
async def test_a_participant_that_changes_after_the_look_up_is_not_acted_on_unasked(
    world, a, monkeypatch, command
):
    await world.stop(a)
    wiped = await world.start(world.counter("a", StateStore(world.folder / "new")), attached=False)
    await until(lambda: wiped._host.standing.quarantine)
    await world.stop(wiped)
    await until(lambda: not world.core.participants.attachments)
    module = sys.modules["coordinator.cli.participants"]
    monkeypatch.setattr(module, "_find", lambda *_: ParticipantStatus(attachments=1))
    assert (await cli(world, "participants", command, "a")).exit_code == 1
    assert await audited(world) == []
