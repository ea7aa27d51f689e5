"""Tells the coordinator what this participant's branches wait for (rule 17)."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from participant_sdk._base import stand_ins
from participant_sdk.resource import Host, Wait
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import Reserved
from participant_sdk.sql._dialects.dialect import Dialect
from participant_sdk.sql._resource.branch_pool import BranchPool
from participant_sdk.sql._resource.explaining import Chore
from txcoord.process.backoff import Backoff

# A statement that runs at two ticks in a row may be waiting, so the database is asked.
_TICK = Backoff(0.02, 0.16)
# Once no holder has freed its connection for this long, the pool may be part of a deadlock.
_POOL_STALL_S = 0.5
# Each report has the coordinator search all of it, so a long line is reported less often.
_REST_PER_WAIT_S = 0.001


@dataclass(eq=False, repr=False)
class Waits:
    _branches: dict[str, Branch]
    _dialect: Dialect
    _upkeep: Reserved
    _reading: Chore
    has_work: asyncio.Event = field(default_factory=asyncio.Event)
    _stand_ins: dict[Branch, Callable[[], None]] = field(default_factory=dict)

    async def keep_reporting(self, host: Host, pool: BranchPool) -> None:
        try:
            await self._keep_reporting(host, pool)
        finally:
            self._stand_in_for(set())

    async def _keep_reporting(self, host: Host, pool: BranchPool) -> None:
        turns, places = pool.turns, pool.places
        running: dict[str, int] = {}
        reported: list[Wait] = []
        stayers: set[str] = set()
        moved_s = reported_s = host.loop.time()
        needless_asks = 0
        while True:
            if not (self._branches or reported or self._stand_ins):
                places.lend(False)
                self.has_work.clear()
                # Again, as a thread may have added one while the event was still set.
                if not self._branches:
                    await self.has_work.wait()
            await asyncio.sleep(_TICK.delay_s(needless_asks))
            before, running = running, {t: b.serial for t, b in _placed(pool) if b.running.locked()}
            slow = {t for t, serial in running.items() if before.get(t) == serial}
            self._stand_in_for({b for t, b in _placed(pool) if t in slow})
            began_s = host.loop.time()
            waits = await self._lock_waits(slow) if slow else []
            # On a busy server all statements are slow, and asking would only add to that.
            needless_asks = needless_asks + 1 if slow and not waits else 0

            holders = [t for t, b in _placed(pool) if b.connection]
            staying = stayers.intersection(holders)
            # Work that passes through the kept places does not move the line of new work.
            if not staying or len(staying) < max(len(stayers), len(holders)) - places.kept:
                stayers, moved_s = set(holders), began_s
            is_stalled = began_s - moved_s >= _POOL_STALL_S
            places.lend(is_stalled)
            if is_stalled and stand_ins.are_used_up():
                self._free_threads()
            if is_stalled and began_s < reported_s + _REST_PER_WAIT_S * len(reported):
                continue
            if is_stalled and len(holders) >= places.taken:
                key = "a connection from the full pool"
                ranks = {
                    t: b.work.rank
                    for t, b in self._branches.copy().items()
                    if b.is_connecting and b.work
                }
                # A long report loses its end, and only those who hold something can be in a cycle.
                connecting = sorted(ranks, key=lambda t: not ranks[t])
                waits += [Wait(t, holders, key, any_one=True) for t in connecting]
            if holder := turns.holder:
                key = "its turn among exclusive transactions"
                waits += [Wait(t, [holder], key) for t in turns.waiters]
            if waits != reported:
                reported, reported_s = waits, began_s
                host.report_waits(waits)

    def _stand_in_for(self, branches: set[Branch]) -> None:
        """A thread that waits inside a driver cannot ask by itself."""
        for branch in self._stand_ins.keys() - branches:
            self._stand_ins.pop(branch)()
        for branch in branches - self._stand_ins.keys():
            if end := stand_ins.stand_in(branch.thread_pool):
                self._stand_ins[branch] = end

    def _free_threads(self) -> None:
        """Turns away the newest work in the line, as the holders may be waiting for its threads."""
        new = [
            b
            for b in self._branches.copy().values()
            if b.is_connecting and b.thread_pool and b.work and not b.work.rank
        ]
        for branch in new[stand_ins.MAX_STAND_INS // 2 :]:
            for timer in branch.waiting:
                timer.end_soon()

    async def _lock_waits(self, transaction_ids: set[str]) -> list[Wait]:
        if not self._dialect.shows_waits:
            return []
        if rest_s := self._dialect.rest_before_waits_s():
            await asyncio.sleep(rest_s)
        with contextlib.suppress(Exception), self._reading.attempt():
            async with self._upkeep.connection() as connection:
                return await self._dialect.waits(connection, transaction_ids, self._branches)
        return []


def _placed(pool: BranchPool) -> list[tuple[str, Branch]]:
    """A tick must not walk the pool's line, or the longer that is, the slower it would move."""
    return [(branch.gid.transaction_id, branch) for branch in pool.placed.copy()]
