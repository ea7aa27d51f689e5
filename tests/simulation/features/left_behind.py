"""Resources that report work which they cannot undo."""

import asyncio
import contextlib

from participant_sdk._participant.branches import Stage
from tests.simulation.feature import Feature
from tests.simulation.features.operators import at_coordinator
from tests.simulation.mutation import Mutant
from txcoord.wire.failures import Refused

_CHECK = "what is left behind shows"
_NEEDS = ("WorkLeftBehind",)


class WorkLeftBehind(Feature):
    share = 0.08
    counters = ("fault: work left behind", "fault: work left behind, and the stream lost")
    mutants = (
        Mutant(
            "report what was left behind only once",
            "participant_sdk._participant.host:LeftBehind.report",
            "if len(self.unnoted) < _MAX_REPORTS:",
            "if False:",
            needs=_NEEDS,
        ),
        Mutant(
            "say that nothing changed after work was left behind",
            "coordinator.core.transactions.left_behind:LeftBehind.on_report",
            "self.external_effects.note_effect(transaction_id) "
            "self.transactions.abort(transaction, not_undone(name, message))",
            "failure = not_undone(name, message); failure.external = False; "
            "self.transactions.abort(transaction, failure)",
            needs=_NEEDS,
        ),
    )

    def configure(self):
        # By transaction id and participant: the process that has reported.
        self._reports = {}
        self._logged = set()
        self.world.on("log written", self._on_log_written)
        self.world.on("sent", self._on_sent)

    async def work(self):
        for _ in range(20):
            await asyncio.sleep(self.world.spread(0.003, 0.1))
            # Not those of sagas, whose checks know every way in which a step can fail.
            nodes = [n for n in self.cluster.with_role("participant") if n.name[0] in "abc"]
            process = self.world.random.choice(nodes).process
            if process.is_alive and len(self._reports) < 3:
                process.call_soon(self._report, process)

    def _report(self, process):
        if not (host := process.participant and process.participant._host):
            return
        active = [b.id for b in host.branches.table.values() if b.stage is Stage.ACTIVE]
        if not active:
            return
        self._reports[active[0], host.name] = process
        self.world.note("FAULT", "work left behind: {} at {}", active[0], process)
        self.world.count("fault: work left behind")
        if process.participant.is_attached and self.world.chance(0.3):
            self.world.count("fault: work left behind, and the stream lost")
            process.participant._runner.attacher.attachment.end("lost")
        host.report_heuristic(active[0], "A table has no transactions.")

    def _on_log_written(self, disk, write):
        self._logged.update((h.transaction_id, h.participant) for h in write.heuristics)

    def _on_sent(self, link, kind, message):
        if kind == "failure" and message.failure.error_type == "NotUndone":
            failure = message.failure
            is_own = any(failure.transaction_id == t for t, _ in self._reports)
            if is_own and failure.retryable:
                self.world.fail(_CHECK, f"{failure.transaction_id} may be run again.")
        elif kind == "decide" and message.decide.cause.error_type == "NotUndone":
            [transaction_id] = message.decide.transaction_ids
            is_own = any(transaction_id == t for t, _ in self._reports)
            if is_own and not message.decide.cause.external:
                self.world.fail(_CHECK, f"{transaction_id} is said to have changed nothing.")

    def unsettled(self):
        at_coordinator(self.cluster, self._clear)
        for report, process in self._reports.items():
            if process.is_alive and report not in self._logged:
                yield f"the log has not heard of {report}"

    def _clear(self, core):
        for heuristic in [h for h in core.confirmations.heuristics if h.left_behind]:
            with contextlib.suppress(Refused):
                core.operator.clear_heuristic(heuristic.transaction_id, lambda _: None)

    def finish(self):
        for transaction_id, name in self._reports:
            if transaction_id in self.ledger.commits:
                self.world.fail(_CHECK, f"{transaction_id} committed after the report of {name}.")
