"""Operation ids: one attempt at a time, and at most one commit (rule 6)."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial

import msgspec

from coordinator.core.base.principals import scoped, unscoped
from coordinator.core.base.records import Decision, Findings
from coordinator.core.base.scopes import Scopes
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.replies import already_committed, tell_committed
from coordinator.core.transactions.transaction import CommitHook, Phase, Transaction
from txcoord.v1.coordinator_pb2 import BeginRequest, MethodCall, TransactRequest
from txcoord.wire import ids, unset
from txcoord.wire.failures import Failure, fail, reasons
from txcoord.wire.limits import check_json, invalid

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


def fingerprint(calls: Sequence[MethodCall] = (), request_json: str = "") -> str:
    """Stands for a request, whatever its spacing and key order."""
    try:
        listed = [(c.participant, c.method, _read(c.arguments_json or "{}")) for c in calls]
        canonical = _encode([listed, _read(request_json or "null")])
    except (msgspec.MsgspecError, ArithmeticError, ValueError) as error:
        raise invalid(f"The request holds JSON that cannot be read ({error}).") from None
    return hashlib.sha256(canonical).hexdigest()[:32]


def _read(text: str) -> object:
    # To leave a field alone and to set it to its default are different requests.
    return _decode(unset.into_keys(text))


def transact_fingerprint(request: TransactRequest) -> str:
    if not request.HasField("follow_ups"):
        return fingerprint(request.calls)
    enqueued, sagas = request.follow_ups.calls, request.follow_ups.sagas
    later = [
        MethodCall(participant=c.participant, method=c.method, arguments_json=c.arguments_json)
        for c in enqueued
    ]
    for call in later:
        check_json(call.arguments_json or "{}", "The arguments")
    # A saga's own operation id is bound to its steps.
    signals = [[s.saga_id, s.name, s.value_json] for s in request.follow_ups.signals]
    rest = _encode([[c.order_key for c in enqueued], [s.operation_id for s in sagas], *signals])
    return fingerprint([*request.calls, *later], rest.decode())


def begin_fingerprint(request: BeginRequest) -> str:
    """Stands for the request, and for the function if the caller has one: "REQUEST/FUNCTION"."""
    digest = fingerprint(request_json=request.request_json)
    if not request.function:
        return digest
    if request.function == ids.NAMELESS_FUNCTION:
        return f"{digest}/"
    return f"{digest}/{hashlib.sha256(request.function.encode()).hexdigest()[:16]}"


def _mismatch(operation_id: str, attempt: str | None, bound: str | None) -> Failure | None:
    """Why an attempt is no repeat of the one that committed, given their fingerprints."""
    request, has_function, function = (attempt or "").partition("/")
    bound_request, names_function, bound_function = (bound or "").partition("/")
    # A caller that sets no function need give no request, so its id is bound to neither.
    if has_function and bound == _NO_REQUEST:
        return None
    if request != bound_request:
        return conflict(operation_id)
    if function and names_function and function != bound_function:
        return fail(
            reasons.REASON_OPERATION_ID_CONFLICT,
            f'Operation id "{unscoped(operation_id)}" is bound to another function. Give each '
            "application or consumer its own namespace=. If the function was only renamed or "
            "moved, pass its old name as function_name=.",
        )
    return None


_NO_REQUEST = fingerprint()


@dataclass(eq=False, slots=True)
class Claim(CommitHook):
    """One transaction's attempt at an operation id. Its commit record binds the id."""

    operations: "Operations"
    transaction: Transaction
    # Scoped to the transaction's identity.
    operation_id: str
    fingerprint: str | None
    start: Callable[[Transaction], None]
    # It holds the id, and awaits the log. The id may have committed long ago.
    is_checking: bool = False

    def on_commit(self, decision: Decision) -> None:
        decision.operation_id, decision.fingerprint = self.operation_id, self.fingerprint
        self.operations.scopes.note(self.operation_id)

    def on_end(self, failure: Failure | None) -> None:
        self.operations.release(self)


def operation_id_of(transaction: Transaction) -> str:
    """Scoped to its identity, or empty if it has none."""
    return next((h.operation_id for h in transaction.hooks if isinstance(h, Claim)), "")


@dataclass
class Operations(TransactionPart):
    scopes: Scopes
    # The attempts at each operation id. The first holds it, and the rest wait their turn.
    attempts: dict[str, dict[Claim, None]] = field(default_factory=dict)

    def claim(
        self,
        transaction: Transaction,
        operation_id: str,
        digest: str | None,
        start: Callable[[Transaction], None],
    ) -> None:
        """Starts the transaction once it holds the id, if any, and the log has no commit for it."""
        if not operation_id:
            start(transaction)
            return
        claim = Claim(self, transaction, scoped(transaction.identity, operation_id), digest, start)
        attempts = self.attempts.setdefault(claim.operation_id, {})
        holder = next(iter(attempts), None)
        if holder and not (holder.is_checking or transaction.waits_for_duplicate):
            self._turn_away(claim, holder)
            return
        transaction.hooks += (claim,)
        attempts[claim] = None
        if len(attempts) == 1:
            self._check(claim)

    def _turn_away(self, claim: Claim, holder: Claim) -> None:
        requests = {(c.fingerprint or "").partition("/")[0] for c in (claim, holder)}
        explain = in_progress if len(requests) == 1 else conflict
        self.transactions.abort(claim.transaction, explain(claim.operation_id))

    def release(self, claim: Claim) -> None:
        attempts = self.attempts[claim.operation_id]
        was_holder = next(iter(attempts)) is claim
        del attempts[claim]
        if not attempts:
            del self.attempts[claim.operation_id]
        elif was_holder:
            self._check(next(iter(attempts)))

    def _check(self, holder: Claim) -> None:
        holder.is_checking = True
        self.effects.find(partial(self._found, holder), operation_ids=[holder.operation_id])

    def _found(self, holder: Claim, findings: Findings) -> None:
        holder.is_checking, operation_id = False, holder.operation_id
        if holder.transaction.phase is not Phase.STARTING:
            return
        decision = findings.by_operation.get(operation_id)
        if decision is None:
            for claim in list(self.attempts[operation_id]):
                if claim is not holder and not claim.transaction.waits_for_duplicate:
                    self._turn_away(claim, holder)
            holder.start(holder.transaction)
            return
        committed_id, results_json = decision.transaction_id, decision.results_json
        # The holder goes last, so that its release starts no further look-up.
        for claim in reversed(list(self.attempts[operation_id])):
            attempt = claim.transaction
            if failure := _mismatch(operation_id, claim.fingerprint, decision.fingerprint):
                self.transactions.abort(attempt, failure)
                continue
            waiters, attempt.waiters = attempt.waiters, []
            for caller in waiters:
                tell_committed(self.effects, caller, committed_id, results_json, replayed=True)
            self.transactions.abort(attempt, already_committed(committed_id))


def conflict(operation_id: str) -> Failure:
    message = f'Operation id "{unscoped(operation_id)}" is bound to a different request.'
    return fail(reasons.REASON_OPERATION_ID_CONFLICT, message)


def in_progress(operation_id: str) -> Failure:
    operation_id = unscoped(operation_id)
    message = f'Another attempt at operation "{operation_id}" may be running. Ask again later.'
    return fail(reasons.REASON_OPERATION_IN_PROGRESS, message)
