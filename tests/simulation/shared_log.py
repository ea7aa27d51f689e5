"""The simulated log as several daemons share it: with a lease, and with fenced look-ups."""

import asyncio
from dataclasses import dataclass, replace

from coordinator.log.shared import Deposed, Lease
from tests.simulation.disk import Fenced
from tests.simulation.log import SimulatedLog


@dataclass
class Head:
    """What the database knows of the newest epoch's holder."""

    holder: str = ""
    duration_s: float = 0.0
    false_starts: int = 0
    # The log whose connection holds the lease, until the database sees that connection end.
    session: object = None


class SimulatedSharedLog(SimulatedLog):
    is_synchronous = False

    def __init__(self, disk, head):
        super().__init__(disk)
        self._head = head
        self.cut_until_s = 0.0

    def _lease(self, kind=None):
        data, head = self._disk.data, self._head
        newest = next(reversed(data.epochs.values()), None)
        return Lease(
            newest.epoch_id if newest else "",
            newest.position if newest else 0,
            head.holder,
            head.duration_s,
            head.session is not None,
            head.false_starts,
            entries=[entry for entry in data.entries.values() if entry.kind == kind],
        )

    async def watch(self, kind):
        await self._reach()
        process = asyncio.get_running_loop()
        return await self._disk.read(process, "log: watch", lambda: self._lease(kind))

    async def open(self, epoch_id, new_log_id, *, restored=False):
        seen = await self.watch("")
        return await self.take_over(
            seen, epoch_id, new_log_id, holder="", duration_s=0, restored=restored
        )

    async def take_over(self, seen, epoch_id, new_log_id, *, holder, duration_s, restored=False):
        def compare_and_swap():
            now, head = self._lease(), self._head
            if (now.epoch_id, now.position) != (seen.epoch_id, seen.position):
                raise Fenced
            is_false_start = now.epoch_id and not now.position
            head.false_starts = head.false_starts + 1 if is_false_start else 0
            head.holder, head.duration_s, head.session = holder, duration_s, self

        await self._reach()
        try:
            recovered = await self._open(epoch_id, new_log_id, restored, compare_and_swap)
        except Fenced:
            self._world.count("failover: a takeover lost the race")
            raise Deposed from None
        return replace(recovered, is_shared=True)

    async def prune(self, elapsed_ms, limit):
        try:
            return await super().prune(elapsed_ms, limit)
        except Deposed:
            return 0

    async def close(self):
        await super().close()
        if not self._is_cut():
            self.end_session()

    def end_session(self):
        if self._head.session is self:
            self._head.session = None

    def _is_cut(self):
        return self._world.now_s < self.cut_until_s

    async def _reach(self):
        while self._is_cut():
            await asyncio.sleep(0.05)

    async def _read(self, step, action):
        owner = self._opened()

        def fenced():
            if self._disk.owner is not owner:
                raise Fenced
            return action()

        await self._reach()
        try:
            return await super()._read(step, fenced)
        except Fenced:
            if step != "log: look for expired":
                self._world.count("failover: a look-up was fenced")
            raise Deposed from None

    async def _change(self, step, change):
        await self._reach()
        await super()._change(step, change)

    def _deposed(self, step):
        if step == "log: decision":
            self._world.count("failover: a late decision was fenced")
        return Deposed()
