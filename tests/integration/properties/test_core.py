"""Senseless peers cannot stop the core, leak its tables, or harm an honest transaction."""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from coordinator.core.base.settings import MAX_ATTACHMENTS_PER_NAME, MAX_HEURISTICS
from tests.integration.properties import examples
from tests.integration.properties.nonsense import unknown_field
from tests.integration.properties.rig import Obedient, Rig, hello
from tests.integration.properties.unruly import Honest, Unruly
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1.participant_pb2 import FromParticipant

STEPS = 300
# A run that never gets this far into the core would prove little.
MUST_BE_SEEN = {
    *("begin", "call", "commit", "abort", "transact", "get_outcome", "issue_ticket"),
    *("welcome", "quarantine", "invoke", "prepare", "decide", "forget", "joined", "hung up"),
    *("start_saga", "get_saga", "check"),
    *("INVALID_REQUEST", "ORPHAN_CALL", "PARTICIPANT_UNAVAILABLE", "TRANSACTION_TIMEOUT"),
    *("OUTCOME_UNKNOWN", "OPERATION_ID_CONFLICT", "ALREADY_COMMITTED", "DEADLOCK"),
}


async def run(folder, seed):
    random = Random(seed)
    async with Rig(folder, seed, dev=random.random() < 0.2) as rig:
        honest = Honest(rig)
        unruly = Unruly(rig, random, honest)
        for _ in range(STEPS):
            unruly.act()
            if random.random() < 0.1:
                honest.ask()
                honest.react()
            if random.random() < 0.15:
                await rig.use_log(meanwhile=unruly.act)
                honest.react()
        commits = honest.commits
        while honest.commits == commits:
            honest.ask()
            await settle(rig, honest.react)
        for peer in list(unruly.participants):
            unruly.drop(peer)
        await heal(rig, honest)
        rig.check_nothing_is_left()
    async with rig:
        assert not rig.core.confirmations.pending
    return unruly.seen


async def settle(rig, react):
    react()
    while await rig.use_log():
        react()


async def heal(rig, honest):
    """Lets everything time out, and brings back each store to acknowledge what it owes."""
    await settle(rig, honest.react)
    # Or sagas would go on starting transactions.
    rig.step(rig.core.drain)
    rig.pass_time(25 * 3600)
    await settle(rig, honest.react)
    for peer, member in enumerate(list(rig.core.participants.records.values()), 1_000_000):
        if member.registration and not member.attachments:
            rig.send(peer, hello(member.name, member.registration.store_id), position=2**62)
            for answer in filter(None, map(Obedient().answer, list(rig.inboxes[peer]))):
                rig.send(peer, answer)
    rig.pass_time(1)
    await settle(rig, honest.react)


def test_senseless_peers_harm_nobody_else(tmp_path):
    seen = Counter()

    @examples(50)
    @given(st.integers(0, 2**32))
    def check(seed):
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            seen.update(asyncio.run(run(Path(folder), seed)))

    check()
    assert not MUST_BE_SEEN - set(seen)


async def test_unknown_fields_in_a_context_cannot_overflow_a_participants_stream(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.attach(2, hello("bank"))
        begin = wire.Request()
        begin.begin.options.context.MergeFromString(unknown_field(3_900_000))
        rig.request(1, begin)
        call = {"participant": "bank", "method": "join", "arguments_json": f'"{"x" * 900_000}"'}
        transaction_id = rig.replies[1].pop().begin.transaction_id
        rig.request(1, wire.Request(call={"transaction_id": transaction_id, **call}))
        assert 900_000 < rig.inboxes[2].pop().invoke.ByteSize() < 901_000


async def test_hello_with_a_made_up_branch_is_refused_before_it_has_any_effect(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.attach(1, hello("bank"))
        made_up = [f"{rig.core.history.epoch.epoch_id}-{'f' * 12}-{'0' * 20}"]
        rig.send(2, hello("bank", prepared=made_up))
        # Left in quarantine, it would fail inside an operator's `accept`.
        rig.send(3, hello("bank", "stranger", prepared=made_up))
        assert rig.hung_up == {2, 3}


async def test_strangers_with_its_name_cannot_lock_out_the_holder(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.attach(1, hello("bank"))
        rig.step(rig.core.on_participant_gone, 1)
        for peer in range(10, 10 + MAX_ATTACHMENTS_PER_NAME + 1):
            rig.send(peer, hello("bank", "stranger"))
        rig.send(2, hello("bank"))
        assert rig.inboxes[2].pop().HasField("welcome")
        assert len(rig.hung_up) == 1


async def test_made_up_evidence_cannot_grow_the_heuristic_table_without_bound(tmp_path):
    async with Rig(tmp_path) as rig:
        old_ids = [rig.core.history.new_id() for _ in range(MAX_HEURISTICS + 5)]
    async with rig:
        rig.send(1, hello("bank"), FromParticipant(acknowledge={"transaction_ids": old_ids}))
        await settle(rig, lambda: None)
        forgotten = [t for message in rig.inboxes[1] for t in message.forget.transaction_ids]
        assert len(rig.core.confirmations.heuristics) == len(forgotten) == MAX_HEURISTICS


async def test_a_hello_that_a_newer_stream_overtook_raises_no_alarm(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.attach(1, hello("bank", rereads=True), position=8)
        rig.send(2, hello("bank", rereads=True), position=3)
        rig.send(3, hello("bank", rereads=True, known_position=3), position=3)
        assert rig.hung_up == {2, 3}
        assert not rig.core.gauges().quarantined
        # An older copy stays behind when it reads its position again.
        known = rig.inboxes[2].pop().goodbye.position
        rig.send(4, hello("bank", rereads=True, known_position=known), position=3)
        assert rig.inboxes[4].pop().HasField("quarantine")
