"""An operator who acts on reports that are out of date, or against the evidence (rule 24).

Every action here must be refused, so the run goes on as it would without them.
"""

import contextlib

from coordinator.core.access.audit import UNKNOWN_ACTOR
from coordinator.core.operating.evidence import evidence_of
from tests.simulation.feature import Feature
from tests.simulation.features.operators import at_coordinator
from tests.simulation.mutation import Mutant
from tests.simulation.storage import StoreData
from txcoord.v1 import saga_pb2
from txcoord.wire import ids
from txcoord.wire.failures import Failure, Refused

_LOOKS = 80
_OPERATOR = "coordinator.core.operating.operator:Operator"
_SAGA_OPERATOR = "coordinator.core.sagas.operator:SagaOperator"


def _mutant(name, target, old, new, *needs):
    return Mutant(name, target, old, new, needs=("CarelessOperator", *needs))


class CarelessOperator(Feature):
    share = 0.15
    counters = tuple(f"operator: careless {action}" for action in ("accept", "retire", "abort"))
    mutants = (
        _mutant(
            "accept a store that the operator has not seen",
            f"{_OPERATOR}.accept",
            "self._check_unchanged(participant, request.seen_version)",
            "pass",
            "WipedStore",
        ),
        _mutant(
            "retire a participant that the operator has not seen",
            f"{_OPERATOR}.retire",
            "self._check_unchanged(participant, request.seen_version)",
            "pass",
            "RetiredTooSoon",
        ),
        _mutant(
            "let an operator abort what was applied",
            "coordinator.core.operating.evidence:Evidence.risk",
            "if self.applied:",
            'if self.applied: return ""\n        if False:',
            "RestoredLog",
        ),
        _mutant(
            "let an operator abort before everyone is heard",
            "coordinator.core.operating.evidence:Evidence.risk",
            "if self.unheard:",
            "if False:",
            "RestoredLog",
        ),
        _mutant(
            "force an abort past evidence that the operator has not seen",
            f"{_OPERATOR}.resolve",
            "elif is_outdated(request.seen_version, known.version):",
            "elif False:",
            "RestoredLog",
        ),
        _mutant(
            "clear a heuristic outcome that the operator has not seen",
            f"{_OPERATOR}.clear_heuristic",
            "if is_outdated(request.seen_version, known.version):",
            "if False:",
            "WorkLeftBehind",
        ),
        _mutant(
            "cancel a saga that has moved on",
            f"{_SAGA_OPERATOR}.cancel",
            "request.seen_step != index",
            "False",
            "Sagas",
        ),
        _mutant(
            "resume sagas that the operator has not seen",
            f"{_SAGA_OPERATOR}.resume",
            "request.seen_count != len(paused)",
            "False",
            "Sagas",
            "RestoredLog",
        ),
    )

    def configure(self):
        # The first report on each subject: what it said, and its version.
        self._seen = {}
        self._looks_left = _LOOKS
        self._look_soon()

    def _look_soon(self):
        self._looks_left -= 1
        if self._looks_left and not self.cluster.is_stopping:
            self.world.after(self.world.spread(0.005, 0.15), self._look_soon)
            at_coordinator(self.cluster, self._look)

    def _look(self, core):
        self._at_participants(core.operator)
        self._at_transactions(core)
        self._at_sagas(core.sagas)

    def _at_participants(self, operator):
        for status in operator.participants().participants:
            facts = (status.store_id, bool(status.quarantine), status.unconfirmed)
            seen, version = self._seen.setdefault(status.name, (facts, status.version))
            if seen != facts:
                self._try("accept", operator.accept, status.name, seen_version=version)
                self._try("retire", operator.retire, status.name, seen_version=version)

    def _at_transactions(self, core):
        operator, members = core.operator, core.participants.records
        for transaction_id in list(self.ledger.prepared)[-20:]:
            self._seen.setdefault(transaction_id, self._report(core, transaction_id))
        # What a report said before any participant had.
        blank = self._report(core, core.history.id_prefix() + "0" * 20)
        for heuristic in list(core.confirmations.heuristics):
            transaction_id = heuristic.transaction_id
            (_, heuristics), version = self._seen.get(transaction_id, blank)
            if heuristic not in heuristics:
                self._try("clear", operator.clear_heuristic, transaction_id, seen_version=version)
        for name, member in members.items():
            for transaction_id in self._applied_at(member):
                (applied, _), version = self._seen.get(transaction_id, blank)
                is_news = transaction_id in member.applied_unlogged and name not in applied
                if is_news and self.world.chance(0.5):
                    options = {"force": True, "seen_version": version}
                    self._try("forced abort", operator.resolve, transaction_id, False, **options)
                elif self.world.chance(0.5):
                    self._try("abort", operator.resolve, transaction_id, False)

    def _report(self, core, transaction_id):
        evidence = evidence_of(core.parts, transaction_id)
        return (evidence.applied, evidence.heuristics), evidence.version

    def _applied_at(self, member):
        """Commits of lost epochs, going by the disk, whether or not the coordinator has heard."""
        disk = getattr(self.cluster.nodes.get(member.name), "disk", None)
        if disk is None or not isinstance(disk.data, StoreData) or member.is_retired:
            return []
        applied = [t for t, record in disk.data.branches.items() if record is None]
        return [t for t in applied if ids.epoch_of(t) in self.ledger.lost_epochs]

    def _at_sagas(self, sagas):
        unfinished = [saga for saga in sagas.table.unfinished.values() if not saga.is_finished]
        for saga in unfinished:
            if (step := self._seen.setdefault(saga.id, saga.index)) != saga.index:
                request = saga_pb2.CancelSagaRequest(saga_id=saga.id, seen_step=step)
                self._try("cancel", sagas.operator.cancel, request, actor=UNKNOWN_ACTOR)
        paused = sum(map(sagas.table.is_paused, unfinished))
        if (count := self._seen.setdefault("paused sagas", paused)) != paused:
            request = saga_pb2.ResumeSagasRequest(all=True, seen_count=count)
            self._try("resume", sagas.operator.resume, request, actor=UNKNOWN_ACTOR)

    def _try(self, action, command, *arguments, **options):
        def done(ending):
            if not isinstance(ending, Failure):
                self.world.fail("operators are guarded", f"{action} {arguments} went through.")

        self.world.count(f"operator: careless {action}")
        with contextlib.suppress(Refused):
            command(*arguments, done, **options)
