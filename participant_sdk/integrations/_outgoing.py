"""The caller's side of one request over the application's own transport (rules 8 and 9)."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

from participant_sdk._base.errors import TransactionNotAllowed
from participant_sdk._context.scope import ambient_transaction, handle_of
from participant_sdk._context.steps import external_variable
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._http import SAFE_METHODS
from txcoord.wire.failures import fail, reasons

# Calls end on whatever thread their transport uses.
_lock = threading.Lock()


def check_unnamed(method: str, origin: str, hosts: Sequence[str], *, upgrades: bool) -> None:
    """For a host that will not be sent the header, and so may only be read from (rule 21)."""
    if method in SAFE_METHODS and not upgrades:
        return
    transaction = ambient_transaction()
    if transaction is None or external_variable.get():
        return
    transaction.check_open()
    error = TransactionNotAllowed(
        f"{method} to {origin} was not sent, since an abort would not undo it. Only these hosts "
        f"join the transaction: {', '.join(hosts)}. If this one joins too, name it as it is "
        "written here. If not, send the request under TransactionOption.SUPPRESS, or from a "
        "method that is declared external."
    )
    transaction.refuse(error)


class OutgoingCall(AbstractContextManager["OutgoingCall"]):
    """One request in the ambient transaction, which cannot commit until the call has ended well.

    Use it as a `with` block around the request, and send `headers` along. Outside a transaction
    they are empty, and it does nothing.
    """

    def __init__(self) -> None:
        self._transaction = transaction = ambient_transaction()
        self.headers: dict[str, str] = {}
        if transaction is not None:
            with _lock:
                transaction.check_usable()
                self.headers = handle_of(transaction).headers()
                transaction.start_work()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.end(error)

    def fail(self, message: str, failure_header: str | None = None) -> None:
        """Dooms the transaction for an error status. Pass the reply's txcoord-failure, if any."""
        if (transaction := self._transaction) is not None:
            cause = _failure_header.decode(failure_header or "")
            transaction.doom(cause or fail(reasons.REASON_APPLICATION_ERROR, message))
        self.end()

    def end(self, error: BaseException | None = None) -> None:
        """Only the first ending counts. An error dooms the transaction."""
        with _lock:
            transaction, self._transaction = self._transaction, None
            if transaction is not None:
                transaction.end_work(error)
