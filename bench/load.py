"""Drives any operation in a closed or an open loop, and records how it went."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from hdrh.histogram import HdrHistogram

from participant_sdk import Overloaded, TransactionAborted

# One transaction. It returns if it committed.
Operation = Callable[[], Awaitable[object]]

_HOUR_US = 3600 * 10**6
# A generator that is behind starts this many, and then lets the replies in.
_STARTS_PER_TURN = 1_000
# A load that is less than this far behind has caught up.
_CAUGHT_UP_S = 0.25
# The loop rounds a shorter sleep to none. The generator would spin, and take a core from the rest.
_TICK_S = 0.001


@dataclass(frozen=True)
class Sample:
    """One timed run. Latencies are of commits, and 0 if there were none."""

    per_second: float
    p50_ms: float
    p99_ms: float
    aborts: int = 0
    refusals: int = 0
    refusal_p50_ms: float = 0.0
    refusal_p99_ms: float = 0.0
    # Only an open loop has one.
    offered_per_second: float = 0.0


class Tally:
    def __init__(self) -> None:
        self._commits_us = HdrHistogram(1, _HOUR_US, 3)
        self._refusals_us = HdrHistogram(1, _HOUR_US, 3)
        self._aborts = 0

    @property
    def commits(self) -> int:
        return int(self._commits_us.total_count)

    @property
    def failures(self) -> int:
        return self._aborts + int(self._refusals_us.total_count)

    def commit(self, latency_s: float) -> None:
        self._commits_us.record_value(int(latency_s * 1e6))

    async def time(self, operation: Operation, began_s: float) -> None:
        try:
            await operation()
        except TransactionAborted:
            self._aborts += 1
        except Overloaded:
            self._refusals_us.record_value(int((time.perf_counter() - began_s) * 1e6))
        else:
            self.commit(time.perf_counter() - began_s)

    def sample(self, per_second: float, offered_per_second: float = 0.0) -> Sample:
        commits_ms, refusals_ms = _p50_p99_ms(self._commits_us), _p50_p99_ms(self._refusals_us)
        refusals = self._refusals_us.total_count
        return Sample(
            per_second, *commits_ms, self._aborts, refusals, *refusals_ms, offered_per_second
        )


def _p50_p99_ms(histogram_us: HdrHistogram) -> tuple[float, float]:
    found = histogram_us.get_percentile_to_value_dict([50, 99])
    return found.get(50, 0) / 1000, found.get(99, 0) / 1000


async def closed_loop(callers: Sequence[Operation], seconds: float) -> Sample:
    """Each caller starts its next operation when its last one has ended."""
    tally, start_s = Tally(), time.perf_counter()

    async def work(operation: Operation) -> None:
        while (began_s := time.perf_counter()) < start_s + seconds:
            commits = tally.commits
            await tally.time(operation, began_s)
            if tally.commits == commits:
                # A refusal need not have waited for anything, and the others must get to run.
                await asyncio.sleep(0)

    async with asyncio.TaskGroup() as group:
        for operation in callers:
            group.create_task(work(operation))
    return tally.sample(tally.commits / (time.perf_counter() - start_s))


async def _generate(
    group: asyncio.TaskGroup,
    tally: Tally,
    operation: Operation,
    rate: float,
    total: int,
    tick_s: float = 0.0,
) -> None:
    start_s, started = time.perf_counter(), 0
    while started < total:
        due = min(total, int((time.perf_counter() - start_s) * rate) + 1)
        for number in range(started, started := min(due, started + _STARTS_PER_TURN)):
            group.create_task(tally.time(operation, start_s + number / rate))
        await asyncio.sleep(max(tick_s, start_s + started / rate - time.perf_counter()))


async def open_loop(operation: Operation, rate: float, seconds: float) -> Sample:
    """Operation n is due at n / rate, and its latency counts from then, however late it starts.

    The rate of commits leaves out the backlog that drains once the load has ended.
    """
    tally, start_s = Tally(), time.perf_counter()
    total = max(1, round(rate * seconds))
    async with asyncio.TaskGroup() as group:
        await _generate(group, tally, operation, rate, total)
        commits, elapsed_s = tally.commits, time.perf_counter() - start_s
    return tally.sample(commits / elapsed_s, total / elapsed_s)


async def catch_up(
    operation: Operation, rate: float, pause: Callable[[], Awaitable[None]], limit_s: float
) -> tuple[float, int]:
    """An open loop with a pause in it. Returns the time to catch up, and how many did not commit.

    It has caught up once little is outstanding and nothing fails. It gives up after `limit_s`.
    """
    tally, start_s = Tally(), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        generating = group.create_task(
            _generate(group, tally, operation, rate, sys.maxsize, _TICK_S)
        )
        await asyncio.sleep(1)
        await pause()
        resumed_s = now_s = time.perf_counter()
        while now_s < resumed_s + limit_s:
            failures = tally.failures
            await asyncio.sleep(_CAUGHT_UP_S)
            now_s = time.perf_counter()
            behind_s = now_s - start_s - (tally.commits + tally.failures) / rate
            if behind_s < _CAUGHT_UP_S and tally.failures == failures:
                break
        generating.cancel()
    return now_s - resumed_s, tally.failures
