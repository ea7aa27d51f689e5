"""The service's side of one request that came with a txcoord-context header (rules 8 and 9)."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from enum import Enum, auto

from participant_sdk._base.errors import (
    AbortReason,
    InvalidRequest,
    Overloaded,
    TransactionAborted,
    TransactionError,
    TransactionRequired,
    to_failure,
)
from participant_sdk._context.scope import TOP, scope_variable
from participant_sdk._participant.joining import Joining
from participant_sdk._participant.participant import Participant
from txcoord.wire.failures import Failure, fail, reasons


class Fault(Enum):
    NO_HEADER = auto()
    BAD_HEADER = auto()
    ABORTED = auto()
    UNAVAILABLE = auto()


class NotJoined(Exception):
    """The handler must not run. It holds nothing of the transaction's: the sender is unproven."""

    def __init__(self, error: TransactionError) -> None:
        cause = to_failure(error)
        if isinstance(error, Overloaded) or cause.reason == reasons.REASON_PARTICIPANT_UNAVAILABLE:
            self.fault, text = Fault.UNAVAILABLE, "The service cannot join transactions just now."
        elif isinstance(error, TransactionAborted):
            self.fault = Fault.ABORTED
            text = f"The transaction of the txcoord-context header aborted: {error.reason.name}."
        elif isinstance(error, TransactionRequired):
            self.fault, text = Fault.NO_HEADER, str(error)
        else:
            self.fault, text = Fault.BAD_HEADER, str(error)
        super().__init__(text)
        self.failure = fail(cause.reason, text, retryable=cause.retryable)
        self.failure.age = cause.age


class IncomingCall:
    def __init__(self, joining: Joining) -> None:
        self._joining = joining
        self.transaction = joining.transaction

    async def finish(self, error: BaseException | None = None) -> Failure | None:
        """Ends the call, if it is still open. Returns why the transaction is doomed, if it is."""
        with contextlib.suppress(TransactionAborted):
            await self._joining.finish(error)
        return self._joining.failure

    async def fail(self, message: str) -> Failure | None:
        """Ends the call for an error status. An earlier failure stays the cause."""
        self.transaction.doom(fail(reasons.REASON_APPLICATION_ERROR, message))
        return await self.finish()


@contextlib.contextmanager
def fresh_scope() -> Iterator[None]:
    """A server may hand one request's context on to the next on that connection."""
    scope = scope_variable.get()
    token = scope_variable.set(TOP if scope.transaction and scope.transaction.is_closed else scope)
    try:
        yield
    finally:
        scope_variable.reset(token)


@contextlib.asynccontextmanager
async def joined(participant: Participant, headers: Sequence[str]) -> AsyncIterator[IncomingCall]:
    """Raises NotJoined. A call that the body does not finish dooms the transaction."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            if not headers:
                raise TransactionRequired(
                    f'"{participant.name}" serves this request only in its caller\'s transaction, '
                    "but it came with no txcoord-context header. Send it from the transaction's "
                    "own task, by a client that passes the header to this host."
                )
            if len(headers) > 1:
                raise InvalidRequest("Send one txcoord-context header, not several.")
            joining = participant.join(headers[0])
            await stack.enter_async_context(joining)
        except TransactionError as error:
            raise NotJoined(error) from None
        yield (call := IncomingCall(joining))
        await call.finish(
            TransactionAborted(AbortReason.ORPHAN_CALL, "A handler ended before its reply did.")
        )
