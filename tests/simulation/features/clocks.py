"""The wall clock jumps, and no timeout or retention may notice (rule 19)."""

from coordinator.core import Settings
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault
from txcoord.v1.coordinator_pb2 import Request

_DAY_S = 24 * 3600
# Timeouts and the log's elapsed time are rounded to milliseconds.
_ROUNDING_S = 0.002


class Clocks(Feature):
    counters = ("fault: wall clock jumps", "path: a commit was pruned")
    mutants = (
        Mutant(
            "keep time by the wall clock",
            "coordinator.runtime.epoch:Epoch.step",
            "self.core.advance(self._clock())",
            "wall_s = __import__('time').time(); self.core.advance("
            "wall_s + vars(self).setdefault('skew_s', self._clock() - wall_s))",
        ),
        Mutant(
            "prune before the retention has passed",
            "coordinator.core.transactions.confirmations:Confirmations.acknowledge",
            "confirmation.retention_s * 1000",
            "confirmation.retention_s",
        ),
    )

    def configure(self):
        # By transaction id: when it was first asked for, and its own timeout if it has one.
        self._began = {}
        self.world.on("sent", self._on_sent)
        self.world.on("log pruned", self._on_pruned)

    def faults(self):
        return [Fault("wall clock jumps", self._jump, 0.5)]

    def _jump(self, _):
        self.world.wall_offset_s += self.world.random.choice((-1, 1)) * self.world.spread(1, _DAY_S)
        return True

    def _on_sent(self, link, kind, message):
        if isinstance(message, Request) and kind in ("begin", "transact", "call"):
            request = getattr(message, kind)
            new_id = request.new_transaction_id if kind == "call" else request.transaction_id
            if new_id:
                self._began.setdefault(new_id, (self.world.now_s, request.options.timeout_ms))
        elif kind == "decide" and message.decide.cause.message.startswith("Still unfinished"):
            self._on_timeout(message.decide.cause)

    def _on_timeout(self, cause):
        began_s, timeout_ms = self._began.get(cause.transaction_id, (0, 1))
        timeout_s = timeout_ms / 1000 or Settings(**self.cluster.settings).transaction_timeout_s
        if (age_s := self.world.now_s - began_s) < timeout_s - _ROUNDING_S:
            self.world.fail(
                "no early timeout", f"{cause.transaction_id} timed out after {age_s:.3f} s."
            )

    def _on_pruned(self, disk, decision):
        self.world.count("path: a commit was pruned")
        settings = Settings(**self.cluster.settings)
        kept_s = settings.operation_retention_s if decision.operation_id else settings.retention_s
        began_s, _ = self._began.get(decision.transaction_id, (0, 0))
        if (age_s := self.world.now_s - began_s) < kept_s - _ROUNDING_S:
            self.world.fail(
                "no early pruning", f"{decision.transaction_id} was pruned after {age_s:.3f} s."
            )
