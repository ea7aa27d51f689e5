"""Wiped volumes and older copies. An alarm must show, and nothing may be guessed (rules 4, 15).

The operator here acts only on what the coordinator shows. So an alarm that is missing leaves
something unresolved, or lets the data checks run on damaged data, and either fails the run.
"""

import asyncio
import contextlib

from tests.simulation.feature import Feature
from tests.simulation.log import LogData
from tests.simulation.mutation import Mutant
from tests.simulation.storage import StoreData
from tests.support.insides import Insides
from txcoord.wire import ids
from txcoord.wire.failures import Refused


class NoFalseAlarm(Feature):
    """Crashes, restarts and old processes alone never quarantine, nor break the protocol."""

    def configure(self):
        self._owner_at_hello = {}
        self.world.on("sent", self._on_sent)
        self.world.on("notice", self._on_notice)

    def _on_sent(self, link, kind, message):
        if kind == "hello" and (disk := link.process.node.disk):
            self._owner_at_hello[link] = disk.owning_process is link.process and disk.owner
        elif kind == "quarantine":
            disk = link.peer.process.node.disk
            # A process that was fenced is an older copy, and is rightly turned away.
            if disk is None or self._owner_at_hello[link.peer] is disk.owner:
                self._alarm(link.process, message.quarantine.message)

    def _on_notice(self, process, event, fields):
        if "broke the protocol" in event:
            self.world.fail("no false alarm", f"{event}: {fields}")
        elif "heuristic outcome" in event or "lacks their history" in event:
            self._alarm(process, f"{event}: {fields}")

    def _alarm(self, process, text):
        # A coordinator that was fenced knows nothing of later epochs.
        if (
            process is self.cluster.log_disk.owning_process
            and not self.ledger.history_was_destroyed
        ):
            self.world.fail("no false alarm", text)


class HistoryIsKept(Feature):
    group = "history"
    share = 14


class _Disaster(Feature):
    """Copies a volume at one time, and destroys it at a later one."""

    group = "history"

    def copy(self):
        pass

    def destroy(self):
        raise NotImplementedError

    def configure(self):
        # Participants that only an operator may let back in.
        self.barred = {}
        self._operator = None
        self.world.on("sent", self._on_sent)
        self.world.on("told", self._on_told)
        self.world.on("notice", self._on_notice)

    async def work(self):
        await self._wait()
        self.copy()
        await self._wait()
        self.destroy()
        self._operator = asyncio.create_task(self._operate())

    async def _wait(self):
        """Until a commit is under way, or else for a moment."""
        await asyncio.sleep(self.world.spread(0.01, 0.3))
        reached = asyncio.Event()
        step = self.world.random.choice(("store: prepare landed", "log: decision landed"))
        self.world.traps[step] = lambda *_: reached.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(reached.wait(), 0.3)

    def swap(self, node, data, what):
        node.downtime_s = self.world.spread(0.003, 0.3)
        for other in self.cluster.nodes.values():
            if other.disk is node.disk:
                other.kill()
        node.disk.replace(data)
        self.world.note("FAULT", "{}: {}", what, node)
        self.world.count(f"fault: {what}")

    def stores(self):
        nodes = self.cluster.with_role("participant")
        return [node for node in nodes if node.disk and isinstance(node.disk.data, StoreData)]

    # Checks

    def _on_sent(self, link, kind, message):
        process = link.peer.process
        # A dead process may still be welcomed for the hello that it sent from the old volume.
        if kind == "welcome" and process.node in self.barred and process.is_alive:
            self.world.fail("an alarm shows", f"{process} is welcomed, and nobody accepted it.")

    def _on_told(self, link, transaction_id, committed):
        if committed or ids.epoch_of(transaction_id) not in self.ledger.lost_epochs:
            return
        if transaction_id not in self.cluster.log_disk.data.decisions:
            self.world.fail(
                "nothing is guessed",
                f"{link.peer.process} is told that {transaction_id} aborted; its epoch is lost.",
            )

    def _on_notice(self, process, event, fields):
        if "heuristic outcome" in event:
            self.world.count("alarm: heuristic outcome")

    # The operator

    async def _operate(self):
        while True:
            await asyncio.sleep(self.world.spread(0.05, 1))
            if (epoch := self.cluster.epoch()) is not None:
                coordinator = self.cluster.log_disk.owning_process
                coordinator.call_soon(epoch.step, self._act, Insides(epoch.core).operator)

    def _act(self, operator):
        for status in operator.participants().participants:
            if status.quarantine:
                self.world.count("alarm: quarantine")
                self._accept(operator, status.name)
            for transaction_id in status.in_doubt:
                self.world.count("alarm: in doubt")
                self._resolve(operator, transaction_id)
            for transaction_id in status.heuristic:
                self._command(operator.clear_heuristic, transaction_id)
        # Evidence of a commit that the log has lost is kept, as the operator's only source.
        # A store that knows a later epoch also makes the log distrust those that it has whole.
        epochs = self.cluster.log_disk.data.epochs
        doubted = [*self.ledger.lost_epochs, *(e for e in epochs if not epochs[e].whole)]
        for node in self.stores():
            for transaction_id, record in node.disk.data.branches.items():
                if record is None and ids.epoch_of(transaction_id) in doubted:
                    self._resolve(operator, transaction_id)
        # A process that was replaced may report evidence that its store has since dropped.
        for record in operator.parts.participants.records.values():
            for transaction_id in list(record.applied_unlogged):
                self._resolve(operator, transaction_id)

    def _accept(self, operator, name):
        if self._command(operator.accept, name):
            node = self.cluster.nodes.get(name)
            self.barred.pop(node, None)
            self.ledger.data_was_lost |= bool(node and node.disk in self.ledger.damaged_stores)

    def _resolve(self, operator, transaction_id):
        if transaction_id not in self.cluster.log_disk.data.decisions:
            # This operator knows the truth, also while a participant is away.
            commit = transaction_id in self.ledger.commits
            self._command(operator.resolve, transaction_id, commit, force=True)

    def _command(self, command, *arguments, **options):
        self.world.note("operator", "{} {}", command.__name__, arguments)
        try:
            command(*arguments, lambda failure: None, **options)
        except Refused:
            return False
        return True

    def unsettled(self):
        if (epoch := self.cluster.epoch()) is not None:
            gauges = epoch.core.gauges()
            if gauges.in_doubt or gauges.heuristic or gauges.quarantined:
                yield f"an alarm still shows: {gauges}"


