"""A participant that comes back starts clean (rule 11), and holds its locks from the first (12)."""

from coordinator.core.transactions.transaction import Phase
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault
from tests.support.insides import Insides


class Attachments(Feature):
    counters = ("fault: restart during a slow decision",)
    mutants = (
        Mutant(
            "keep a transaction open after it lost a participant's stream",
            "coordinator.core.transactions.attaching:Attaching.on_detach",
            "self.transactions.abort_branches_on(attachment)",
            "pass",
        ),
    )

    def configure(self):
        self.world.on("sent", self._on_sent)

    def _on_sent(self, link, kind, message):
        if kind != "welcome" or (epoch := link.process.engine.serving()) is None:
            return
        for transaction in Insides(epoch.core).transactions.open.values():
            for name, branch in transaction.branches.items():
                if transaction.phase < Phase.DECIDING and not branch.attachment.accepted:
                    self.world.fail(
                        "a lost stream aborts",
                        f"{transaction.id} can still commit, but its stream to {name} has ended.",
                    )

    def faults(self):
        return [Fault("wait for a decision", self._wait_for_decision)]

    def _wait_for_decision(self, _):
        self.world.traps["log: decision began"] = self._restart_beside
        return True

    def _restart_beside(self, coordinator, step):
        """Only now can a recovered branch meet new work before it hears that it committed."""
        world, disk = self.world, self.cluster.log_disk
        node = world.random.choice(self.cluster.with_role("participant"))
        world.note("FAULT", "restart during a slow decision: {}", node.process)
        world.count("fault: restart during a slow decision")
        disk.slowness_s, disk.slow_until_s = world.spread(0.2, 1), world.now_s + 1e-6
        node.process.kill()
