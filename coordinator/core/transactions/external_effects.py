"""Methods with effects outside any transaction. Each call is logged before it is sent.

So after any crash the coordinator can say that running the transaction again may repeat an effect.
"""

from coordinator.core.base.records import Entry
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.transaction import IN_ONE_ROUND, Transaction
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.wire import limits
from txcoord.wire.failures import Refused, note_external, reasons


def entry_key(transaction_id: str) -> str:
    return f"external/{transaction_id}"


class ExternalEffects(TransactionPart):
    def log(self, transaction_id: str, context: CallContext | None, is_one_shot: bool) -> None:
        """Marks the transaction and those that wait for it, as a rerun of any repeats the call.

        The call is one of the transaction's one-shot calls, or else is made by its code.
        """
        own = self.transactions.open[transaction_id] if is_one_shot else None
        lineage: list[Transaction] = []
        while transaction := self.transactions.open.get(transaction_id):
            if not (transaction is own or transaction.external):
                for hook in transaction.hooks:
                    hook.check_nested_external()
            if transaction.phase in IN_ONE_ROUND:
                # A later nested call would call for that rerun, when it is no longer safe.
                self.transactions.give_up_one_round(transaction)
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
        for hook in own.hooks if own else ():
            hook.before_external()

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
