"""When a daemon on a shared log may take over. Safety never rests on this, only on the fence."""

import asyncio
from collections.abc import Callable
from random import Random

from coordinator.core import TOKEN_KIND, Recovered
from coordinator.log import LogUnusable
from coordinator.log.shared import Deposed, Lease, SharedLog
from txcoord.wire import ids

POLL_S = 0.1
_MAX_DOUBLINGS = 4
# Longer than a connection takes to fail, so that its own error is the one reported.
_WATCH_TIMEOUT_S = 6.0


class Standby:
    def __init__(self, log: SharedLog, lease_s: float, clock: Callable[[], float]) -> None:
        self.log = log
        # What other daemons call this one.
        self.name = ""
        # As last seen. None while this daemon leads, or cannot read the log.
        self.lease: Lease | None = None
        self._lease_s = lease_s
        self._clock = clock
        self._mark = ("", -1)
        self._renewed_s = 0.0
        self._own_epoch_id: str | None = None

    async def look(self) -> Lease:
        try:
            async with asyncio.timeout(_WATCH_TIMEOUT_S):
                self.lease = lease = await self.log.watch(TOKEN_KIND)
        except TimeoutError:
            raise ConnectionError(f"{self.log} gave no answer.") from None
        if self._mark != (lease.epoch_id, lease.position):
            self._mark, self._renewed_s = (lease.epoch_id, lease.position), self._clock()
        return lease

    async def take_over_if_free(
        self, lease: Lease, random: Random, *, restored: bool
    ) -> Recovered | None:
        try:
            if self._is_free(lease):
                epoch_id = ids.new_identity(random)
                self.lease, self._own_epoch_id = None, epoch_id
                return await self.log.take_over(
                    lease,
                    epoch_id,
                    ids.new_identity(random),
                    holder=self.name,
                    duration_s=self._lease_s,
                    restored=restored,
                )
        except Deposed:
            self.lease = lease
        if restored:
            # Kept for a later takeover, the declaration would fall on the wrong epoch.
            raise LogUnusable(
                "A daemon leads on this log, so the restore is declared too late. Stop every "
                "daemon, restore the log again, and mark it before any starts."
            )
        return None

    def _is_free(self, lease: Lease) -> bool:
        if not lease.is_held or lease.epoch_id == self._own_epoch_id:
            return True
        # Daemons that need longer than a lease to recover must not depose each other for ever.
        doublings = 0 if lease.position else min(lease.false_starts, _MAX_DOUBLINGS)
        return self._clock() - self._renewed_s >= lease.duration_s * (1 << doublings)
