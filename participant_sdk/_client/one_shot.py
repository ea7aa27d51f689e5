"""Transactions that are one request: `transact`, and a call from outside any transaction."""

import copy
from collections.abc import Awaitable, Sequence
from typing import Any

from participant_sdk._base import metrics
from participant_sdk._base.calls import fill
from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import (
    NEVER_STARTED,
    CoordinatorUnavailable,
    InvalidRequest,
    PermissionDenied,
    TransactionInDoubt,
    UnreadableResult,
    to_abort,
    to_error,
)
from participant_sdk._base.options import Call
from participant_sdk._base.values import codec
from participant_sdk._client import standing
from participant_sdk._client.interactive import Options, is_admitted
from participant_sdk._client.outcomes import ask_outcome, resolve
from participant_sdk._client.retry import VICTIMS, Retries
from participant_sdk._context import tracing
from participant_sdk._context.accounting import GRACE_S
from participant_sdk._context.scope import Scope, scope_variable
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Failure, fail, is_abort, reasons

_MAX_SHAPES = 1000


async def transact(
    connection: Connection, calls: list[Call], options: Options, attempts: int | None
) -> list[Any]:
    scope, operation_id = scope_variable.get(), options.operation_id
    full_id = operation_id and connection.namespace.full(operation_id)
    request = transact_request(calls, full_id)
    if connection.nesting and _shape(calls) in connection.nesting:
        request.transact.separate_prepare = True
    began_s, retries = connection.now_s(), None
    while True:
        if connection.pacing.windows:
            retries = retries or _retries(connection, calls, attempts, options, began_s)
            async with retries:
                ending = await attempt(connection, request, options, scope)
        else:
            ending = await attempt(connection, request, options, scope)
        if not isinstance(ending, Failure):
            connection.budget.earn()
            return [
                codec.decode_result(result, call.returns)
                for result, call in zip(ending, calls, strict=True)
            ]
        if ending.reason == reasons.REASON_OVERLOADED:
            # At once, as refusals come when CPU is scarcest.
            raise to_error(ending)
        # The last request may still be queued, and must keep its id.
        request = copy.deepcopy(request)
        if ending.reason == reasons.REASON_NEEDS_SEPARATE_PREPARE:
            request.transact.separate_prepare = True
            if len(connection.nesting) < _MAX_SHAPES:
                connection.nesting.add(_shape(calls))
            if not ending.external:
                continue
        elif ending.reason == reasons.REASON_DEADLOCK:
            request.transact.in_order = len({call.participant for call in calls}) > 1
        retries = retries or _retries(connection, calls, attempts, options, began_s)
        if not await retries.pause(ending):
            raise to_error(ending)
        options.age = retries.age


def _retries(
    connection: Connection,
    calls: list[Call],
    attempts: int | None,
    options: Options,
    began_s: float,
) -> Retries:
    kind = None if is_admitted(scope_variable.get()) else _shape(calls)
    return Retries(connection, attempts, options.timeout_s, began_s, kind)


def _shape(calls: list[Call]) -> tuple[tuple[str, str], ...]:
    return tuple(dict.fromkeys((call.participant, call.method) for call in calls))


async def call_outside(
    connection: Connection, call: Call, timeout_s: float | None, scope: Scope
) -> Any:
    options = Options(timeout_s)
    kind = None if is_admitted(scope) else (call.participant, call.method)
    retries = Retries(connection, None, options.timeout_s, connection.now_s(), kind)
    while True:
        request = call_request(call)
        async with retries:
            ending = await attempt(connection, request, options, scope)
        if not isinstance(ending, Failure):
            return codec.decode_result(ending[0], call.returns)
        if ending.reason == reasons.REASON_INTERRUPTED:
            # The coordinator keeps no record of a call that runs without a transaction.
            ending.retryable = False
            ending.message += " If the method runs without one, it may have had effects."
        # Only a call that had a transaction of its own can be a retryable victim.
        if not (ending.reason in (*NEVER_STARTED, *VICTIMS) and await retries.pause(ending)):
            raise to_error(ending)
        options.age = retries.age


