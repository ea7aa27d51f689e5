"""The service's side of one request that came with a txcoord-context header (rules 8 and 9)."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from enum import Enum

from participant_sdk._base.errors import (
    AbortReason,
    InvalidRequest,
    Overloaded,
    TransactionAborted,
    TransactionError,
    TransactionRequired,
    to_failure,
)
from participant_sdk._context.scope import TOP, ambient, scope_variable
from participant_sdk._participant.joining import Joining
from participant_sdk._participant.participant import Participant
from txcoord.wire.failures import fail, reasons


class Fault(Enum):
    """The values are HTTP statuses."""

    NO_HEADER = 428
    BAD_HEADER = 400
    ABORTED = 409
    UNAVAILABLE = 503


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


def fresh_scope() -> contextlib.AbstractContextManager[None]:
    """A server may hand one request's context on to the next on that connection."""
    scope = scope_variable.get()
    return ambient(TOP if scope.transaction and scope.transaction.is_closed else scope)


@contextlib.asynccontextmanager
async def joined(participant: Participant, headers: Sequence[str]) -> AsyncIterator[Joining]:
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
        yield joining
        await joining.finish(
            TransactionAborted(AbortReason.ORPHAN_CALL, "A handler ended before its reply did.")
        )
