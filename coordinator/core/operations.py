"""Operation ids: one attempt at a time, and at most one commit (rule 6)."""

import hashlib
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial

import msgspec

from coordinator.core.access import unscoped
from coordinator.core.deciding import Transactions, in_progress
from coordinator.core.effects import Effects
from coordinator.core.records import Findings
from coordinator.core.replies import already_committed, tell_committed
from coordinator.core.transaction import Phase, Transaction
from txcoord.v1.coordinator_pb2 import BeginRequest, MethodCall
from txcoord.wire import ids
from txcoord.wire.failures import Failure, fail, reasons
from txcoord.wire.limits import invalid

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


def fingerprint(calls: Sequence[MethodCall] = (), request_json: str = "") -> str:
    """Stands for a request, whatever its spacing and key order."""
    try:
        listed = [(c.participant, c.method, _decode(c.arguments_json or "{}")) for c in calls]
        canonical = _encode([listed, _decode(request_json or "null")])
    except (msgspec.MsgspecError, ArithmeticError, ValueError) as error:
        raise invalid(f"The request holds JSON that cannot be read ({error}).") from None
    return hashlib.sha256(canonical).hexdigest()[:32]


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


class Operations:
    def __init__(
        self, effects: Effects, transactions: Transactions, start: Callable[[Transaction], None]
    ) -> None:
        self._effects = effects
        self._transactions = transactions
        self._start = start
        # The attempts at each operation id. The first holds it, and the rest wait their turn.
        self.attempts: dict[str, dict[Transaction, None]] = {}
        # Holders that await the log. Their operation id may have committed long ago.
        self._checking: set[Transaction] = set()
        transactions.on_release = self._release

    def claim(self, transaction: Transaction, operation_id: str) -> None:
        """Starts the transaction once it holds the id and the log shows no commit for it."""
        attempts = self.attempts.setdefault(operation_id, {})
        if attempts and not transaction.waits_for_duplicate:
            holder = next(iter(attempts))
            if holder not in self._checking:
                self._turn_away(transaction, holder, operation_id)
                return
        transaction.operation_id = operation_id
        attempts[transaction] = None
        if len(attempts) == 1:
            self._check(transaction, operation_id)

    def _turn_away(self, transaction: Transaction, holder: Transaction, operation_id: str) -> None:
        requests = {(t.fingerprint or "").partition("/")[0] for t in (transaction, holder)}
        failure = in_progress(operation_id) if len(requests) == 1 else conflict(operation_id)
        self._transactions.abort(transaction, failure)

    def _release(self, transaction: Transaction) -> None:
        operation_id = transaction.operation_id or ""
        attempts = self.attempts[operation_id]
        was_holder = next(iter(attempts)) is transaction
        del attempts[transaction]
        if not attempts:
            del self.attempts[operation_id]
        elif was_holder:
            self._check(next(iter(attempts)), operation_id)

    def _check(self, holder: Transaction, operation_id: str) -> None:
        self._checking.add(holder)
        self._effects.find_operation(operation_id, partial(self._found, holder, operation_id))

    def _found(self, holder: Transaction, operation_id: str, findings: Findings) -> None:
        self._checking.discard(holder)
        if holder.phase is not Phase.STARTING:
            return
        decision = findings.by_operation.get(operation_id)
        if decision is None:
            for attempt in list(self.attempts[operation_id]):
                if attempt is not holder and not attempt.waits_for_duplicate:
                    self._turn_away(attempt, holder, operation_id)
            self._start(holder)
            return
        # The holder goes last, so that its release starts no further look-up.
        for attempt in reversed(list(self.attempts[operation_id])):
            if failure := _mismatch(operation_id, attempt.fingerprint, decision.fingerprint):
                self._transactions.abort(attempt, failure)
                continue
            waiters, attempt.waiters = attempt.waiters, []
            for caller in waiters:
                tell_committed(
                    self._effects,
                    caller,
                    decision.transaction_id,
                    decision.results_json,
                    replayed=True,
                )
            self._transactions.abort(attempt, already_committed(decision.transaction_id))


def conflict(operation_id: str) -> Failure:
    message = f'Operation id "{unscoped(operation_id)}" is bound to a different request.'
    return fail(reasons.REASON_OPERATION_ID_CONFLICT, message)