def transact_request(calls: Sequence[Call], operation_id: str | None) -> wire.Request:
    if not 0 < len(calls) <= limits.MAX_CALLS:
        raise InvalidRequest(f"List from 1 to {limits.MAX_CALLS:,} calls, not {len(calls):,}.")
    request = wire.Request()
    transact = request.transact
    size_bytes = 0
    for call in calls:
        size_bytes += fill(transact.calls.add(), call, is_bound=operation_id is not None)
        if size_bytes > limits.MAX_VALUE_BYTES:
            raise InvalidRequest("The calls are over the limit of 1 MiB in all.")
    if operation_id is not None:
        transact.operation_id = operation_id
    return request


def call_request(call: Call) -> wire.Request:
    request = wire.Request()
    fill(request.call, call, is_bound=False)
    return request


def attempt(
    connection: Connection, request: wire.Request, options: Options, outer: Scope
) -> Awaitable[Sequence[str] | Failure]:
    sending = _attempt(connection, request, options, outer)
    return sending if tracing.spans is None else tracing.spans.one_shot(request, sending)


async def _attempt(
    connection: Connection, request: wire.Request, options: Options, outer: Scope
) -> Sequence[str] | Failure:
    """Sends the request under a new id. Returns the results of a commit, or why there was none."""
    is_call = request.HasField("call")
    route = tuple([c.participant for c in ((request.call,) if is_call else request.transact.calls)])
    now_s = began_s = connection.now_s()
    if standing.needs_check():
        await standing.check(connection, route, options.timeout_s)
        now_s = connection.now_s()
    session = connection.ready(now_s)
    if session is None:
        deadline_s = began_s + (options.timeout_s or connection.timeout_s)
        session = await connection.wait(deadline_s, admitted=is_admitted(outer))
        now_s = connection.now_s()
    admission = session.admission
    if (refusal := admission.enter(route, session.latest, now_s)) is not None:
        metrics.refusals.inc()
        return refusal
    timeout_s = options.timeout_s or connection.timeout_s
    left_s = began_s + timeout_s - now_s if options.timeout_s else timeout_s
    try:
        transaction_id = connection.new_id(session)
        if is_call:
            request.call.new_transaction_id = transaction_id
            options.fill(request.call.options, outer, left_s)
        else:
            request.transact.transaction_id = transaction_id
            options.fill(request.transact.options, outer, left_s)
        reply = await session.ask(request, now_s + left_s + GRACE_S)
    finally:
        admission.leave(route)
    if reply is None or reply.HasField("failure"):
        if reply is None or reply.failure.reason == reasons.REASON_OUTCOME_UNKNOWN:
            ending = await _recover(connection, transaction_id, options.operation_id, timeout_s)
        else:
            ending = reply.failure
            if ending.reason == reasons.REASON_OVERLOADED and not ending.nested:
                admission.note_refusal(route, ending, connection.now_s())
        if isinstance(ending, Failure):
            if is_abort(ending):
                metrics.count_abort(to_abort(ending).reason)
            return ending
        results = ending
    else:
        results = [reply.call.result_json] if is_call else reply.transact.results_json
    metrics.committed.inc()
    return results


async def _recover(
    connection: Connection, transaction_id: str, operation_id: str | None, timeout_s: float
) -> Sequence[str] | Failure:
    response = await resolve(connection, transaction_id, operation_id, timeout_s)
    if response.outcome == wire.OUTCOME_COMMITTED:
        if not response.results_json:
            raise UnreadableResult(
                f"Transaction {transaction_id} has committed, so do not repeat it. Its results "
                "were lost with the coordinator's log, and an operator decided it."
            )
        return response.results_json
    failure = response.failure
    if operation_id is None:
        return failure
    # This attempt changed nothing, but it may have been the duplicate of one that did.
    query = wire.GetOutcomeRequest(operation_id=connection.namespace.full(operation_id))
    try:
        operation = await ask_outcome(connection, query, connection.now_s() + timeout_s)
    except (CoordinatorUnavailable, PermissionDenied) as error:
        raise TransactionInDoubt(transaction_id, operation_id, str(error)) from None
    if operation.outcome == wire.OUTCOME_UNKNOWN:
        return failure
    # Sent again, it would run if the attempt that now holds the id aborted.
    if failure.external and operation.outcome != wire.OUTCOME_COMMITTED:
        return failure
    return fail(reasons.REASON_NOT_SERVING, "The reply was lost.")
