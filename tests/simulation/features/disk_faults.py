"""Disks that are slow, or whose errors say nothing about what landed."""

from functools import partial

from tests.simulation.disk import Fate
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault


class DiskFaults(Feature):
    # The disk counts each when an operation really meets it.
    counters = (*(f"fault: {fate.value}" for fate in Fate), "fault: read fails", "fault: slow disk")
    mutants = (
        Mutant(
            "take a failed log write for a durable one",
            "coordinator.runtime.epoch:Epoch._use_log",
            "await self._log.write(write)",
            "with contextlib.suppress(OSError): await self._log.write(write)",
        ),
    )

    def faults(self):
        return [
            *(Fault(f"next {fate.value}", partial(self._spoil_write, fate)) for fate in Fate),
            Fault("next read fails", self._spoil_read, 0.5),
            Fault("disk slows down", self._slow_down),
        ]

    def _spoil_write(self, fate, process):
        if disk := process.node.disk:
            disk.next_write = fate
        return disk is not None

    def _spoil_read(self, process):
        if disk := process.node.disk:
            disk.fails_next_read = True
        return disk is not None

    def _slow_down(self, process):
        if disk := process.node.disk:
            disk.slowness_s = self.world.spread(0.02, 3)
            disk.slow_until_s = self.world.now_s + self.world.spread(0.01, 2)
        return disk is not None

    def heal(self):
        for disk in self.cluster.disks():
            disk.heal()
