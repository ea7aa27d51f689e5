"""Decides when faults strike, and whom: at random times, and at steps of the protocol."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    # Takes a live process. Returns False if the fault does not apply to it.
    strike: Callable
    weight: float = 1.0


class Nemesis:
    def __init__(self, world, cluster, faults):
        self._world = world
        self._cluster = cluster
        # Some bugs need one kind of fault many times, and others need another kind to stay away.
        used = world.random.choice((0.25, 0.5, 1))
        self._faults = [fault for fault in faults if world.chance(used)]
        self._gap_s = world.spread(0.01, 0.3)
        self._left = world.random.randint(3, 25)

    async def run(self):
        world = self._world
        world.note("nemesis", "has {}", ", ".join(fault.name for fault in self._faults))
        try:
            while self._faults and self._left > 0:
                await asyncio.sleep(world.random.expovariate(1 / self._gap_s))
                if world.steps and world.chance(0.75):
                    # Steps are drawn alike however rare they are, and a trap waits for its step.
                    world.traps[world.random.choice(list(world.steps))] = self._spring
                else:
                    self._strike(self._anyone(), "")
            await asyncio.Event().wait()
        finally:
            world.traps.clear()

    def _anyone(self):
        alive = self._cluster.alive()
        return self._world.random.choice(alive) if alive else None

    def _spring(self, process, step):
        if self._world.chance(0.25):
            process = self._anyone()
        if self._strike(process, f' at "{step}"'):
            self._world.count("path: fault at a protocol step")
            # One fault opens a window, such as a slow write, and the next falls into it.
            if self._world.chance(0.4):
                self._strike(self._anyone(), " as well")

    def _strike(self, process, when):
        if process is None or not process.is_alive or process.node is None or self._left <= 0:
            return False
        world = self._world
        weights = [fault.weight for fault in self._faults]
        for fault in world.random.choices(self._faults, weights, k=3):
            if fault.strike(process):
                self._left -= 1
                world.note("FAULT", "{}: {}{}", fault.name, process, when)
                world.count(f"fault: {fault.name}")
                return True
        return False
