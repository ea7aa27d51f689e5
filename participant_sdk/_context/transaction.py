"""The application's handle on a transaction."""

import weakref

from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import scope_variable
from txcoord.wire import ids


class Transaction:
    """What a transaction's block gives, and what `current_transaction()` returns inside it."""

    __slots__ = ("__weakref__", "_local")

    def __init__(self, local: LocalTransaction) -> None:
        self._local = local

    def __repr__(self) -> str:
        return f"<Transaction {self.id}>"

    @property
    def id(self) -> str:
        """What `Client.outcome` and the command line know it by."""
        return self._local.id

    def abort(self) -> None:
        """Lets nothing commit. The block or `run` that began the transaction ends without error.

        From inside a method, the caller gets TransactionAborted with the reason REQUESTED.
        """
        self._local.check_open()
        self._local.wants_abort = True

    def headers(self) -> dict[str, str]:
        """Headers that let one request join. Call it once for each request, and send each one."""
        local, scope = self._local, scope_variable.get()
        local.check_open()
        local.check_may_call()
        ticket = local.issue_ticket(scope.to_wire() if scope.transaction is local else None)
        return {ids.HEADER_NAME: ids.format_header(local.id, ticket)}


def handle_of(local: LocalTransaction) -> Transaction:
    """The same one for as long as anybody holds it."""
    handle: Transaction | None = None if local.handle is None else local.handle()
    if handle is None:
        handle = Transaction(local)
        # Weak, since a cycle would leave each transaction to the garbage collector.
        local.handle = weakref.ref(handle)
    return handle


def current_transaction() -> Transaction | None:
    """The transaction that the running code is part of, or None."""
    local = scope_variable.get().transaction
    return None if local is None else handle_of(local)
