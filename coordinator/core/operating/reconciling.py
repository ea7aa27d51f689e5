"""Recovery of a database whose participant is not running, for `txcoord recover`.

It is judged as an attaching one is (rules 4, 13 and 15), but nothing attaches: the name takes no
work, and no store is registered, accepted or quarantined.
"""

from collections.abc import Callable
from functools import partial

from coordinator.core.access.audit import Actor
from coordinator.core.base.history import Verdict
from coordinator.core.base.part import Part
from coordinator.core.base.records import Findings, Heuristic
from coordinator.core.operating.operator import Done
from coordinator.core.participants.verdicts import Marker, of_applied, of_prepared
from coordinator.core.parts import Parts
from txcoord.v1.operator_pb2 import ReconcileRequest, ReconcileResponse
from txcoord.wire import limits


class Reconciling(Part):
    def __init__(self, parts: Parts, actor: Actor) -> None:
        super().__init__(parts.base)
        self._record = partial(parts.audit.record, actor, "recover")
        self.participants = parts.participants
        self.identities = parts.identities
        self.transactions = parts.transactions
        self.confirmations = parts.confirmations

    def reconcile(self, request: ReconcileRequest, response: ReconcileResponse, done: Done) -> None:
        """Fills in the response, and calls `done` once all that it rests on is durable."""
        _check(request)
        judge = partial(self._judge_store, request, response, done)
        self.history.before_judging(request.store.log, judge)

    def _judge_store(
        self, request: ReconcileRequest, response: ReconcileResponse, done: Done
    ) -> None:
        store = request.store
        if not request.dry_run:
            self.history.witness(store.log)
        response.objection = self.identities.objection(store, request.position)
        if response.objection:
            self._settle(request, lambda: done(None))
            return
        if participant := self.participants.records.get(store.name):
            pending = self.confirmations.pending
            response.heuristic.extend(
                t
                for t in request.vanished
                if t in pending and participant in pending[t].unacknowledged
            )
            if not request.dry_run:
                self.identities.note_position(participant, request.position)
                for transaction_id in response.heuristic:
                    self.confirmations.acknowledge(
                        pending[transaction_id], participant, vanished=True
                    )
                for transaction_id in filter(pending.__contains__, request.applied):
                    self.confirmations.acknowledge(
                        pending[transaction_id], participant, vanished=False
                    )
        self._settle(request, lambda: self._look_up(request, response, done))

    def _settle(self, request: ReconcileRequest, then: Callable[[], None]) -> None:
        if request.dry_run:
            then()
        else:
            self.effects.after_write(then)

    def _look_up(self, request: ReconcileRequest, response: ReconcileResponse, done: Done) -> None:
        asked = [*request.store.prepared, *request.applied]
        # Noted before the log is read, since they may be decided just after that.
        undecided = {t for t in asked if t in self.transactions.open}
        unborn = {t for t in asked if self.history.has_not_begun(t)}

        def found(findings: Findings) -> None:
            verdicts = {
                t: Verdict.MISSING if t in unborn else self.history.verdict(t, findings)
                for t in asked
                if t not in undecided
            }
            self._judge_prepared(request, verdicts, response)
            self._judge_applied(request, verdicts, response)
            if (response.commit or response.abort or response.heuristic) and not request.dry_run:
                detail = (
                    f"to commit: {len(response.commit)}, to roll back: {len(response.abort)}, "
                    f"heuristic: {len(response.heuristic)}"
                )
                self._record(request.store.name, detail)
            self._settle(request, lambda: done(None))

        self.effects.find(found, transaction_ids=asked)

    def _judge_prepared(
        self, request: ReconcileRequest, verdicts: dict[str, Verdict], response: ReconcileResponse
    ) -> None:
        answers = {
            None: response.undecided,
            Verdict.COMMITTED: response.commit,
            Verdict.ABORTED: response.abort,
            Verdict.MISSING: response.in_doubt,
        }
        participant = self.participants.records.get(request.store.name)
        for transaction_id in request.store.prepared:
            if verdict := verdicts.get(transaction_id):
                verdict = of_prepared(self.history, participant, transaction_id, verdict)
            answers[verdict].append(transaction_id)
        listed = {*request.store.prepared, *request.applied}
        unconfirmed = [
            transaction_id
            for transaction_id, confirmation in self.confirmations.pending.items()
            if participant in confirmation.unacknowledged and transaction_id not in listed
        ]
        response.unconfirmed.extend(unconfirmed[: limits.MAX_IDS_PER_MESSAGE])

    def _judge_applied(
        self, request: ReconcileRequest, verdicts: dict[str, Verdict], response: ReconcileResponse
    ) -> None:
        for transaction_id in request.applied:
            marker = of_applied(verdicts.get(transaction_id, Verdict.MISSING))
            # Evidence stays while a later epoch could ask again, or while history is missing.
            if marker is Marker.KEEP or transaction_id in self.confirmations.pending:
                continue
            response.forget.append(transaction_id)
            if marker is Marker.HEURISTIC:
                response.heuristic.append(transaction_id)
                if not request.dry_run:
                    heuristic = Heuristic(transaction_id, request.store.name, committed=False)
                    self.confirmations.add_heuristic(heuristic)


def _check(request: ReconcileRequest) -> None:
    limits.check_name(request.store.name, "participant name")
    limits.check_name(request.store.store_id, "store id")
    for transaction_ids in (request.store.prepared, request.applied, request.vanished):
        if len(transaction_ids) > limits.MAX_IDS_PER_MESSAGE:
            raise limits.invalid(f"Over the limit of {limits.MAX_IDS_PER_MESSAGE:,} ids in a list.")
        for transaction_id in transaction_ids:
            limits.check_transaction_id(transaction_id)
