"""The core's side of early release, fed with votes by hand."""

from itertools import pairwise

import pytest

from tests.integration.properties.rig import Rig, hello
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire.failures import reasons

CLIENT, BANK, OTHER = 1, 2, 3


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.attach(BANK, hello("bank"))
        await rig.attach(OTHER, hello("other"))
        yield rig


def begin(rig, name="bank", **fields):
    call = {"participant": name, "method": "join"}
    rig.request(CLIENT, wire.Request(transact={"calls": [call], **fields}))
    return rig.inboxes[BANK if name == "bank" else OTHER].pop().invoke.transaction_id


def vote(rig, transaction_id, ballot=attach.BALLOT_PREPARED, **fields):
    fields |= {"transaction_id": transaction_id, "ballot": ballot, "calls": 1}
    rig.send(BANK, attach.FromParticipant(vote={"results_json": ["1"], **fields}))


@pytest.mark.parametrize("commits", [True, False])
async def test_a_long_chain_ends_with_its_leader_in_one_step(rig, commits):
    # A check walks every transaction.
    rig.checks_each_step = False
    chain = [begin(rig) for _ in range(2000)]
    for leader, follower in pairwise(chain):
        vote(rig, follower, uses=[leader])
    rig.checks_each_step = True
    assert rig.core.take_write() is None
    vote(rig, chain[0], attach.BALLOT_PREPARED if commits else attach.BALLOT_NO)
    if commits:
        assert [d.transaction_id for d in rig.core.take_write().decisions] == chain
    else:
        told = [reply.failure.reason for reply in rig.replies[CLIENT]]
        assert told[1:] == [reasons.REASON_CASCADE] * 1999


async def test_a_leader_that_is_no_longer_remembered_counts_as_aborted(rig):
    vote(rig, begin(rig), uses=[rig.core.history.new_id()])
    assert rig.replies[CLIENT].pop().failure.reason == reasons.REASON_CASCADE


@pytest.mark.parametrize("named", ["itself", "younger", "elsewhere", "in two rounds", "nonsense"])
async def test_a_vote_may_name_only_earlier_one_shots_at_its_own_participant(rig, named):
    others = {
        "elsewhere": begin(rig, "other"),
        "in two rounds": begin(rig, separate_prepare=True),
        "itself": begin(rig),
        "younger": begin(rig),
        "nonsense": "x" * 5000,
    }
    vote(rig, others["itself"], follows=[others[named]])
    assert rig.hung_up == {BANK}
    assert list(rig.core.transactions.open) == [others["elsewhere"]]
