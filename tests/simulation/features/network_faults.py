"""Links that are reset, stall or work one way."""

from tests.simulation.feature import Feature
from tests.simulation.features.process_faults import duration_s
from tests.simulation.nemesis import Fault
from tests.simulation.network import KEEPALIVE_S


class NetworkFaults(Feature):
    counters = (
        "fault: reset link",
        "fault: half-open link",
        "fault: stalled link",
        "fault: one-way link",
        "fault: last words arrive late",
        "fault: partition",
        "path: keepalive ended a link",
    )

    def faults(self):
        return [
            Fault("reset link", self._on_link(self._reset), 3),
            Fault("half-open link", self._on_link(self._half_open)),
            Fault("stalled link", self._on_link(self._stall)),
            Fault("one-way link", self._on_link(self._one_way), 2),
            Fault("last words arrive late", self._on_link(self._break_off), 2),
            Fault("partition", self._partition),
        ]

    def _on_link(self, action):
        def strike(process):
            links = self.cluster.network.links_of(process)
            if links:
                link = self.world.random.choice(links)
                self.world.note("network", "hits {} <-> {}", process, link.peer.process)
                action(link if self.world.chance(0.5) else link.peer)
            return bool(links)

        return strike

    def _reset(self, link):
        link.reset(0, self.cluster.network.delay_s())

    def _half_open(self, link):
        link.reset(0, self.world.spread(0.02, KEEPALIVE_S[1]))

    def _break_off(self, link):
        link.break_off(duration_s(self.world))

    def _stall(self, link):
        stall_s = duration_s(self.world)
        link.stall(stall_s)
        link.peer.stall(stall_s)

    def _one_way(self, link):
        link.stall(duration_s(self.world))

    def _partition(self, process):
        outgoing, incoming = self.world.random.choice(((True, True), (True, False), (False, True)))
        self.cluster.network.cut_off(
            process.node, duration_s(self.world), outgoing=outgoing, incoming=incoming
        )
        return True

    def heal(self):
        self.cluster.network.heal()

    def unsettled(self):
        return (f"{link.process} has a half-open link" for link in self.cluster.network.half_open())
