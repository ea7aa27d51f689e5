"""Transactions that the caller's own code drives: begin, calls, then commit or abort."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any, cast

from participant_sdk._base import metrics
from participant_sdk._base.calls import check_timeout
from participant_sdk._base.connection import ASK_AGAIN_S, Connection
from participant_sdk._base.errors import (
    NEVER_STARTED,
    AlreadyCommitted,
    InvalidRequest,
    OperationInProgress,
    TransactionNotAllowed,
    TransactionRequired,
    to_abort,
    to_error,
)
from participant_sdk._base.operation_ids import NO_REQUEST
from participant_sdk._base.options import TransactionOption
from participant_sdk._base.values import codec
from participant_sdk._client import standing
from participant_sdk._client.outcomes import resolve
from participant_sdk._context import follow_ups, tracing
from participant_sdk._context.accounting import GRACE_S, LocalTransaction, lost
from participant_sdk._context.scope import TOP, Scope
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire import ids
from txcoord.wire.failures import is_abort, reasons


@dataclass(slots=True)
class Options:
    """What a caller asks of a new transaction."""

    timeout_s: float | None = None
    read_only: bool = False
    exclusive: bool = False
    operation_id: str | None = None
    request: object = None
    wait: bool = True
    age: int = 0
    function_name: str = ""

    def __post_init__(self) -> None:
        check_timeout(self.timeout_s)
        if self.operation_id is not None:
            codec.check_name(self.operation_id, "operation id")
            if self.request is NO_REQUEST:
                raise InvalidRequest(
                    "An operation id needs request=, the value that it stands for, so that other "
                    "work under the same id is refused and not skipped. If the id alone says what "
                    "the work is, pass request=None."
                )

    def scope(self, outer: Scope, transaction: LocalTransaction | None) -> Scope:
        outside = outer.outside()
        # Code that has no transaction passes its own restrictions on to each one that it begins.
        inherits = outer.transaction is None
        return Scope(
            transaction,
            self.read_only or (inherits and outer.read_only),
            self.exclusive or (inherits and outer.exclusive),
            outside.depth,
            outside.parent_id,
            outside.suppressed,
        )

    def fill(self, options: wire.TransactionOptions, outer: Scope, left_s: float) -> None:
        """Touches the message only where a default does not do."""
        if self.timeout_s is not None:
            options.timeout_ms = max(1, round(left_s * 1000))
        if self.read_only or self.exclusive or outer is not TOP:
            options.context.CopyFrom(self.scope(outer, None).to_wire())
        if tracing.spans is not None:
            tracing.spans.stamp(options.context)
        if self.age:
            options.age = self.age
        if not self.wait:
            options.no_wait = True


def is_admitted(outer: Scope) -> bool:
    """Whether the work belongs to something that a stopping coordinator will let finish."""
    return outer is not TOP and bool(outer.transaction or outer.depth or outer.parent_id)


def scope_without_begin(option: TransactionOption, options: Options, outer: Scope) -> Scope | None:
    """The scope of a block that begins no transaction, or None if it begins one."""
    ambient = outer.transaction
    if not isinstance(option, TransactionOption):
        raise InvalidRequest(f"option must be a TransactionOption, not {option!r}.")
    if option is TransactionOption.CREATE or (
        option is TransactionOption.CREATE_OR_JOIN and ambient is None
    ):
        return None
    if options.operation_id is not None:
        raise InvalidRequest(
            "An operation id belongs to the block that begins a transaction, and this one does not."
        )
    if option is TransactionOption.SUPPRESS:
        outer = outer.outside()
    elif ambient is not None:
        ambient.check_open()
        if option is TransactionOption.NOT_ALLOWED:
            raise TransactionNotAllowed("This block is NOT_ALLOWED, but is inside a transaction.")
    elif option is TransactionOption.JOIN:
        raise TransactionRequired("This block is JOIN, but there is no transaction to join.")
    return outer._replace(
        read_only=outer.read_only or options.read_only,
        exclusive=outer.exclusive or options.exclusive,
    )


class Replayed(AlreadyCommitted):
    """Carries the stored result undecoded, for `run`."""

    def __init__(self, operation_id: str, response: wire.BeginResponse) -> None:
        self.result_json = response.results_json[0] if response.results_json else "null"
        super().__init__(
            f'Operation "{operation_id}" has committed, as {response.transaction_id}.',
            response.transaction_id,
            codec.decode_replay(self.result_json, Any),
        )


async def begin(connection: Connection, options: Options, outer: Scope) -> LocalTransaction:
    """Begin is sent but not awaited, unless an operation id must be claimed first."""
    if standing.needs_check():
        await standing.check(connection, (), options.timeout_s)
    began_s = connection.now_s()
    operation_id = options.operation_id
    admitted = is_admitted(outer)
    while True:
        session = connection.ready(connection.now_s()) or await connection.wait(
            began_s + (options.timeout_s or connection.timeout_s), admitted=admitted
        )
        now_s = connection.now_s()
        loop = asyncio.get_running_loop()
        transaction = LocalTransaction(connection.new_id(session), connection, loop, {}, session)
        transaction.deadline_s = (
            began_s + options.timeout_s if options.timeout_s else now_s + connection.timeout_s
        )
        request = wire.Request()
        request.begin.transaction_id = transaction.id
        request.begin.process_id = connection.process_id
        options.fill(request.begin.options, outer, transaction.deadline_s - now_s)
        if operation_id is None:
            transaction.begun = session.ask(request, transaction.deadline_s + GRACE_S)
            return transaction
        request.begin.operation_id = connection.namespace.full(operation_id)
        request.begin.function = options.function_name or ids.NAMELESS_FUNCTION
        if options.request is not None:
            request.begin.request_json = codec.encode_request(options.request, "The request")
        try:
            reply = await session.ask(request, transaction.deadline_s + GRACE_S)
        except asyncio.CancelledError:
            session.tell(wire.Request(abort=wire.AbortRequest(transaction_id=transaction.id)))
            raise
        if reply is not None and reply.HasField("begin"):
            if reply.begin.replayed:
                raise Replayed(operation_id, reply.begin)
            return transaction
        if reply is not None and reply.failure.reason not in NEVER_STARTED:
            raise to_error(reply.failure)
        if connection.now_s() > began_s + (options.timeout_s or connection.timeout_s):
            raise OperationInProgress(f'The coordinator did not answer about "{operation_id}".')
        await asyncio.sleep(ASK_AGAIN_S)


def abandon(transaction: LocalTransaction) -> None:
    """Ends a doomed root. No answer is needed: without a Commit, it cannot commit."""
    transaction.is_closed = True
    failure = transaction.failure or lost()
    metrics.count_abort(to_abort(failure).reason)
    if transaction.session is not None:
        abort = wire.AbortRequest(transaction_id=transaction.id, cause=failure)
        transaction.session.tell(wire.Request(abort=abort))


async def commit(transaction: LocalTransaction, options: Options, result_json: str = "") -> None:
    """Returns after a commit, or after an abort that `Transaction.abort` asked for."""
    transaction.close()
    session, connection = transaction.session, transaction.connection
    try:
        if transaction.tickets:
            await transaction.settle()
    except BaseException as error:
        transaction.doom_by(error)
        abandon(transaction)
        raise
    if session is None or session.ended:
        transaction.doom(lost())
    elif not session.latest.takes_follow_ups and (
        refusal := follow_ups.refusal_by_older(transaction.follow_ups)
    ):
        transaction.doom(refusal)
    if session is None or transaction.failure is not None:
        abandon(transaction)
        if transaction.wants_abort:
            return
        raise to_abort(transaction.failure or lost())
    request = wire.Request()
    request.commit.transaction_id = transaction.id
    if result_json:
        request.commit.result_json = result_json
    if transaction.follow_ups:
        follow_ups.write(transaction.follow_ups, request.commit.follow_ups)
    reply = await session.ask(request, max(transaction.deadline_s, connection.now_s()) + GRACE_S)
    if reply is None or reply.failure.reason == reasons.REASON_OUTCOME_UNKNOWN:
        timeout_s = options.timeout_s or connection.timeout_s
        outcome = await resolve(connection, transaction.id, options.operation_id, timeout_s)
        failure = outcome.failure if outcome.outcome == wire.OUTCOME_ABORTED else None
    else:
        failure = None if reply.HasField("commit") else reply.failure
    if failure is None:
        metrics.committed.inc()
        return
    transaction.doom(failure)
    aborted = to_abort(transaction.failure or failure)
    metrics.count_abort(aborted.reason)
    raise aborted if is_abort(transaction.failure or failure) else transaction.error()


async def call_inside(
    connection: Connection, scope: Scope, call: wire.Request, timeout_s: float | None
) -> str | None:
    """The result of a call that joins, or None if the method does not join."""
    transaction = cast(LocalTransaction, scope.transaction)
    if standing.needs_check():
        await standing.check(connection, (call.call.participant,), timeout_s)
    call.call.transaction_id = transaction.id
    call.call.join_only = True
    if scope.depth or scope.read_only or scope.exclusive:
        call.call.options.context.CopyFrom(scope.to_wire())
    if tracing.spans is not None:
        tracing.spans.stamp(call.call.options.context)
    deadline_s = math.inf if timeout_s is None else connection.now_s() + timeout_s
    reply = await transaction.ask(connection, call, deadline_s)
    if reply.HasField("call"):
        return reply.call.result_json
    if reply.failure.reason == reasons.REASON_DOES_NOT_JOIN:
        return None
    # The coordinator may have forgotten a transaction that never asked to commit.
    unknown = reply.failure.reason == reasons.REASON_OUTCOME_UNKNOWN
    transaction.doom(lost() if unknown else reply.failure)
    raise transaction.error()
