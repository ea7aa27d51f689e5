"""A log that keeps hardly any epochs, so that most restarts prune one."""

from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from txcoord.wire import ids

_NEEDS = ("FewEpochs",)


class FewEpochs(Feature):
    share = 0.3
    counters = (
        "path: an epoch was pruned",
        "path: a hello named an epoch that was kept for it",
        "path: a branch of an epoch that was kept for it was aborted",
    )
    mutants = (
        Mutant(
            "forget an epoch that a store may name",
            "coordinator.core.base.history:History._forget_epochs",
            "set().union(*self._named.values())",
            "set()",
            needs=_NEEDS,
        ),
        Mutant(
            "welcome a store before the log keeps the epoch for it",
            "coordinator.core.transactions.attaching:Attaching._on_hello",
            "hello.name not in self.expected",
            "False",
            needs=_NEEDS,
        ),
    )

    def configure(self):
        self.cluster.log_disk.data.kept_epochs = self.world.random.randint(1, 2)
        self.world.on("log written", self._on_log_written)
        self.world.on("sent", self._on_sent)
        self.world.on("told", self._on_told)

    def _on_log_written(self, disk, write):
        if write.pruned_epochs:
            self.world.count("path: an epoch was pruned")

    def _on_sent(self, link, kind, message):
        if kind == "hello" and self._is_old(message.hello.log.epoch_id):
            self.world.count("path: a hello named an epoch that was kept for it")

    def _on_told(self, link, transaction_id, committed):
        node = link.peer.process.node
        is_branch = node is not None and node.role == "participant"
        if is_branch and not committed and self._is_old(ids.epoch_of(transaction_id)):
            self.world.count("path: a branch of an epoch that was kept for it was aborted")

    def _is_old(self, epoch_id):
        data = self.cluster.log_disk.data
        return epoch_id in list(data.epochs)[: -data.kept_epochs]
