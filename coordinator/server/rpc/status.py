"""Turns failures into gRPC statuses."""

from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from txcoord.wire.failures import Failure, is_abort, reason_name, reasons

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    reasons.REASON_INVALID_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    reasons.REASON_UNKNOWN_PARTICIPANT: grpc.StatusCode.NOT_FOUND,
    reasons.REASON_UNKNOWN_METHOD: grpc.StatusCode.NOT_FOUND,
    reasons.REASON_UNKNOWN_TICKET: grpc.StatusCode.NOT_FOUND,
    reasons.REASON_UNKNOWN_SAGA: grpc.StatusCode.NOT_FOUND,
    reasons.REASON_UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    reasons.REASON_PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    reasons.REASON_OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    reasons.REASON_NOT_SERVING: grpc.StatusCode.UNAVAILABLE,
    reasons.REASON_OPERATION_IN_PROGRESS: grpc.StatusCode.UNAVAILABLE,
    reasons.REASON_ALREADY_COMMITTED: grpc.StatusCode.ALREADY_EXISTS,
    reasons.REASON_OPERATION_ID_CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
}


async def abort_with(context: Context, failure: Failure, *, in_doubt: bool = False) -> NoReturn:
    # With no ErrorInfo, the status means in doubt.
    if failure.reason == reasons.REASON_OUTCOME_UNKNOWN:
        await context.abort(grpc.StatusCode.NOT_FOUND, failure.message)
    code = (
        grpc.StatusCode.ABORTED
        if is_abort(failure)
        else _CODES.get(failure.reason, grpc.StatusCode.FAILED_PRECONDITION)
    )
    if in_doubt:
        await context.abort(code, failure.message)
    metadata = {
        "retryable": str(failure.retryable).lower(),
        "transaction_id": failure.transaction_id,
        "error_type": failure.error_type,
        "external": "true" if failure.external else "",
        "age": str(failure.age or ""),
    }
    info = error_details_pb2.ErrorInfo(
        domain="txcoord",
        reason=reason_name(failure.reason),
        metadata={key: value for key, value in metadata.items() if value},
    )
    status = status_pb2.Status(code=code.value[0], message=failure.message)
    status.details.add().Pack(info)
    await context.abort(code, failure.message, rpc_status.to_status(status).trailing_metadata)


async def abort_in_doubt(context: Context) -> NoReturn:
    await context.abort(
        grpc.StatusCode.UNAVAILABLE,
        "The coordinator's epoch ended before it could answer. Ask for the outcome.",
    )
