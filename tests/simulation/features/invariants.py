"""What the core counts as it goes is what a fresh count finds, whenever its log moves."""

from coordinator.core import BrokenInvariant
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant

_TRANSACTIONS = "coordinator.core.transactions"


class Invariants(Feature):
    mutants = (
        Mutant(
            "count the load of a branch late",
            f"{_TRANSACTIONS}.deciding:Transactions._remove",
            "branch.attachment.participant.load -= 1",
            "self.effects.after_write(lambda p=branch.attachment.participant: "
            "setattr(p, 'load', p.load - 1))",
        ),
        Mutant(
            "leave a cancelled call parked",
            f"{_TRANSACTIONS}.transaction:Routed.cancel",
            "self.parked_on.parked.pop(self, None)",
            "pass",
        ),
    )

    def configure(self):
        self.world.on("log written", self._check)

    def _check(self, *_):
        if (epoch := self.cluster.epoch()) is not None:
            try:
                epoch.core.check_invariants()
            except BrokenInvariant as error:
                self.world.fail("the core's counts are true", str(error))
