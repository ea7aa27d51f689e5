"""One HTTP request on the wire: whether it may be sent, its header, and how its call ends."""

import contextlib
from collections.abc import Iterator
from typing import Self

from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.integrations._outgoing import OutgoingCall


def check_sender(built_in: LocalTransaction | None) -> None:
    """A built request is only a value, which may be sent later or under SUPPRESS."""
    scope = scope_variable.get()
    if built_in is not None and not built_in.is_closed and scope.parent_id != built_in.id:
        scope.check_inside(built_in)


class Hop:
    """Each redirect is another, with a header of its own or none.

    `redirected` is the call that a 307 or 308 left open. This hop does its work, and ends it.
    Until a redirect is followed, its open call stops the commit.
    """

    def __init__(self, redirected: OutgoingCall | None) -> None:
        self._redirected = redirected
        self._call: OutgoingCall | None = None

    def headers(self) -> dict[str, str]:
        """For a host that joins. Empty outside a transaction."""
        if not ambient_transaction():
            return {}
        self._call = OutgoingCall()
        return self._call.headers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._redirected is not None:
            self._redirected.end(error)
        if self._call is not None and error is not None:
            self._call.end(error)

    def answered(self, status: int, title: str, failure_header: str | None) -> OutgoingCall | None:
        """The call, if it is still open: until its body is read, or its redirect is followed."""
        call = self._call or self._redirected
        if call is self._redirected:
            self._redirected = None
        if call is None or status < 400:
            return call
        call.fail(f"{title} answered {status}.", failure_header if self._call else None)
        return None


@contextlib.contextmanager
def reading(call: OutgoingCall) -> Iterator[None]:
    """A failure to read the body dooms the transaction."""
    try:
        yield
    except GeneratorExit:
        # The reader has seen enough. If the service had not finished, its vote says so.
        raise
    except BaseException as error:
        call.end(error)
        raise
