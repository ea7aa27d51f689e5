"""The faults that a trial picks from. Each one ends healed, and counts only if it took effect."""

import asyncio
import contextlib
from collections import Counter

from tests.faults.cluster import CLIENT
from tests.faults.proxy import DOWN, UP
from tests.faults.traps import coordinator_steps, participant_steps
from tests.support.waiting import until

# A fault that the load has not run into by now is withdrawn.
_FIRING_S = 15
# Past the keepalive and the workload's timeout, so that both ends give up.
_LONG_S = 7.0


class Nemesis:
    def __init__(self, cluster, long_chance=0.0):
        self.fired = Counter()
        self.kills = 0
        self._cluster = cluster
        self._long_chance = long_chance

    async def strike(self, fault, name, random):
        if await FAULTS[fault](self, name, random):
            self.fired[fault, "coordinator" if self._is_coordinator(name) else "participant"] += 1

    def _is_coordinator(self, name):
        return name in self._cluster.coordinators

    def _pause(self, random):
        is_long = random.random() < self._long_chance
        return asyncio.sleep(_LONG_S if is_long else random.uniform(0, 0.3))

    def _restart(self, name):
        self._cluster.restart(name)
        self.kills += 1

    async def kill(self, name, random):
        self._cluster.check_alive(name)
        self._cluster.kill(name)
        self.kills += 1
        await self._pause(random)
        self._cluster.start(name)
        return True

    async def kill_at_a_step(self, name, random):
        steps = coordinator_steps if self._is_coordinator(name) else participant_steps
        step, _ = random.choice(steps(random.choice(("block", "transact"))))
        trap = self._cluster.traps[name]
        trap.set(step, count=random.randint(1, 3))
        await _happens(trap.sprung.exists)
        if sprang := trap.disarm():
            self._restart(name)
        return sprang

    async def kill_in_recovery(self, name, random):
        self._restart(name)
        await asyncio.sleep(random.uniform(0, 0.1))
        self._restart(name)
        return True

    async def terminate(self, name, random):
        await self._cluster.stop(name)
        self._cluster.start(name)
        return True

    async def freeze(self, name, random):
        self._cluster.freeze(name)
        await self._pause(random)
        self._cluster.thaw(name)
        return True

    def _proxies(self, name, random):
        """A coordinator is cut off from its client, or from everyone."""
        proxies = self._cluster.proxies
        if not self._is_coordinator(name):
            return proxies[name]
        peers = random.choice(([CLIENT], list(proxies)))
        return [proxies[peer][self._cluster.coordinators.index(name)] for peer in peers]

    async def cut(self, name, random):
        return sum(proxy.cut() for proxy in self._proxies(name, random))

    async def stall(self, name, random, then_cut=False):
        proxies = self._proxies(name, random)
        held = sum(proxy.held for proxy in proxies)
        for proxy in proxies:
            proxy.stall(*random.choice(([UP], [DOWN], [UP, DOWN])))
        fired = await _happens(lambda: sum(proxy.held for proxy in proxies) > held)
        await self._pause(random)
        for proxy in proxies:
            if then_cut:
                proxy.cut()
            proxy.heal()
        return fired

    async def stall_then_cut(self, name, random):
        return await self.stall(name, random, then_cut=True)

    async def fill_disk(self, name, random, then_kill=False):
        failed = self._cluster.traps[name].write_failed
        failed.unlink(missing_ok=True)
        # A little room left tears a write in the middle.
        size_bytes = sum(f.stat().st_size for f in (self._cluster.folder / name).glob("*-wal"))
        room_bytes = random.choice((0, random.randrange(50_000)))
        self._cluster.limit_disk(name, size_bytes + room_bytes)
        if not await _happens(failed.exists, 0.3):
            self._cluster.limit_disk(name, 0)

        async def is_met():
            # A coordinator that measures its disk first refuses work, and then no write fails.
            return failed.exists() or (
                self._is_coordinator(name) and (await self._cluster.metrics(name)).get("log_full")
            )

        fired = await _happens(is_met)
        await self._pause(random)
        self._cluster.check_alive(name)
        if then_kill:
            self._restart(name)
        else:
            self._cluster.limit_disk(name, None)
        return fired

    async def fill_disk_then_kill(self, name, random):
        return await self.fill_disk(name, random, then_kill=True)


FAULTS = {
    "kill": Nemesis.kill,
    "kill at a step": Nemesis.kill_at_a_step,
    "kill in recovery": Nemesis.kill_in_recovery,
    "terminate": Nemesis.terminate,
    "freeze": Nemesis.freeze,
    "cut": Nemesis.cut,
    "stall": Nemesis.stall,
    "stall, then cut": Nemesis.stall_then_cut,
    "full disk": Nemesis.fill_disk,
    "full disk, then kill": Nemesis.fill_disk_then_kill,
}
# For a log or a resource that is a server of its own.
WITHOUT_DISK = tuple(fault for fault in FAULTS if "disk" not in fault)


async def _happens(condition, patience_s=_FIRING_S):
    with contextlib.suppress(AssertionError):
        return await until(condition, patience_s)
    return False
