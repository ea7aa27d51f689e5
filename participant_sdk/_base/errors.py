"""The SDK's exceptions, and how they cross the wire."""

from enum import StrEnum, auto

from txcoord.wire.failures import Failure, Refused, as_abort, fail, printable, reasons


class AbortReason(StrEnum):
    """Why a transaction aborted."""

    APPLICATION_ERROR = auto()
    REQUESTED = auto()
    DEADLOCK = auto()
    LOCK_UPGRADE = auto()
    LOCK_ACQUIRE_TIMEOUT = auto()
    LOCK_TIMEOUT = auto()
    PREPARE_TIMEOUT = auto()
    TRANSACTION_TIMEOUT = auto()
    READ_ONLY_VIOLATED = auto()
    ORPHAN_CALL = auto()
    CASCADE = auto()
    PARTICIPANT_UNAVAILABLE = auto()
    INTERRUPTED = auto()
    RESOURCE_ERROR = auto()
    CALL_REFUSED = auto()
    NEEDS_SEPARATE_PREPARE = auto()
    SNAPSHOT_TIMEOUT = auto()
    PARTICIPANT_IN_DOUBT = auto()


class TransactionError(Exception):
    """The base of every error about a transaction."""


class TransactionAborted(TransactionError):
    """Nothing changed, unless `external` is set. If `retryable`, running it all again may succeed.

    For an exception in a remote method, `error_type` is the name of its type.
    """

    def __init__(
        self,
        reason: AbortReason,
        message: str,
        retryable: bool | None = None,
        transaction_id: str | None = None,
        error_type: str | None = None,
    ) -> None:
        super().__init__(reason, message, retryable, transaction_id, error_type)
        code = reasons.Reason.Value(f"REASON_{reason.name}")
        self.reason = reason
        self.message = message
        self.retryable = fail(code, "", retryable=retryable).retryable
        self.transaction_id = transaction_id
        self.error_type = error_type
        #: Something is not undone: an external method may have run, or a write had to stay.
        self.external = False
        self._age = 0

    def __str__(self) -> str:
        return printable(": ".join(filter(None, (self.reason.name, self.error_type, self.message))))


class TransactionInDoubt(TransactionError):
    """It may have committed. Ask `Client.outcome`, or repeat it with the same operation id."""

    def __init__(self, transaction_id: str, operation_id: str | None = None, cause: str = ""):
        super().__init__(transaction_id, operation_id, cause)
        self.transaction_id = transaction_id
        self.operation_id = operation_id

    def __str__(self) -> str:
        return (
            f"Transaction {self.transaction_id} may or may not have committed. {self.args[2]} "
            "Ask client.outcome() later, or repeat it with the same operation id."
        )


class AlreadyCommitted(TransactionError):
    """The operation id has committed, as `transaction_id`. `result` is what it stored, if any."""

    def __init__(self, message: str, transaction_id: str = "", result: object = None) -> None:
        super().__init__(message)
        self.transaction_id = transaction_id
        self.result = result


class OperationIdConflict(TransactionError):
    """The operation id is bound to another request."""


class OperationInProgress(TransactionError):
    """Another attempt holds the operation id, and may yet commit."""


class TransactionRequired(TransactionError):
    """Something that needs a transaction, such as a JOIN method, was used outside one."""


class TransactionNotAllowed(TransactionError):
    """Something that cannot be part of a transaction was used inside one."""


class TransactionEnded(TransactionError):
    """A task outlived the block or method whose transaction it inherited."""


class UnknownMethod(TransactionError):
    """The participant has no such method."""


class UnknownParticipant(UnknownMethod):
    """No participant of that name has ever attached."""


class InvalidRequest(TransactionError):
    """Malformed, past a limit, or arguments that do not fit. Nothing changed."""


class Overloaded(TransactionError):
    """A limit on open work is reached. Nothing changed; try later."""


class CoordinatorUnavailable(TransactionError):
    """No coordinator could be reached before the deadline. Nothing was sent."""


class PermissionDenied(TransactionError):
    """The token's role or limit forbids it, or the work is another identity's."""


class Unauthenticated(PermissionDenied):
    """The token is missing, wrong or revoked."""


class UnreadableResult(TransactionError):
    """The call succeeded, but its result does not fit `returns`, or was lost with the log.

    Outside a transaction, the work has committed. Inside one, the transaction is doomed.
    """


class StateMismatch(TransactionError):
    """A value does not fit its state's class. What is stored stays as it is."""


class UnknownSaga(TransactionError):
    """No such saga started, or its retention is over."""


