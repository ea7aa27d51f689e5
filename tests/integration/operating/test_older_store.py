"""An older copy of a store is told apart from what only looks like one, and nothing is guessed."""

import shutil

import pytest

from coordinator.core import NEVER_MS
from participant_sdk import Outcome, TransactionAborted
from tests.integration.operating.console import cli, die_prepared, report
from tests.support.waiting import until
from txcoord.v1.participant_pb2 import AttachRequest


async def prune(world):
    await world.settled()
    await world.daemon.engine.log.prune(NEVER_MS - 1, 100)


async def accept_a_copy_with_a_pruned_commit(world, client):
    await world.start(world.counter("a"))
    [transaction_id] = await die_prepared(world, client)
    shutil.copytree(world.folder / "b", world.folder / "copy")
    b = await world.start(world.counter("b"))
    await prune(world)
    await world.stop(b)
    shutil.rmtree(world.folder / "b")
    (world.folder / "copy").rename(world.folder / "b")
    b = await world.start(world.counter("b"), attached=False)
    await until(lambda: world.core.participants.records["b"].quarantined)
    assert (await cli(world, "participants", "accept", "b", "-y")).exit_code == 0
    await until(lambda: b.is_attached)
    return b, transaction_id


async def stays_in_doubt(world, b, transaction_id):
    def is_answered():
        attachments = world.core.participants.records["b"].attachments
        return not b._host.branches.table or any(a.in_doubt for a in attachments)

    await until(is_answered)
    assert (await cli(world, "list", "in-doubt", "--ids")).stdout.split() == [transaction_id]


@pytest.mark.parametrize(("decision", "restarts"), [("commit", False), ("abort", True)])
async def test_an_older_copy_s_branch_with_a_pruned_record_waits_for_an_operator(
    world, client, decision, restarts
):
    b, transaction_id = await accept_a_copy_with_a_pruned_commit(world, client)
    await stays_in_doubt(world, b, transaction_id)
    if restarts:
        await world.stop(b)
        await world.start_daemon()
        b = await world.start(world.counter("b"))
        await stays_in_doubt(world, b, transaction_id)
    shown = await report(world, "show", transaction_id)
    assert shown["state"] == "TRANSACTION_STATE_IN_DOUBT"
    assert "older copy" in shown["advice"]
    assert (await cli(world, "resolve", transaction_id, decision, "-y")).exit_code == 0
    assert await client.call("b", "get") == (7 if decision == "commit" else 0)
    await world.settled()
    assert (await cli(world, "status")).exit_code == 0


@pytest.mark.parametrize("was_accepted", [False, True])
async def test_a_long_absent_participant_s_aborted_branch_ends_by_itself(
    world, client, was_accepted
):
    if was_accepted:
        b, transaction_id = await accept_a_copy_with_a_pruned_commit(world, client)
        assert (await cli(world, "resolve", transaction_id, "abort", "-y")).exit_code == 0
        await world.settled()
    else:
        _, b = await world.start(world.counter("a"), world.counter("b"))
    b._host.branches.on_abort = lambda *_: None
    b._runner._is_busy = lambda: False
    core, caller = world.core, await world.client()
    core.attaching.handlers["vote"] = lambda _, vote: core.operator.abort(vote.transaction_id, bool)
    with pytest.raises(TransactionAborted) as caught:
        await caller.call("b", "set", value=9)
    core.attaching.handlers["vote"] = core.voting.on_vote
    assert b._host.branches.table
    await world.stop(b)
    await caller.call("a", "set", value=1)
    await prune(world)
    await world.start_daemon()
    assert await client.outcome(caught.value.transaction_id) is Outcome.UNKNOWN
    assert (await cli(world, "resolve", caught.value.transaction_id, "commit", "-y")).exit_code == 1
    await world.start(world.counter("b"))
    assert await client.call("b", "get") == 0


async def test_a_hello_that_its_sender_s_next_one_overtook_raises_no_alarm(world, client):
    await world.start(world.counter("a"))
    [attachment] = world.core.participants.records["a"].attachments
    await client.call("a", "set", value=1)
    await world.settled()
    late = AttachRequest(messages=[{"hello": attachment.hello}], position=attachment.position)
    world.core.on_participant_batch(10**6, late)
    assert not world.core.effects.out.notices
    assert not world.core.gauges().quarantined
    assert await client.call("a", "get") == 1
    assert attachment.accepted
