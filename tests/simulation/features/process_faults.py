"""Processes that are killed, stopped, frozen or replaced while they still live."""

from functools import partial

from tests.simulation.feature import Feature
from tests.simulation.nemesis import Fault

_SERVERS = ("coordinator", "participant")


def duration_s(world):
    """Mostly a hiccup. Now and then longer than every timeout and the keepalive."""
    return world.spread(0.003, 1) if world.chance(0.88) else world.spread(1, 9)


class ProcessFaults(Feature):
    counters = (
        *(f"fault: {fault} {role}" for fault in ("kill", "freeze") for role in _SERVERS),
        *(f"fault: kill during recovery of {role}" for role in _SERVERS),
        "fault: kill client",
        "fault: freeze client",
        "fault: kill between any two callbacks",
        "fault: power cut",
        "fault: graceful restart",
        "fault: kill lost an unsynced write",
        "path: fault at a protocol step",
    )

    def configure(self):
        self._kills_in_recovery = {}
        self.world.on("started", self._on_start)

    def faults(self):
        return [
            Fault("kill", self._kill, 4),
            Fault("kill soon", self._kill_soon),
            Fault("power cut", self._cut_power, 0.3),
            Fault("graceful restart", self._terminate),
            Fault("freeze", self._freeze, 1.5),
        ]

    def _kill(self, process):
        node = process.node
        self.world.count(f"fault: kill {node.role}")
        node.downtime_s = duration_s(self.world)
        if node.role in _SERVERS and self.world.chance(0.3):
            self._kills_in_recovery[node] = None
        process.kill()
        return True

    def _kill_soon(self, process, callbacks=60, name="kill between any two callbacks"):
        def kill():
            if self.run.faults_are_on and process.is_alive:
                self.world.note("FAULT", "{}: {}", name, process)
                self.world.count(f"fault: {name}")
                self._kill(process)

        process.after_callbacks(self.world.random.randint(1, callbacks), kill)
        return True

    def _on_start(self, process):
        if self._kills_in_recovery.pop(process.node, True) is None:
            self._kill_soon(process, 25, f"kill during recovery of {process.node.role}")

    def _cut_power(self, _):
        for process in self.cluster.alive():
            if process.node.role in _SERVERS:
                process.node.downtime_s = self.world.spread(0.003, 0.5)
                process.kill()
        return True

    def _terminate(self, process):
        process.terminated.set()
        return True

    def _freeze(self, process):
        if process.is_frozen:
            return False
        self.world.count(f"fault: freeze {process.node.role}")
        process.freeze()
        self.world.after(duration_s(self.world), thaw, self.world, process)
        return True

    def heal(self):
        for node in self.cluster.nodes.values():
            node.revive(node.process)
        for process in self.cluster.alive():
            thaw(self.world, process)


def thaw(world, process):
    if process.is_alive and process.is_frozen:
        world.note(process, "thaws")
        process.thaw()


class OldProcesses(Feature):
    """A frozen process is taken for dead and replaced, and then comes back."""

    counters = (
        *(f"fault: replace frozen {role}" for role in _SERVERS),
        *(f"path: an old {role} was fenced" for role in _SERVERS),
    )

    def faults(self):
        return [Fault(f"replace frozen {role}", partial(self._replace, role)) for role in _SERVERS]

    def _replace(self, role, process):
        node = process.node
        if node.role != role or process is not node.process or process.is_frozen:
            return False
        process.freeze()
        self.world.after(0, self._start_beside, process)
        self.world.after(duration_s(self.world), thaw, self.world, process)
        return True

    def _start_beside(self, process):
        if process.node.process is process and process.is_alive:
            process.node.start()

    def heal(self):
        self.world.after(1.0, self._clear_away)

    def _clear_away(self):
        """An idle coordinator learns that it is fenced only at its next write."""
        for node in self.cluster.with_role("coordinator"):
            for process in node.processes:
                engine, owner = process.engine, self.cluster.log_disk.owning_process
                is_fenced = engine is not None and not engine.standby and owner is not process
                if process is not node.process or is_fenced:
                    process.kill()

    def unsettled(self):
        for process in self.cluster.alive():
            if process is not process.node.process:
                yield f"{process} still runs beside its replacement"
