"""The calls that a transaction enqueues, and the sagas that it starts or signals (rule 25).

They are vetted once every branch has voted, counted against the limits just before the decision,
and saved in the same write as the commit record.
"""

from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.principals import Principal, denied
from coordinator.core.base.records import Decision
from coordinator.core.sagas import parsing
from coordinator.core.sagas.admission import Admission
from coordinator.core.sagas.attempt import Attempt
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.signals import Signals, read_signal
from coordinator.core.sagas.step import Signal
from coordinator.core.sagas.vetting import Case, Draft
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.transaction import CommitHook, Phase, Transaction
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire import ids, limits
from txcoord.wire.failures import Failure, Refused, reasons


@dataclass(eq=False, slots=True)
class FollowUpHook(CommitHook):
    admission: Admission
    case: Case
    is_from_step: bool

    def check_commit(self, decision: Decision) -> None:
        self.admission.check(self.case.drafts, self.is_from_step)

    def on_commit(self, decision: Decision) -> None:
        admission, by = self.admission, decision.transaction_id
        now_ms = admission.clock.elapsed_ms
        for draft in self.case.drafts:
            if draft.earlier is None:
                saga = draft.saga
                admission.start(saga, saga.id or ids.new_saga_id(now_ms, admission.random))
                saga.unseen = [by]
                saga.settle(now_ms, is_at_rest=False)
                admission.table.save(saga)

    def on_end(self, failure: Failure | None) -> None:
        self.admission.vetting.close(self.case)
        for draft in self.case.drafts:
            if self.admission.table.unfinished.get(draft.saga.id) is draft.saga:
                self.admission.runner.to_begin.append(draft.saga)


@dataclass(eq=False, slots=True)
class SignalHook(CommitHook):
    """It comes after the FollowUpHook, as it may signal a saga which that starts."""

    admission: Admission
    signals: Signals
    drafts: list[Draft]
    # Each with the id of its saga, and who sends it.
    asked: list[tuple[str, Signal, Principal]]
    _new: dict[Saga, list[Signal]] = field(default_factory=dict)

    def check_commit(self, decision: Decision) -> None:
        try:
            for saga_id, signal, who in self.asked:
                saga = self._find(saga_id, who)
                if self.signals.is_new(signal, saga):
                    # For the moment, so that the next one is checked against it.
                    saga.signals.append(signal)
                    self._new.setdefault(saga, []).append(signal)
        finally:
            for saga, new in self._new.items():
                del saga.signals[-len(new) :]

    def _find(self, saga_id: str, who: Principal) -> Saga:
        draft = next((draft for draft in self.drafts if draft.saga.id == saga_id), None)
        if draft is not None and draft.earlier is None:
            saga: Saga | None = draft.saga
        else:
            known_id = draft.earlier.id if draft and draft.earlier else saga_id
            saga = self.admission.table.unfinished.get(known_id)
        if saga is None or saga.is_enqueued:
            text = f"Saga {saga_id} has already finished, or never began."
            raise Refused(reasons.REASON_SAGA_FINISHED, text)
        if not who.owns(saga.identity):
            raise denied(f"Saga {saga.id} belongs to another identity.")
        return saga

    def on_commit(self, decision: Decision) -> None:
        admission, by = self.admission, decision.transaction_id
        undecided, unconfirmed = admission.transactions.open, admission.confirmations.pending
        for saga, new in self._new.items():
            saga.signals += new
            saga.unseen = [*(t for t in saga.unseen if t in undecided or t in unconfirmed), by]
            admission.runner.changed(saga)

    def on_end(self, failure: Failure | None) -> None:
        if failure is None:
            self.admission.runner.to_begin += self._new


@dataclass
class FollowUps(TransactionPart):
    admission: Admission
    signals: Signals

    def flush(self) -> None:
        while self.transactions.to_vet:
            transaction = self.transactions.to_vet.popleft()
            if transaction.phase is Phase.ABORTED:
                continue
            try:
                case = Case(_drafts(transaction), partial(self._vetted, transaction))
                asked = _signals(transaction)
            except Refused as refusal:
                self.transactions.on_branch_failed(transaction, refusal.failure)
                continue
            transaction.follow_ups = None
            if case.drafts:
                is_from_step = any(isinstance(hook, Attempt) for hook in transaction.hooks)
                transaction.hooks += (FollowUpHook(self.admission, case, is_from_step),)
            if asked:
                transaction.hooks += (SignalHook(self.admission, self.signals, case.drafts, asked),)
            self.admission.vetting.open(case)

    def _vetted(self, transaction: Transaction, failure: Failure | None) -> None:
        if transaction.phase is Phase.FAILING:
            return
        if failure is None:
            self.transactions.on_unanimous(transaction)
        else:
            # A method may have made the follow-up from undecided data (rule 18).
            self.transactions.on_branch_failed(transaction, failure)


def _sources(transaction: Transaction) -> list[tuple[wire.FollowUps, Principal]]:
    by_source = transaction.follow_ups or {}
    return [by_source[name] for name in (*transaction.branches, "") if name in by_source]


def _signals(transaction: Transaction) -> list[tuple[str, Signal, Principal]]:
    asked = []
    for message, who in _sources(transaction):
        for request in message.signals:
            limits.check_saga_id(request.saga_id)
            asked.append((request.saga_id, read_signal(request), who))
    return asked


def _drafts(transaction: Transaction) -> list[Draft]:
    sources, context = _sources(transaction), transaction.context
    number = sum(len(each.calls) + len(each.sagas) + len(each.signals) for each, _ in sources)
    if number > limits.MAX_FOLLOW_UPS:
        raise limits.invalid(
            f"A transaction may enqueue or start {limits.MAX_FOLLOW_UPS:,} calls and sagas, "
            f"not {number:,}."
        )
    size_bytes = sum(message.ByteSize() for message, _ in sources)
    limits.check_size(size_bytes, "The transaction's enqueued calls and sagas")
    if number and context and context.read_only:
        text = "A read-only transaction can neither enqueue a call nor start or signal a saga."
        raise Refused(reasons.REASON_READ_ONLY_VIOLATED, text)
    drafts = []
    for message, who in sources:
        own = [Draft(parsing.enqueued_call(c, who.identity), c.ByteSize()) for c in message.calls]
        own += (Draft(parsing.saga(s, who.identity), s.ByteSize()) for s in message.sagas)
        for draft in own:
            saga = draft.saga
            parsing.check_reach(who, [saga.function] if saga.function else saga.steps)
            if context and not saga.traceparent:
                parsing.trace(saga, context)
        drafts += own
    return _with_ids(transaction.id, drafts)


def _with_ids(transaction_id: str, drafts: list[Draft]) -> list[Draft]:
    """A saga that the transaction starts twice is started once."""
    firsts: dict[str, Draft] = {}
    for draft in drafts:
        saga = draft.saga
        if saga.is_enqueued:
            continue
        if not saga.operation_id:
            raise limits.invalid("A saga that a transaction starts needs an operation id.")
        saga.id = ids.saga_id_in(transaction_id, saga.operation_id)
        first = firsts.setdefault(saga.id, draft).saga
        if (first.identity, first.fingerprint) != (saga.identity, saga.fingerprint):
            text = f'The transaction starts two sagas with operation id "{saga.operation_id}".'
            raise Refused(reasons.REASON_OPERATION_ID_CONFLICT, text)
    return [draft for draft in drafts if firsts.get(draft.saga.id, draft) is draft]
