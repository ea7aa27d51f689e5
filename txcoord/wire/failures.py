"""Builds the wire's `Failure` messages."""

from txcoord.v1 import failure_pb2
from txcoord.v1.failure_pb2 import Failure as Failure
from txcoord.v1.failure_pb2 import Reason

reasons = failure_pb2

MAX_MESSAGE_BYTES = 1000
_RETRYABLE = frozenset(
    {
        reasons.REASON_DEADLOCK,
        reasons.REASON_LOCK_UPGRADE,
        reasons.REASON_LOCK_ACQUIRE_TIMEOUT,
        reasons.REASON_LOCK_TIMEOUT,
        reasons.REASON_PREPARE_TIMEOUT,
        reasons.REASON_TRANSACTION_TIMEOUT,
        reasons.REASON_CASCADE,
        reasons.REASON_PARTICIPANT_UNAVAILABLE,
        reasons.REASON_INTERRUPTED,
        reasons.REASON_RESOURCE_ERROR,
        reasons.REASON_NEEDS_SEPARATE_PREPARE,
        reasons.REASON_SNAPSHOT_TIMEOUT,
        reasons.REASON_OVERLOADED,
        reasons.REASON_NOT_SERVING,
        reasons.REASON_STALE_ID,
        reasons.REASON_OPERATION_IN_PROGRESS,
    }
)
_NOT_UNDONE = "NotUndone"
_KNOWN = frozenset(Reason.values())


def fail(
    reason: Reason.ValueType, message: str, *, retryable: bool | None = None, error_type: str = ""
) -> Failure:
    """A failure whose text is valid UTF-8, and short enough for gRPC's metadata."""
    return Failure(
        reason=reason if reason and reason in _KNOWN else reasons.REASON_APPLICATION_ERROR,
        message=_clip(message, MAX_MESSAGE_BYTES),
        retryable=reason in _RETRYABLE if retryable is None else retryable,
        error_type=_clip(error_type, 256),
    )


def _clip(text: str, size_bytes: int) -> str:
    return text[:size_bytes].encode(errors="replace")[:size_bytes].decode(errors="ignore")


def printable(text: str) -> str:
    """For text that comes from another process, and ends up in logs and terminals."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def is_abort(failure: Failure) -> bool:
    return failure.reason < reasons.REASON_INVALID_REQUEST


def as_abort(failure: Failure) -> Failure:
    """How a transaction that this failure ended is reported from then on."""
    if is_abort(failure):
        return failure
    abort = Failure()
    abort.CopyFrom(failure)
    abort.reason = reasons.REASON_CALL_REFUSED
    abort.error_type = reason_name(failure.reason)
    return abort


def note_external(abort: Failure) -> Failure:
    """Running the transaction again could repeat an effect."""
    abort.external, abort.retryable = True, False
    return abort


def not_undone(participant: str, message: str) -> Failure:
    text = f'It has aborted, but "{participant}" cannot undo all of its work. {message}'
    return note_external(fail(reasons.REASON_RESOURCE_ERROR, text, error_type=_NOT_UNDONE))


def is_not_undone(failure: Failure) -> bool:
    return (failure.reason, failure.error_type) == (reasons.REASON_RESOURCE_ERROR, _NOT_UNDONE)


def reason_name(reason: Reason.ValueType) -> str:
    return Reason.Name(reason).removeprefix("REASON_")


class Refused(Exception):
    """Stops the handling of one request, which is answered with `failure`."""

    def __init__(self, reason: Reason.ValueType, message: str) -> None:
        super().__init__(message)
        self.failure = fail(reason, message)
