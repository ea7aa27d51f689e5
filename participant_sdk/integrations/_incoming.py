"""The service's side of one request that came with a txcoord-context header (rules 8 and 9)."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Self

from participant_sdk._base.errors import (
    AbortReason,
    InvalidRequest,
    Overloaded,
    TransactionAborted,
    TransactionError,
    TransactionRequired,
    to_failure,
)
from participant_sdk._context.scope import TOP, Scope, ambient, scope_variable
from participant_sdk._participant.joining import Joining
from participant_sdk._participant.participant import Participant, ready
from txcoord.wire.failures import fail, reasons

#: Set while a relayed request is served, which must not be passed on again.
is_relayed = ContextVar("txcoord_is_relayed", default=False)
_AS_IT_IS = contextlib.nullcontext()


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

    @classmethod
    def for_no_header(cls, participant: Participant) -> Self:
        return cls(
            TransactionRequired(
                f'"{participant.name}" serves this request only in its caller\'s transaction, '
                "but it came with no txcoord-context header. Send it from the transaction's "
                "own task, by a client that passes the header to this host."
            )
        )


def fresh_scope() -> contextlib.AbstractContextManager[None]:
    """A server may hand one request's context on to the next on that connection."""
    transaction = scope_variable.get().transaction
    return ambient(TOP) if transaction and transaction.is_closed else _AS_IT_IS


async def join(
    participant: Participant, headers: Sequence[str], kind: str
) -> tuple[Joining, Scope]:
    """Raises NotJoined, or Elsewhere if the request must be relayed."""
    if not headers:
        raise NotJoined.for_no_header(participant)
    try:
        if len(headers) > 1:
            raise InvalidRequest("Send one txcoord-context header, not several.")
        joining = Joining(await ready(participant), headers[0])
        return joining, await joining.enter("" if is_relayed.get() else kind)
    except TransactionError as error:
        raise NotJoined(error) from None


def cut_short() -> TransactionAborted:
    return TransactionAborted(AbortReason.ORPHAN_CALL, "A handler ended before its reply did.")


@contextlib.asynccontextmanager
async def joined(
    participant: Participant, headers: Sequence[str], kind: str
) -> AsyncIterator[Joining]:
    """Raises as `join` does. A call that the body does not finish dooms the transaction."""
    joining, scope = await join(participant, headers, kind)
    try:
        with ambient(scope):
            yield joining
    except BaseException as error:
        await joining.finish(error)
        raise
    await joining.finish(cut_short())
