"""Every process has a token, and a stranger asks about the transactions of the others.

All other checks then also show that tokens stand in no rightful caller's way.
"""

from coordinator.core import Principal, Role, mint
from coordinator.core.access.audit import UNKNOWN_ACTOR
from coordinator.runtime.epoch import EpochEnded
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault
from tests.support.insides import Insides
from txcoord.v1.coordinator_pb2 import OUTCOME_COMMITTED, Reply, Request
from txcoord.wire.failures import reasons

_STRANGER = Principal("stranger", Role.CLIENT)
_KINDS = ("commit", "abort", "get_outcome", "issue_ticket")


class Identities(Feature):
    share = 0.2
    # Its third party sends other callers' requests as its own.
    excludes = ("RepeatedRequests",)
    counters = ("stranger: refused an open transaction", "stranger: refused a commit's outcome")
    mutants = (
        Mutant(
            "let a stranger at an open transaction",
            "coordinator.core.access.guard:Guard.check",
            "raise not_yours(transaction.id)",
            "pass",
            needs=("Identities",),
        ),
        Mutant(
            "log a commit without its owner",
            "coordinator.core.transactions.deciding:Transactions._commit",
            "identity=transaction.identity",
            'identity=""',
            needs=("Identities",),
        ),
    )

    def configure(self):
        self.cluster.network.admit = self._admit
        self._committed = []
        self.world.on("told", self._on_told)
        self.world.on("sent", self._on_sent)

    def _admit(self, caller, engine):
        if (epoch := engine.serving()) and not Insides(epoch.core).keyring.tokens:
            _, token = mint(self.world.new_random(), "admin", Role.ADMIN, (), 0)
            epoch.step(Insides(epoch.core).keyring.add, token, UNKNOWN_ACTOR)
        if caller.node is not None and caller.node.role == "participant":
            return Principal(caller.node.participant_name, Role.PARTICIPANT)
        return Principal("app", Role.CLIENT)

    def _on_told(self, _, transaction_id, committed):
        if committed:
            self._committed.append(transaction_id)

    def _on_sent(self, link, kind, message):
        if (
            isinstance(message, Reply)
            and message.failure.reason == reasons.REASON_PERMISSION_DENIED
        ):
            self.world.fail("rightful callers are admitted", message.failure.message)

    def faults(self):
        return [Fault("a stranger asks", self._intrude, 3)]

    def _intrude(self, _):
        epoch, process = self.cluster.epoch(), self.cluster.log_disk.owning_process
        if epoch is None:
            return False
        for transaction_id in [*Insides(epoch.core).transactions.open, *self._committed[-2:]]:
            process.spawn(self._ask(epoch, transaction_id))
        return True

    async def _ask(self, epoch, transaction_id):
        is_open = transaction_id in Insides(epoch.core).transactions.open
        kind = self.world.random.choice(_KINDS) if is_open else "get_outcome"
        try:
            reply = await epoch.ask(
                Request(**{kind: {"transaction_id": transaction_id}}), _STRANGER
            )
        except EpochEnded:
            return
        if reply.failure.reason == reasons.REASON_PERMISSION_DENIED:
            what = "an open transaction" if is_open else "a commit's outcome"
            self.world.count(f"stranger: refused {what}")
        elif is_open or (
            reply.get_outcome.outcome == OUTCOME_COMMITTED
            and Insides(epoch.core).history.holds_whole(transaction_id)
        ):
            self.world.fail("identities own their work", f"A stranger's {kind} got: {reply}")