class WipedLog(_Disaster):
    counters = ("fault: wiped log", "alarm: quarantine", "alarm: in doubt")
    mutants = (
        Mutant(
            "presume abort for a foreign epoch",
            "coordinator.core.base.history:History.holds_whole",
            "epoch is not None and epoch.whole",
            "epoch is None or epoch.whole",
            needs=("WipedLog",),
        ),
    )

    def destroy(self):
        log = self.cluster.log_disk.data
        self.ledger.lost_epochs.update(log.epochs)
        self.barred = {node: None for node in self.stores() if node.disk.data.log.log_id}
        self.swap(self.cluster.coordinator, LogData(), "wiped log")


class RestoredLog(_Disaster):
    """The operator declares the restore, with `txcoord mark-restored`."""

    counters = ("fault: declared restore of the log",)
    mutants = (
        Mutant(
            "presume abort after a declared restore",
            "coordinator.core.base.history:History.holds_whole",
            "epoch is not None and epoch.whole",
            "epoch is not None",
            needs=("RestoredLog",),
        ),
    )

    def copy(self):
        self._copy = self.cluster.log_disk.copy()

    def destroy(self):
        whole = list(self._copy.epochs)[:-1]
        epochs = self.cluster.log_disk.data.epochs
        self.ledger.lost_epochs.update((e, None) for e in epochs if e not in whole)
        self.swap(self.cluster.coordinator, self._copy, "declared restore of the log")
        self.cluster.is_restored = True


class WipedStore(_Disaster):
    counters = ("fault: wiped store", "alarm: heuristic outcome")
    mutants = (
        Mutant(
            "take a missing branch for an applied one",
            "participant_sdk.state._open_store:OpenStore.commit",
            "t in self.applied for",
            "True for",
            needs=("WipedStore",),
        ),
        Mutant(
            "hide a heuristic outcome",
            "coordinator.core.transactions.confirmations:Confirmations.acknowledge",
            "if vanished:",
            "if False:",
            needs=("WipedStore",),
        ),
    )

    def destroy(self):
        if stores := self.stores():
            node = self.world.random.choice(stores)
            self.ledger.damaged_stores[node.disk] = None
            if node.name in self.cluster.log_disk.data.registrations:
                self.barred[node] = None
            self.swap(node, StoreData(), "wiped store")


class OlderStore(_Disaster):
    """A copy that lacks nothing of importance may pass unnoticed, and then every check applies."""

    counters = ("fault: older copy of a store",)
    mutants = (
        Mutant(
            "admit an older copy of a store",
            "coordinator.core.participants.identity:Identities.objection",
            "if position < registration.position:",
            "if False:",
            needs=("OlderStore",),
        ),
        Mutant(
            "take a pruned commit for an abort in an older copy",
            "coordinator.core.participants.registry:ParticipantRecord.may_have_forgotten",
            "known is not None and",
            "False and",
            needs=("OlderStore",),
        ),
    )

    def copy(self):
        self._copies = {node: node.disk.copy() for node in self.stores()}

    def destroy(self):
        if self._copies:
            node = self.world.random.choice(list(self._copies))
            self.ledger.damaged_stores[node.disk] = None
            self.swap(node, self._copies[node], "older copy of a store")
