"""An operator who looks at everything, aborts, restores backups, and retires too soon."""

import asyncio
import contextlib

from coordinator.core import ANONYMOUS
from coordinator.core.operating.explaining import explain
from coordinator.core.operating.listing import list_transactions
from coordinator.core.operating.status import status
from tests.simulation.feature import Feature
from tests.simulation.features.lost_history import RestoredLog, _Disaster
from tests.simulation.mutation import Mutant
from tests.support.insides import Insides
from txcoord.v1 import monitor_pb2 as wire
from txcoord.wire.failures import Refused


def at_coordinator(cluster, action):
    if (epoch := cluster.epoch()) is not None:
        cluster.log_disk.owning_process.call_soon(epoch.step, action, Insides(epoch.core))


class Onlooker(Feature):
    """Reports run inside the core, so one that raised would stop the coordinator."""

    share = 0.3
    counters = ("operator: explained", "operator: aborted")

    async def work(self):
        for _ in range(20):
            await asyncio.sleep(self.world.spread(0.001, 0.1))
            at_coordinator(self.cluster, self._look)

    def _look(self, core):
        status(core.parts)
        listing = list_transactions(core.parts, wire.ListTransactionsRequest(limit=3))
        listed = [row.transaction_id for row in listing.transactions]
        for transaction_id in (*listed, *list(self.ledger.prepared)[-3:]):
            request = wire.GetTransactionRequest(transaction_id=transaction_id)
            explain(core.parts, request, ANONYMOUS, self._check)
        if listed and self.world.random.random() < 0.3:
            with contextlib.suppress(Refused):
                core.operator.abort(listed[-1], lambda _: self.world.count("operator: aborted"))

    def _check(self, report):
        self.world.count("operator: explained")
        committed = report.transaction_id in self.ledger.commits
        is_wrong = report.decision == "abort" and committed
        if not (report.state and report.advice) or (is_wrong and not self.ledger.lost_epochs):
            self.world.fail("reports are true", str(report))


class RestoredBackup(RestoredLog):
    """`txcoord backup` marks its copy, so nobody declares the restore."""

    counters = ("fault: restore of a backup",)
    mutants = ()

    def copy(self):
        super().copy()
        if self._copy.epochs:
            next(reversed(self._copy.epochs.values())).whole = False

    def destroy(self):
        whole = list(self._copy.epochs)[:-1]
        epochs = self.cluster.log_disk.data.epochs
        self.ledger.lost_epochs.update((e, None) for e in epochs if e not in whole)
        self.swap(self.cluster.coordinator, self._copy, "restore of a backup")


class RetiredTooSoon(_Disaster):
    """The store comes back after all. Once it is accepted, every check on the data holds."""

    counters = ("operator: retired",)
    mutants = (
        Mutant(
            "retire a participant without a heuristic outcome",
            "coordinator.core.transactions.confirmations:Confirmations.give_up_on",
            "self.acknowledge(confirmation, participant, vanished=True)",
            "confirmation.retention_s = _FOR_GOOD_S; "
            "self.acknowledge(confirmation, participant, vanished=False)",
            needs=("RetiredTooSoon",),
        ),
    )

    def destroy(self):
        if stores := self.stores():
            node = self.world.random.choice(stores)
            node.downtime_s = self.world.spread(0.2, 2)
            node.kill()
            self._retiring = asyncio.create_task(self._retire_soon(node.name))

    async def _retire_soon(self, name):
        def retire(core):
            with contextlib.suppress(Refused):
                core.operator.retire(name, lambda _: self.world.count("operator: retired"))
                self.ledger.retired[name] = None

        await asyncio.sleep(self.world.spread(0.01, 0.2))
        at_coordinator(self.cluster, retire)