class SagaFinished(TransactionError):
    """The saga has ended or turned back, so a signal or a cancel comes too late."""


class SagaCompensated(TransactionError):
    """The saga turned back at `step`, an index, and all that it had done is undone.

    `reason` is the name of an AbortReason or of a refusal, or SAGA_TIMEOUT, WAIT_TIMEOUT or
    CANCELLED.
    """

    def __init__(
        self, saga_id: str, step: int, reason: str, message: str, error_type: str | None = None
    ) -> None:
        super().__init__(saga_id, step, reason, message, error_type)
        self.saga_id = saga_id
        self.step = step
        self.reason = reason
        self.message = message
        self.error_type = error_type

    def __str__(self) -> str:
        cause = f"{self.error_type or self.reason}: {self.message}"
        return printable(f"Saga {self.saga_id} turned back at step {self.step}. {cause}")


class Declined(Exception):
    """For an external method to raise when it is sure that the call had no effect.

    A saga then turns back. After any other exception it calls again, with the same key.
    """


class ResourceUnusable(Exception):
    """A participant's store cannot be used, and trying again will not help."""


_BOTH_WAYS: dict[type[TransactionError], reasons.Reason.ValueType] = {
    InvalidRequest: reasons.REASON_INVALID_REQUEST,
    UnknownParticipant: reasons.REASON_UNKNOWN_PARTICIPANT,
    UnknownMethod: reasons.REASON_UNKNOWN_METHOD,
    TransactionRequired: reasons.REASON_TRANSACTION_REQUIRED,
    TransactionNotAllowed: reasons.REASON_TRANSACTION_NOT_ALLOWED,
    Overloaded: reasons.REASON_OVERLOADED,
    PermissionDenied: reasons.REASON_PERMISSION_DENIED,
    Unauthenticated: reasons.REASON_UNAUTHENTICATED,
}
_SENT = _BOTH_WAYS | {
    TransactionEnded: reasons.REASON_ORPHAN_CALL,
    CoordinatorUnavailable: reasons.REASON_INTERRUPTED,
}
_REFUSALS = {reason: kind for kind, reason in _BOTH_WAYS.items()} | {
    reasons.REASON_UNKNOWN_TICKET: InvalidRequest,
    reasons.REASON_UNKNOWN_SAGA: UnknownSaga,
    reasons.REASON_SAGA_FINISHED: SagaFinished,
    reasons.REASON_OPERATION_ID_CONFLICT: OperationIdConflict,
    reasons.REASON_OPERATION_IN_PROGRESS: OperationInProgress,
}
_ABORTS = {reasons.Reason.Value(f"REASON_{reason.name}"): reason for reason in AbortReason}
# The coordinator turned the transaction away before anything ran.
NEVER_STARTED = (reasons.REASON_NOT_SERVING, reasons.REASON_STALE_ID)


def to_error(failure: Failure) -> TransactionError:
    if kind := _REFUSALS.get(failure.reason):
        return kind(failure.message)
    if failure.reason == reasons.REASON_ALREADY_COMMITTED:
        return AlreadyCommitted(failure.message, failure.transaction_id)
    if failure.reason == reasons.REASON_OUTCOME_UNKNOWN:
        return TransactionInDoubt(failure.transaction_id, None, failure.message)
    return to_abort(failure)


def to_abort(failure: Failure) -> TransactionAborted:
    """The error for a transaction that this failure ended."""
    if failure.reason in NEVER_STARTED:
        reason = AbortReason.INTERRUPTED
    else:
        failure = as_abort(failure)
        reason = _ABORTS.get(failure.reason, AbortReason.APPLICATION_ERROR)
    error = TransactionAborted(
        reason,
        failure.message,
        failure.retryable,
        failure.transaction_id or None,
        failure.error_type or None,
    )
    error.external = failure.external
    error._age = failure.age
    return error


def to_failure(error: BaseException) -> Failure:
    if isinstance(error, Refused):
        return error.failure
    if isinstance(error, TransactionAborted):
        failure = fail(
            reasons.Reason.Value(f"REASON_{error.reason.name}"),
            error.message,
            retryable=error.retryable,
            error_type=error.error_type or "",
        )
        failure.age = error._age
        return failure
    for kind in type(error).__mro__:
        if kind in _SENT:
            return fail(_SENT[kind], text_of(error))
    return fail(reasons.REASON_APPLICATION_ERROR, text_of(error), error_type=type(error).__name__)


def text_of(error: BaseException) -> str:
    """For an exception of the application's, whose `__str__` may itself raise."""
    try:
        return str(error)
    except Exception as second:
        return f"(Its __str__ raised {type(second).__name__}.)"
