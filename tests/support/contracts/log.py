"""What every DecisionLog must do. Subclass `LogContract` as `Test...`, and give it `new_log`."""

import contextlib
import itertools

import pytest

from coordinator.core import (
    NEVER_MS,
    Decision,
    Entry,
    EpochRecord,
    Heuristic,
    Listing,
    LogWrite,
    Registration,
)
from coordinator.log import LogUnusable

FIRST, SECOND, THIRD = (f"{number:016x}" for number in (0xC, 0xA, 0xB))
LOG_ID = "1" * 16
HARD_TEXT = "a'b\"c\\ %s $1 ; -- é 😀"


def transaction_id(stamp_ms, epoch_id=FIRST):
    return f"{epoch_id}-{stamp_ms:012x}-{'f' * 20}"


def decision(stamp_ms, epoch_id=FIRST, **fields):
    fields = {"participants": ["a", "b"], "results_json": ["1"]} | fields
    return Decision(transaction_id(stamp_ms, epoch_id), **fields)


class OpenLog:
    """A log in its current epoch, which numbers its writes as the core does."""

    def __init__(self, log):
        self.log = log

    async def open(self, epoch_id, **options):
        await self.log.close()
        self._positions = itertools.count(1)
        return await self.log.open(epoch_id, LOG_ID if epoch_id == FIRST else "2" * 16, **options)

    async def write(self, **fields):
        await self.log.write(LogWrite(position=next(self._positions), **fields))

    async def put(self, *entries, **fields):
        await self.write(entries={entry.key: entry for entry in entries}, **fields)

    async def present(self, *decisions):
        findings = await self.log.find([d.transaction_id for d in decisions], [])
        return [d for d in decisions if d.transaction_id in findings.by_transaction]

    async def watermark_ms(self, epoch_id=FIRST):
        findings = await self.log.find([transaction_id(0, epoch_id)], [])
        return findings.watermarks_ms.get(epoch_id, 0)


