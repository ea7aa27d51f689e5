"""Recovery of a database whose participant is not running, for `txcoord recover`.

It is judged as an attaching one is (rules 4, 13 and 15), but nothing attaches: the name takes no
work, and no store is registered, accepted or quarantined.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.access.audit import Actor
from coordinator.core.base.effects import Done
from coordinator.core.base.history import Verdict
from coordinator.core.base.records import Findings, Heuristic
from coordinator.core.participants.registry import check_store
from coordinator.core.parts import Parts
from coordinator.core.transactions.deciding import TransactionPart
from txcoord.v1.operator_pb2 import ReconcileRequest, ReconcileResponse
from txcoord.wire import limits


@dataclass
class Reconciling(TransactionPart):
    parts: Parts
    request: ReconcileRequest
    done: Done
    actor: Actor
    response: ReconcileResponse = field(default_factory=ReconcileResponse)

    def begin(self) -> None:
        """Fills in the response, and gives it to `done` once all that it rests on is durable."""
        # Like every command, it has passed the fence.
        _check(self.request)
        request, response, store = self.request, self.response, self.request.store
        if not request.dry_run:
            self.history.witness(store.log)
        response.objection = self.parts.identities.objection(store, request.position)
        if response.objection:
            self._settle(partial(self.done, response))
            return
        if participant := self.participants.records.get(store.name):
            pending = self.confirmations.pending
            response.heuristic.extend(
                t
                for t in request.vanished
                if t in pending and participant in pending[t].unacknowledged
            )
            if not request.dry_run:
                self.parts.identities.note_position(participant, request.position)
                for listed, vanished in ((response.heuristic, True), (request.applied, False)):
                    for confirmation in filter(None, map(pending.get, listed)):
                        self.confirmations.acknowledge(confirmation, participant, vanished)
        self._settle(self._look_up)

    def _settle(self, then: Callable[[], None]) -> None:
        if self.request.dry_run:
            then()
        else:
            self.effects.after_write(then)

    def _look_up(self) -> None:
        request, response = self.request, self.response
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
            self._judge_prepared(verdicts)
            self._judge_applied(verdicts)
            if (response.commit or response.abort or response.heuristic) and not request.dry_run:
                detail = (
                    f"to commit: {len(response.commit)}, to roll back: {len(response.abort)}, "
                    f"heuristic: {len(response.heuristic)}"
                )
                self.parts.audit.record(self.actor, "recover", request.store.name, detail)
            self._settle(partial(self.done, response))

        self.effects.find(found, transaction_ids=asked)

    def _judge_prepared(self, verdicts: dict[str, Verdict]) -> None:
        request, response = self.request, self.response
        answers = {
            None: response.undecided,
            Verdict.COMMITTED: response.commit,
            Verdict.ABORTED: response.abort,
            Verdict.MISSING: response.in_doubt,
        }
        participant = self.participants.records.get(request.store.name)
        for transaction_id in request.store.prepared:
            if verdict := verdicts.get(transaction_id):
                verdict = self.participants.verdict_at(request.store.name, transaction_id, verdict)
            answers[verdict].append(transaction_id)
        listed = {*request.store.prepared, *request.applied}
        unconfirmed = [
            transaction_id
            for transaction_id, confirmation in self.confirmations.pending.items()
            if participant in confirmation.unacknowledged and transaction_id not in listed
        ]
        response.unconfirmed.extend(unconfirmed[: limits.MAX_IDS_PER_MESSAGE])

    def _judge_applied(self, verdicts: dict[str, Verdict]) -> None:
        request, response = self.request, self.response
        for transaction_id in request.applied:
            verdict = verdicts.get(transaction_id, Verdict.MISSING)
            # Evidence stays while a later epoch could ask again, or while history is missing.
            if verdict is Verdict.MISSING or transaction_id in self.confirmations.pending:
                continue
            response.forget.append(transaction_id)
            if verdict is Verdict.ABORTED:
                response.heuristic.append(transaction_id)
                if not request.dry_run:
                    heuristic = Heuristic(transaction_id, request.store.name, committed=False)
                    self.confirmations.add_heuristic(heuristic)


def _check(request: ReconcileRequest) -> None:
    check_store(request.store, request.position)
    for transaction_ids in (request.store.prepared, request.applied, request.vanished):
        if len(transaction_ids) > limits.MAX_IDS_PER_MESSAGE:
            raise limits.invalid(f"Over the limit of {limits.MAX_IDS_PER_MESSAGE:,} ids in a list.")
        for transaction_id in transaction_ids:
            limits.check_transaction_id(transaction_id)
