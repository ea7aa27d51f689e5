"""A log that keeps hardly any epochs in its list, so that every restart prunes some."""

from coordinator.core.base.old_epochs import OldEpochs, entry_key
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from txcoord.wire import ids

_NEEDS = ("FewEpochs",)


class FewEpochs(Feature):
    share = 0.3
    counters = (
        "path: an epoch was pruned",
        "path: a hello named a pruned epoch",
        "path: a branch of a pruned epoch was aborted",
    )
    mutants = (
        Mutant(
            "judge a hello without recalling its epoch",
            "coordinator.core.base.history:History.before_judging",
            "self._effects.find(found, entry_names=names)",
            "then()",
            needs=_NEEDS,
        ),
        Mutant(
            "take a pruned epoch for a lost one",
            "coordinator.core.base.old_epochs:OldEpochs.read",
            "whole and number >= self.summary.trusted_from",
            "False",
            needs=_NEEDS,
        ),
        Mutant(
            "trust a pruned epoch that a restore cut short",
            "coordinator.core.base.old_epochs:OldEpochs.read",
            "whole and number >= self.summary.trusted_from",
            "True",
            needs=(*_NEEDS, "RestoredLog"),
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
        # The simulated operator goes by `epochs` to see what the log distrusts.
        data = disk.data
        old = OldEpochs(data.entries.values(), None)
        for epoch_id in data.pruned_epochs:
            data.epochs[epoch_id].whole = old.read(
                epoch_id, data.entries[entry_key(epoch_id)]
            ).whole

    def _on_sent(self, link, kind, message):
        if kind == "hello" and self._is_pruned(message.hello.log.epoch_id):
            self.world.count("path: a hello named a pruned epoch")

    def _on_told(self, link, transaction_id, committed):
        node = link.peer.process.node
        is_branch = node is not None and node.role == "participant"
        if is_branch and not committed and self._is_pruned(ids.epoch_of(transaction_id)):
            self.world.count("path: a branch of a pruned epoch was aborted")

    def _is_pruned(self, epoch_id):
        return epoch_id in self.cluster.log_disk.data.pruned_epochs