class LogContract:
    @pytest.fixture
    def new_log(self):
        """A function that makes another unopened log on the same storage, which starts empty."""
        raise NotImplementedError

    @pytest.fixture
    async def log(self, new_log):
        log = OpenLog(new_log())
        try:
            log.recovered = await log.open(FIRST)
            yield log
        finally:
            await log.log.close()

    async def test_an_empty_log_takes_its_identity_and_keeps_it(self, log):
        first = log.recovered
        assert (first.log_id, first.elapsed_ms, first.epochs) == (LOG_ID, 0, [EpochRecord(FIRST)])
        assert first.unconfirmed == first.registrations == first.heuristics == []
        assert (await log.open(SECOND)).log_id == LOG_ID

    async def test_epochs_come_back_oldest_first_with_their_positions(self, log):
        await log.write(elapsed_ms=5)
        await log.write(elapsed_ms=1 << 40)
        await log.open(SECOND)
        recovered = await log.open(THIRD)
        assert recovered.epochs == [EpochRecord(FIRST, 2), EpochRecord(SECOND), EpochRecord(THIRD)]
        assert recovered.elapsed_ms == 1 << 40

    async def test_a_restore_marks_only_the_epoch_that_was_newest(self, log):
        await log.open(SECOND)
        recovered = await log.open(THIRD, restored=True)
        assert [epoch.whole for epoch in recovered.epochs] == [True, False, True]

    async def test_an_epoch_marked_incomplete_stays_so(self, log):
        await log.open(SECOND)
        await log.write(incomplete_epochs=[FIRST])
        assert [epoch.whole for epoch in (await log.open(THIRD)).epochs] == [False, True, True]

    async def test_a_pruned_epoch_is_not_read_again_and_its_decisions_stay(self, log):
        waiting, finished = decision(1), decision(2, expires_ms=5)
        await log.write(decisions=[waiting, finished])
        await log.open(SECOND)
        await log.write(incomplete_epochs=[FIRST], pruned_epochs=[FIRST])
        recovered = await log.open(THIRD)
        assert recovered.epochs == [EpochRecord(SECOND, 1), EpochRecord(THIRD)]
        assert recovered.unconfirmed == [waiting]
        assert await log.log.prune(5, 10) == 1
        assert await log.present(waiting, finished) == [waiting]

    async def test_a_pruned_epoch_leaves_the_watermarks_of_others_alone(self, log):
        await log.write(decisions=[decision(10, expires_ms=1), decision(20, expires_ms=2)])
        await log.log.prune(1, 10)
        await log.open(SECOND)
        await log.write(pruned_epochs=[FIRST])
        assert await log.log.prune(2, 10) == 1
        assert await log.watermark_ms(SECOND) == 0

    async def test_a_decision_is_found_by_either_id_exactly_as_written(self, log):
        results = ['{"b": 1.10, "a": 123456789012345678901234567890}', '"\\u0000 é"']
        written = decision(
            1, participants=[HARD_TEXT], results_json=results, operation_id=HARD_TEXT
        )
        written.fingerprint, written.identity = "abc", HARD_TEXT
        await log.write(decisions=[written, decision(2)])
        for epoch_id in (SECOND, THIRD):
            wanted = [written.transaction_id, written.transaction_id, transaction_id(3)]
            findings = await log.log.find(wanted, [HARD_TEXT, "absent"])
            assert findings.by_transaction == {written.transaction_id: written}
            assert findings.by_operation == {HARD_TEXT: written}
            await log.open(epoch_id)

    async def test_operation_ids_that_look_alike_are_distinct(self, log):
        names = ["order", "Order", "order ", "7", "07", "7.0", "null"]
        decisions = [decision(n, operation_id=name) for n, name in enumerate(names)]
        await log.write(decisions=decisions)
        for each in decisions:
            findings = await log.log.find([], [each.operation_id])
            assert findings.by_operation == {each.operation_id: each}

    async def test_an_operators_abort_is_kept_as_an_abort(self, log):
        abort = decision(1, participants=[], expires_ms=NEVER_MS, committed=False)
        await log.write(decisions=[abort])
        assert await log.log.prune(NEVER_MS - 1, 10) == 0
        findings = await log.log.find([abort.transaction_id], [])
        assert findings.by_transaction[abort.transaction_id].committed is False

    async def test_only_unconfirmed_decisions_are_recovered(self, log):
        waiting, confirmed, at_once = decision(1), decision(2), decision(3)
        await log.write(decisions=[waiting, confirmed, decision(4, expires_ms=9)])
        await log.write(
            decisions=[at_once],
            confirmed=[(confirmed.transaction_id, 9), (at_once.transaction_id, 9)],
        )
        assert (await log.open(SECOND)).unconfirmed == [waiting]
        assert await log.present(confirmed, at_once) == [confirmed, at_once]

    async def test_a_later_epoch_confirms_an_earlier_ones_decision(self, log):
        await log.write(decisions=[decision(1)])
        await log.open(SECOND)
        await log.write(confirmed=[(transaction_id(1), 9)])
        assert (await log.open(THIRD)).unconfirmed == []

    async def test_the_last_registration_of_a_name_holds(self, log):
        last, other = Registration(HARD_TEXT, "new", 1 << 62, "mark"), Registration("b", "store")
        await log.write(registrations=[Registration(HARD_TEXT, "old", 1), other])
        await log.write(registrations=[last])
        registrations = (await log.open(SECOND)).registrations
        assert sorted(registrations, key=lambda r: r.name) == [last, other]

    async def test_heuristics_stay_until_they_are_cleared(self, log):
        kept = Heuristic(transaction_id(1), "a", True)
        cleared = [Heuristic(transaction_id(2), name, False) for name in "ab"]
        await log.write(heuristics=[kept, *cleared])
        await log.write(heuristics=[kept])
        assert len((await log.open(SECOND)).heuristics) == 3
        await log.write(cleared_heuristics=[transaction_id(2)])
        assert (await log.open(THIRD)).heuristics == [kept]

    @pytest.mark.parametrize(
        "clash", [decision(1), decision(3, operation_id="order")], ids=["id", "operation id"]
    )
    async def test_a_second_decision_for_an_id_fails_the_whole_write(self, log, clash):
        first = decision(1, operation_id="order")
        await log.write(elapsed_ms=1, decisions=[first])
        with pytest.raises(Exception):  # noqa: B017 - each log has errors of its own
            await log.write(
                elapsed_ms=2, decisions=[decision(2), clash], registrations=[Registration("a", "s")]
            )
        recovered = await log.open(SECOND)
        assert (recovered.unconfirmed, recovered.registrations) == ([first], [])
        assert (recovered.elapsed_ms, recovered.epochs[0].position) == (1, 1)

    async def test_an_unconfirmed_decision_is_never_pruned(self, log):
        stuck = decision(1)
        await log.write(decisions=[stuck, decision(2, expires_ms=10)])
        assert await log.log.prune(1 << 50, 10) == 1
        assert await log.present(stuck, decision(2)) == [stuck]

    async def test_pruning_waits_for_the_expiry_and_raises_the_watermark(self, log):
        old, new = decision(70, operation_id="order"), decision(80, expires_ms=200)
        await log.write(decisions=[old, new], confirmed=[(old.transaction_id, 100)])
        assert (await log.log.prune(99, 10), await log.watermark_ms()) == (0, 0)
        assert await log.log.prune(100, 10) == 1
        await log.open(SECOND)
        assert await log.present(old, new) == [new]
        assert 70 < await log.watermark_ms() <= 80
        assert await log.watermark_ms(SECOND) == 0

    async def test_a_watermark_never_falls_and_belongs_to_one_epoch(self, log):
        await log.write(decisions=[decision(90, expires_ms=1), decision(50, expires_ms=2)])
        await log.open(SECOND)
        await log.write(decisions=[decision(20, SECOND, expires_ms=2)])
        assert [await log.log.prune(elapsed_ms, 10) for elapsed_ms in (1, 2)] == [1, 2]
        assert (await log.watermark_ms(), await log.watermark_ms(SECOND)) == (91, 21)

    async def test_pruning_keeps_to_its_limit(self, log):
        await log.write(decisions=[decision(n, expires_ms=1) for n in range(2500)])
        assert [await log.log.prune(1, 2000) for _ in range(3)] == [2000, 500, 0]

    async def test_a_pruned_operation_id_is_free_again(self, log):
        await log.write(decisions=[decision(1, operation_id="order", expires_ms=1)])
        await log.log.prune(1, 10)
        again = decision(2, operation_id="order")
        await log.write(decisions=[again])
        assert (await log.log.find([], ["order"])).by_operation == {"order": again}

    async def test_an_entry_is_found_by_key_or_alias_and_comes_back_once(self, log):
        body = f'{{"text": "\\u0000 {HARD_TEXT}",  "number": 1.10}}'
        named, plain = Entry("a", "kind", body, NEVER_MS, HARD_TEXT), Entry("b", "kind", "[1]")
        await log.put(named, plain)
        assert await log.log.find_entries([HARD_TEXT]) == [named]
        assert await log.log.find_entries(["a", HARD_TEXT, "a", "absent"]) == [named]
        assert await log.log.find_entries(["b"]) == [plain]

    async def test_entries_of_any_size_that_come_to_expire_are_read_back_exactly(self, log):
        sizes = (0, 20, 100, 10_000)
        await log.put(*(Entry(f"k{n}", "open", "old", alias=f"{HARD_TEXT} {n}") for n in sizes))
        done = [Entry(f"k{n}", "done", HARD_TEXT * n, 5, f"{HARD_TEXT} {n}") for n in sizes]
        await log.put(*done)
        assert set(await log.log.find_entries([entry.alias for entry in done])) == set(done)

    async def test_the_latest_entries_that_do_not_expire_are_recovered(self, log):
        await log.put(*(Entry(key, "open", "old", alias=f"the {key}") for key in "cab"))
        await log.put(Entry("c", "open", "new", alias="the c"), Entry("b", "done", "new", 5))
        assert (await log.open(SECOND)).entries == [
            Entry("a", "open", "old", alias="the a"),
            Entry("c", "open", "new", alias="the c"),
        ]

    async def test_a_write_whose_alias_is_taken_lands_nothing(self, log):
        first = Entry("a", "kind", alias="name")
        await log.put(first)
        with pytest.raises(Exception):  # noqa: B017 - each log has errors of its own
            await log.put(Entry("b", "kind", alias="name"), decisions=[decision(1)])
        recovered = await log.open(SECOND)
        assert (recovered.entries, recovered.unconfirmed) == ([first], [])

    async def test_entries_are_listed_by_kind_in_byte_order_without_bodies(self, log):
        keys = ["B", "a-2", "a1", "b", "c"]
        await log.put(*(Entry(key, "kind", "body", 9) for key in keys), Entry("a3", "other"))
        listed = await log.log.list_entries(Listing("kind", "c", 3))
        assert listed == [Entry(key, "kind", "", 9) for key in ("b", "a1", "a-2")]
        assert len(await log.log.list_entries(Listing("kind", "~", 10))) == len(keys)

    async def test_expired_entries_are_pruned_within_the_limit_and_free_their_aliases(self, log):
        kept = [Entry("kept", "kind"), Entry("later", "kind", "", 6)]
        expired = [Entry(key, "kind", "", 5, f"the {key}") for key in "ab"]
        await log.put(*kept, *expired, decisions=[decision(1, expires_ms=5)])
        assert [await log.log.prune(5, 2) for _ in range(3)] == [2, 1, 0]
        found = await log.log.find_entries(["a", "b", "kept", "later"])
        assert set(found) == set(kept)
        await log.put(Entry("c", "kind", alias="the a"))

    async def test_two_epochs_never_both_write(self, log, new_log):
        """Either the second opener is refused, or the first is fenced."""
        async with contextlib.AsyncExitStack() as stack:
            rival = OpenLog(new_log())
            stack.push_async_callback(rival.log.close)
            try:
                await rival.open(SECOND)
            except LogUnusable:
                holder = log
            else:
                holder = rival
                with pytest.raises(Exception):  # noqa: B017 - each log has errors of its own
                    await log.write(decisions=[decision(1)])
            await holder.write(decisions=[decision(2)])
            assert await holder.present(decision(1), decision(2)) == [decision(2)]

    async def test_closing_never_fails_and_ends_the_writes(self, log, new_log):
        await new_log().close()
        await log.log.close()
        with pytest.raises(Exception):  # noqa: B017 - each log has errors of its own
            await log.write(decisions=[decision(1)])
        assert (await log.open(SECOND)).unconfirmed == []

    async def test_weighing_counts_what_a_look_up_would_read(self, log):
        results = ["1" * 10_000]
        first, second = decision(1, results_json=results), decision(2, results_json=results)
        second.operation_id = HARD_TEXT
        entries = [Entry("key", "kind", "x" * 10_000), Entry("k", "kind", "x" * 10_000, alias="a")]
        await log.put(*entries, decisions=[first, second])
        assert await log.log.weigh([transaction_id(3)], ["other"], ["none"]) == 0
        weight = await log.log.weigh([first.transaction_id], [HARD_TEXT], ["key", "a"])
        assert 40_000 <= weight < 41_000

    async def test_an_entry_that_may_be_packed_weighs_no_less_than_its_text(self, log):
        await log.put(Entry("key", "done", "x" * 4_000, 5))
        assert await log.log.weigh([], [], ["key"]) >= 4_000

    async def test_a_log_says_how_much_room_it_has(self, log):
        assert (await log.log.measure()).free_bytes > 0
        assert not await log.log.shrink()
