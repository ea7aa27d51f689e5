"""One decision, which is durable before anyone hears it, and which every branch follows."""

from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.storage import StoreData
from txcoord.v1.participant_pb2 import BALLOT_PREPARED


class OneDecision(Feature):
    """Rules 1, 2 and 5, checked at every message that states a decision."""

    mutants = (
        Mutant(
            "answer before the sync",
            "coordinator.core.transactions.deciding:Transactions._commit",
            "self.effects.write.decisions.append(decision)",
            "self.effects.write.decisions.append(decision); self._tell_committed(transaction)",
        ),
        Mutant(
            "abort while the commit is being written",
            "coordinator.core.transactions.deciding:Transactions.abort",
            "if transaction.phase >= Phase.DECIDING:",
            "if transaction.phase is Phase.DECIDING: transaction.phase = Phase.PREPARING\n"
            "        if transaction.phase >= Phase.DECIDING:",
        ),
        Mutant(
            "answer aborted for a pruned commit",
            "coordinator.core.base.history:History.verdict",
            "ids.stamp_of(transaction_id) < watermark_ms",
            "False",
        ),
        Mutant(
            "tell an inquiring branch to abort while the transaction is open",
            "coordinator.core.transactions.recovery:Recovery.on_inquiry",
            "if transaction_id in self.transactions.open:",
            "if False:",
        ),
    )

    def configure(self):
        self._told_aborted = {}
        self._wrote = {}
        self.world.on("sent", self._on_sent)
        self.world.on("told", self._on_told)
        self.world.on("log refused", lambda _, name: self._fail(f"{name} is decided twice."))
        self.world.on("log written", self._on_log_written)

    def _on_sent(self, link, kind, message):
        if kind == "vote" and message.vote.ballot == BALLOT_PREPARED:
            self._wrote[message.vote.transaction_id] = None

    def _on_told(self, link, transaction_id, committed):
        ledger, hearer = self.ledger, link.peer.process
        is_logged = transaction_id in ledger.commits
        if committed:
            # A transaction that only read needs no record.
            if transaction_id in self._wrote and not is_logged:
                self._fail(f"{hearer} is told that {transaction_id} committed; no log has that.")
        elif not is_logged:
            self._told_aborted[transaction_id] = hearer
        # A commit is pruned only once each branch has applied it, and an abort that answers an
        # old inquiry then finds nothing to undo (rule 5).
        elif not (link.kind == "participant" and transaction_id in ledger.pruned):
            self._fail(f"{hearer} is told that {transaction_id} aborted, but it committed.")

    def _on_log_written(self, disk, write):
        for decision in write.decisions:
            if decision.committed and (hearer := self._told_aborted.get(decision.transaction_id)):
                self._fail(f"{decision.transaction_id} commits; {hearer} was told that it aborted.")

    def _fail(self, explanation):
        self.world.fail("one decision", explanation)


class BranchesAgree(Feature):
    """Rules 7, 10 and 13, checked on the disks of state stores."""

    mutants = (
        Mutant(
            "vote before the sync",
            "participant_sdk.state._open_store:OpenStore.prepare",
            "await self.journal.flush()",
            "self.journal.flush_soon()",
        ),
        Mutant(
            "acknowledge before the sync",
            "participant_sdk.state._open_store:OpenStore.commit",
            "await self.journal.settled()",
            "pass",
        ),
        Mutant(
            "abort a prepared branch on timeout",
            "participant_sdk._participant.in_doubt:inquire",
            "host.metrics.in_doubt.set(len(overdue))",
            "host.branches.on_abort(overdue, wire.Vote().failure)",
        ),
        Mutant(
            "abort a prepared branch when its stream ends",
            "participant_sdk._participant.branches:Branches.on_detach",
            "if branch.stage is not Stage.PREPARED:",
            "if True:",
        ),
        Mutant(
            "vote yes although the prepare failed",
            "participant_sdk._participant.branches:Branches.prepare",
            "except Exception as error:",
            "except OSError: wrote = True\n        except Exception as error:",
        ),
        Mutant(
            "drop the evidence of a commit before it is confirmed",
            "participant_sdk._participant.branches:Branches._commit",
            "self.table.pop(transaction_id, None)",
            "self.table.pop(transaction_id, None); self.spawn(self.forget([transaction_id]))",
        ),
        Mutant(
            "confirm a commit on the first acknowledgement",
            "coordinator.core.transactions.confirmations:Confirmations.acknowledge",
            "unacknowledged.remove(participant)",
            "unacknowledged.clear()",
        ),
    )

    def configure(self):
        # Heuristic outcomes that were ever recorded.
        self._reported = set()
        self.world.on("sent", self._on_sent)
        self.world.on("store writing", self._on_store_writing)
        self.world.on("log written", self._on_log_written)

    def _store_of(self, node):
        is_state = node and node.disk and isinstance(node.disk.data, StoreData)
        return node.disk if is_state else None

    def _on_sent(self, link, kind, message):
        if kind not in ("vote", "acknowledge") or not (disk := self._store_of(link.process.node)):
            return
        if kind == "vote":
            vote = message.vote
            on_disk = self.ledger.prepared.get(vote.transaction_id, ())
            if vote.ballot == BALLOT_PREPARED and disk not in on_disk:
                self._fail(f"{link.process} votes on {vote.transaction_id}, which {disk} lacks.")
        elif not message.acknowledge.vanished:
            for transaction_id in message.acknowledge.transaction_ids:
                if disk not in self.ledger.applied.get(transaction_id, ()):
                    self._fail(
                        f"{link.process} acknowledges {transaction_id} before {disk} has it."
                    )

    def _on_store_writing(self, disk, changes):
        commits = self.ledger.commits
        for transaction_id, record in changes.branches.items():
            if record is None and transaction_id not in commits:
                self._fail(f"{disk} applies {transaction_id}, which did not commit.")
        for transaction_id in changes.ended:
            # An older copy has it prepared again, although this disk once applied it.
            is_prepared = disk.data.branches.get(transaction_id) is not None
            is_applied_now = changes.branches.get(transaction_id, "") is None
            if transaction_id in commits and (
                disk not in self.ledger.applied[transaction_id]
                or (is_prepared and not is_applied_now)
            ):
                self._fail(f"{disk} undoes {transaction_id}, which committed.")

    def _on_log_written(self, disk, write):
        self._reported.update((h.transaction_id, h.participant) for h in write.heuristics)
        for transaction_id, _ in write.confirmed:
            for name in disk.data.decisions[transaction_id].participants:
                store = self._store_of(self.cluster.nodes.get(name))
                applied = store is None or store in self.ledger.applied[transaction_id]
                if not (applied or (transaction_id, name) in self._reported):
                    self._fail(f"{transaction_id} is confirmed, but {store} has not applied it.")

    def finish(self):
        for transaction_id in self.ledger.commits:
            for disk in self.ledger.prepared[transaction_id]:
                applied = disk in self.ledger.applied[transaction_id]
                if not (applied or disk in self.ledger.damaged_stores):
                    self._fail(f"{transaction_id} committed, but {disk} never applied it.")

    def _fail(self, explanation):
        self.world.fail("all branches agree", explanation)
