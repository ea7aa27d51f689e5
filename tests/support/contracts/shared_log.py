"""What a SharedLog must do besides what every log does."""

import pytest

from coordinator.core import Entry, EpochRecord, Listing, LogWrite, Registration
from coordinator.log.shared import Deposed
from tests.support.contracts.log import FIRST, LOG_ID, SECOND, THIRD, LogContract, decision
from tests.support.waiting import until


async def take_over(log, seen, epoch_id):
    return await log.take_over(seen, epoch_id, LOG_ID, holder="é:1", duration_s=1.5)


class SharedLogContract(LogContract):
    @pytest.fixture
    async def rival(self, log, new_log):
        rival = new_log()
        yield rival
        await rival.close()

    async def test_watching_shows_the_lease_and_disturbs_nobody(self, log, rival):
        before = await rival.watch("token")
        await log.write()
        after = await rival.watch("token")
        assert (before.epoch_id, before.position, after.position) == (FIRST, 0, 1)
        assert after.is_held and not after.has_moved

    async def test_closing_gives_up_the_lease(self, log, rival):
        await log.log.close()

        async def is_free():
            return not (await rival.watch("token")).is_held

        await until(is_free)

    async def test_a_takeover_names_its_holder_and_carries_the_elapsed_time(self, log, rival):
        await log.write(elapsed_ms=77)
        recovered = await take_over(rival, await rival.watch("token"), SECOND)
        assert (recovered.elapsed_ms, recovered.is_shared) == (77, True)
        assert [(e.position, e.whole) for e in recovered.epochs] == [(1, True), (0, True)]
        lease = await log.log.watch("token")
        assert (lease.epoch_id, lease.holder, lease.duration_s) == (SECOND, "é:1", 1.5)

    async def test_a_lease_that_was_renewed_or_taken_since_is_not_taken(self, log, rival):
        seen = await rival.watch("token")
        await log.write()
        with pytest.raises(Deposed):
            await take_over(rival, seen, THIRD)
        await log.open(SECOND)
        with pytest.raises(Deposed):
            await take_over(rival, seen, THIRD)
        await log.write()

    async def test_epochs_that_never_wrote_are_counted_until_one_does(self, log, rival):
        await log.open(SECOND)
        await log.open(THIRD)
        assert (await rival.watch("token")).false_starts == 2
        await log.write()
        await log.open("d" * 16)
        assert (await rival.watch("token")).false_starts == 0

    async def test_a_deposed_epoch_can_neither_write_nor_look_up_nor_prune(self, log, rival):
        old, entry = decision(1, expires_ms=1), Entry("a", "kind", expires_ms=1)
        await log.put(entry, decisions=[old])
        await take_over(rival, await rival.watch("token"), SECOND)
        late = LogWrite(2, 9, [decision(2)], [], [Registration("a", "s")], [], [], [FIRST])
        late.pruned_epochs.append(FIRST)
        late.entries["b"] = Entry("b", "kind")
        for attempt in (
            log.log.write(late),
            log.log.find([old.transaction_id], []),
            log.log.find_entries(["a"]),
            log.log.list_entries(Listing("kind", "~", 1)),
        ):
            with pytest.raises(Deposed):
                await attempt
        assert await log.log.prune(5, 10) == 0
        recovered = await log.open(THIRD)
        assert recovered.unconfirmed == recovered.registrations == recovered.entries == []
        assert (recovered.elapsed_ms, recovered.epochs[0]) == (0, EpochRecord(FIRST, 1))
        assert (await log.present(old), await log.log.find_entries(["a"])) == ([old], [entry])

    async def test_a_watcher_follows_the_entries_of_one_kind(self, log, rival):
        first, second = Entry("a", "token", "1"), Entry("b", "token", "2")
        for written, expected in (
            ([first, Entry("c", "other")], {first}),
            ([second], {first, second}),
            ([Entry("a", "revoked")], {second}),
            ([Entry("b", "revoked")], set()),
        ):
            await log.put(*written)
            assert set((await rival.watch("token")).entries) == expected
