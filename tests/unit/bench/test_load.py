"""The arithmetic, on a clock that moves only when it is told to."""

import asyncio
from types import SimpleNamespace

import pytest

from bench import load
from bench.load import Sample, closed_loop, open_loop
from bench.repeats import Contender, Plan, Spread, ratio
from participant_sdk import AbortReason, Overloaded, TransactionAborted


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)

    async def sleep(seconds):
        wake_s = clock.now_s + seconds + 1e-9
        await asyncio.sleep(0)
        clock.now_s = max(clock.now_s, wake_s)

    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    monkeypatch.setattr(load, "asyncio", SimpleNamespace(sleep=sleep, TaskGroup=asyncio.TaskGroup))
    return clock


async def test_a_stall_counts_against_all_that_was_due_during_it(clock):
    stalls_s = [1.0]

    async def operation():
        clock.now_s += stalls_s.pop() if stalls_s else 0

    sample = await open_loop(operation, rate=100, seconds=1)
    # Timed from their real starts, 99 of these 100 would have taken no time.
    assert sample.p50_ms == pytest.approx(500, abs=1)
    assert sample.p99_ms == pytest.approx(990, abs=1)


async def test_an_open_loop_keeps_its_rate_and_does_not_count_the_drain(clock):
    starts_s = []

    async def operation():
        starts_s.append(began_s := clock.now_s)
        while clock.now_s < min(began_s + 0.95, 2):
            await asyncio.sleep(0)
        if began_s > 1.05:
            for _ in range(5):
                await asyncio.sleep(0)

    sample = await open_loop(operation, rate=10, seconds=2)
    assert starts_s == pytest.approx([number / 10 for number in range(20)], abs=1e-6)
    assert sample.offered_per_second == pytest.approx(10)
    assert sample.per_second == pytest.approx(5, abs=0.6)


async def test_aborts_and_refusals_are_not_commits(clock):
    endings = [None, Overloaded("full"), TransactionAborted(AbortReason.DEADLOCK, "lost"), None]

    async def operation():
        clock.now_s += 0.25
        if error := endings.pop():
            raise error

    sample = await closed_loop([operation], seconds=1)
    assert (round(sample.per_second), sample.aborts, sample.refusals) == (2, 1, 1)
    assert sample.refusal_p50_ms == pytest.approx(250, abs=1)


async def test_contenders_take_turns_and_warm_ups_are_left_out():
    order, rates = [], iter([1, 1, 10, 20, 90, 100, 30, 100])

    def contender(name):
        async def run(_seconds):
            order.append(name)
            return Sample(next(rates), 0, 0)

        return Contender(run)

    results = await Plan(1, 3).interleave({name: contender(name) for name in "ab"})
    assert "".join(order) == "ab" * 4
    assert ratio(results["a"], results["b"]) == Spread(median=0.5, low=0.3, high=0.9)
