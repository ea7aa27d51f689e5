"""How one thread's connection to one alias stands in one transaction."""

from types import SimpleNamespace
from typing import Any

from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionNotAllowed,
    text_of,
)
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk.integrations.django import _participants
from participant_sdk.sql._django.gate import BranchConnection


def posing_as_atomic() -> dict[str, Any]:
    """The attributes of a connection on which an outer `atomic` block is open."""
    return {
        "autocommit": False,
        "in_atomic_block": True,
        "commit_on_exit": True,
        "savepoint_ids": [],
        "atomic_blocks": [SimpleNamespace(_from_testcase=False)],
        "needs_rollback": False,
        "rollback_exc": None,
        "closed_in_transaction": False,
        "run_on_commit": [],
    }


class Inside:
    def __init__(self, own: dict[str, Any], transaction: LocalTransaction) -> None:
        """`own` holds the connection's attributes as they are outside."""
        self.transaction = transaction
        self.alias: str = own["alias"]
        self.wants_rollback = False
        self._own = own
        self._gate: BranchConnection | None = None
        # TestCase keeps its rows in a transaction of its own, which no branch could see into.
        self.is_rehearsal = any(block._from_testcase for block in own["atomic_blocks"])
        self.attributes = own if self.is_rehearsal else posing_as_atomic()
        self.depth = len(self.attributes["savepoint_ids"])
        if self.is_rehearsal:
            self._rehearse()
        transaction.on_close.append(self._check)

    @property
    def gate(self) -> BranchConnection:
        if self._gate is None:
            try:
                self._gate = self._connect()
            except Exception as error:
                self.transaction.refuse(error)
        return self._gate

    def _connect(self) -> BranchConnection:
        own = self._own
        if own["in_atomic_block"] or (own["connection"] is not None and not own["autocommit"]):
            raise TransactionNotAllowed(
                f"Django has a transaction of its own open on {self.alias!r}, whose rollback "
                "could not undo this one. Put txcoord's atomic() outside transaction.atomic(), "
                "and move ATOMIC_REQUESTS from DATABASES to TXCOORD."
            )
        return _participants.open_database(self.alias).connect(self.transaction)

    def _check(self) -> None:
        """As the transaction's code ends."""
        transaction, attributes, alias = self.transaction, self.attributes, self.alias
        if len(attributes["savepoint_ids"]) > self.depth:
            message = f"A transaction.atomic() block on {alias!r} outlasted its transaction."
            transaction.doom_by(TransactionAborted(AbortReason.ORPHAN_CALL, message, False))
        elif attributes["needs_rollback"] and self.wants_rollback:
            transaction.wants_abort = True
            transaction.doom_by(TransactionAborted(AbortReason.REQUESTED, "set_rollback(True)"))
        elif attributes["needs_rollback"]:
            cause = attributes["rollback_exc"]
            transaction.doom_by(
                TransactionAborted(
                    AbortReason.APPLICATION_ERROR,
                    f"An error on {alias!r} was caught with no transaction.atomic() block around "
                    f"what raised it. {text_of(cause) if cause else ''}".strip(),
                    error_type=type(cause).__name__ if cause else None,
                )
            )

    def _rehearse(self) -> None:
        """Makes the transaction a savepoint in the test's own."""
        own, name = self._own, f"txcoord_{id(self)}"
        connection, hooks = own["connection"], list(own["run_on_commit"])

        def run(sql: str) -> None:
            with connection.cursor() as cursor:
                cursor.execute(sql)

        def undo() -> None:
            run(f"ROLLBACK TO SAVEPOINT {name}")
            own.update(needs_rollback=False, run_on_commit=hooks)

        run(f"SAVEPOINT {name}")
        self.transaction.on_abort.append(undo)
