"""Methods with effects outside any transaction. Each call is logged before it is sent.

So after any crash the coordinator can say that running the transaction again may repeat an effect.
"""

from collections.abc import Callable
from dataclasses import dataclass

from coordinator.core.clock import Clock
from coordinator.core.deciding import Transactions
from coordinator.core.effects import Effects
from coordinator.core.history import History
from coordinator.core.records import Entry
from coordinator.core.settings import Settings
from coordinator.core.transaction import Phase, Transaction
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.wire import limits
from txcoord.wire.failures import Refused, note_external, reasons


def entry_key(transaction_id: str) -> str:
    return f"external/{transaction_id}"


@dataclass
class Externals:
    settings: Settings
    clock: Clock
    effects: Effects
    history: History
    transactions: Transactions
    rerun_in_two_rounds: Callable[[Transaction], None]

    def log_listed(self, transaction: Transaction, then: Callable[[], None]) -> None:
        """For a transaction that lists an external method."""
        self._log(transaction.id, transaction.context, then, transaction)

    def log_call(
        self, transaction_id: str, context: CallContext | None, then: Callable[[], None]
    ) -> None:
        """For a call by the transaction's code, whether it joins or not."""
        self._log(transaction_id, context, then, None)

    def _log(
        self,
        transaction_id: str,
        context: CallContext | None,
        then: Callable[[], None],
        lister: Transaction | None,
    ) -> None:
        """Marks the transaction and those that wait for it, as a rerun of any repeats the call."""
        lineage: list[Transaction] = []
        while transaction := self.transactions.open.get(transaction_id):
            if transaction.rider and not (transaction is lister or transaction.external):
                raise Refused(
                    reasons.REASON_TRANSACTION_NOT_ALLOWED,
                    "A saga step that calls an external method must itself be declared external, "
                    "and pass its idempotency key on.",
                )
            if transaction.one_round and transaction.phase is Phase.PREPARING:
                # A later nested call would call for that rerun, when it is no longer safe.
                self.rerun_in_two_rounds(transaction)
                raise Refused(reasons.REASON_ORPHAN_CALL, "The calling transaction starts again.")
            lineage.append(transaction)
            transaction_id = transaction.context.parent_id if transaction.context else ""
            if len(lineage) > limits.MAX_CALL_DEPTH:
                transaction_id = ""
        if transaction_id:
            self._mark_ended(transaction_id, context)
        for transaction in lineage:
            transaction.external = True
            self._put(transaction.id)
        if lister is not None and lister.rider is not None:
            lister.rider.before_external()
        self.effects.when_durable(then)

    def note_effect(self, transaction_id: str) -> None:
        """For an effect that has already happened. Those that wait for it must not rerun either."""
        for _ in range(limits.MAX_CALL_DEPTH):
            transaction = self.transactions.open.get(transaction_id)
            if transaction is None:
                break
            transaction.external = True
            self._put(transaction_id)
            transaction_id = transaction.context.parent_id if transaction.context else ""
        if transaction_id:
            self._mark_ended(transaction_id, None)

    def _mark_ended(self, transaction_id: str, context: CallContext | None) -> None:
        if abort := self.history.recent_abort(transaction_id):
            # Whoever called that method has been told that nothing ran, and may run it again.
            if context is not None and context.depth:
                message = f"The calling method's transaction {transaction_id} has aborted."
                raise Refused(reasons.REASON_ORPHAN_CALL, message)
            identity = self.history.identity_of_abort(transaction_id)
            self.history.remember(transaction_id, note_external(abort), identity)
        self._put(transaction_id)

    def _put(self, transaction_id: str) -> None:
        retention_s = max(self.settings.retention_s, self.settings.operation_retention_s)
        expires_ms = self.clock.elapsed_ms + round(retention_s * 1000)
        self.effects.put_entry(Entry(entry_key(transaction_id), "external call", "", expires_ms))
