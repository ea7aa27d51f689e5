"""Transactions that the caller's own code drives: begin, calls, then commit or abort."""

import asyncio
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from participant_sdk._base import metrics
from participant_sdk._base.calls import check_timeout
from participant_sdk._base.connection import ASK_AGAIN_S, Connection, Session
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
from participant_sdk._context import follow_ups, loop_thread, tracing
from participant_sdk._context.accounting import GRACE_S, LocalTransaction, lost
from participant_sdk._context.root import Root
from participant_sdk._context.scope import TOP, Scope
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire import ids
from txcoord.wire.failures import Failure, fail, is_abort, reasons


class Options(Struct):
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
        if outer is TOP:
            return Scope(transaction, self.read_only, self.exclusive)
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
    return replace(
        outer,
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


async def begin(connection: Connection, options: Options, outer: Scope) -> Root:
    """Nothing is sent yet, unless an operation id must be claimed first. Works on any thread."""
    if options.operation_id is None and not standing.needs_check():
        now_s = connection.now_s()
        if session := connection.ready(now_s):
            root, request = new_root(connection, session, options, outer, now_s, now_s)
            root.begin_later(request)
            return root
    loop = loop_thread.loop_for(connection)
    return await loop_thread.on_loop(_begin_after_waiting(connection, options, outer), loop)


async def _begin_after_waiting(connection: Connection, options: Options, outer: Scope) -> Root:
    if standing.needs_check():
        await standing.check(connection, (), options.timeout_s)
    now_s = began_s = connection.now_s()
    operation_id = options.operation_id
    while True:
        if (session := connection.ready(now_s)) is None:
            deadline_s = began_s + (options.timeout_s or connection.timeout_s)
            session = await connection.wait(deadline_s, admitted=is_admitted(outer))
            now_s = connection.now_s()
        root, request = new_root(connection, session, options, outer, began_s, now_s)
        if operation_id is None:
            root.begin_later(request)
            return root
        request.begin.operation_id = connection.namespace.full(operation_id)
        request.begin.function = options.function_name or ids.NAMELESS_FUNCTION
        if options.request is not None:
            request.begin.request_json = codec.encode_request(options.request, "The request")
        try:
            reply = await session.ask(request, root.deadline_s + GRACE_S)
        except asyncio.CancelledError:
            session.tell(wire.Request(abort=wire.AbortRequest(transaction_id=root.id)))
            raise
        if reply is not None and reply.HasField("begin"):
            if reply.begin.replayed:
                raise Replayed(operation_id, reply.begin)
            return root
        if reply is not None and reply.failure.reason not in NEVER_STARTED:
            raise to_error(reply.failure)
        if connection.now_s() > began_s + (options.timeout_s or connection.timeout_s):
            raise OperationInProgress(f'The coordinator did not answer about "{operation_id}".')
        await asyncio.sleep(ASK_AGAIN_S)
        now_s = connection.now_s()


def new_root(
    connection: Connection,
    session: Session,
    options: Options,
    outer: Scope,
    began_s: float,
    now_s: float,
) -> tuple[Root, wire.Request]:
    request = wire.Request()
    begin = request.begin
    deadline_s = began_s + options.timeout_s if options.timeout_s else now_s + connection.timeout_s
    options.fill(begin.options, outer, deadline_s - now_s)
    root = Root(
        connection.new_id(session),
        connection,
        session.loop,
        {},
        session=session,
        deadline_s=deadline_s,
        age=options.age or connection.new_age(session, now_s),
        is_child=is_admitted(outer),
    )
    begin.transaction_id, begin.process_id = root.id, connection.process_id
    begin.may_have_local, begin.options.age = True, root.age
    return root, request


def abandon(root: Root) -> None:
    """Ends a doomed root."""
    root.is_closed = True
    failure = root.failure or lost()
    metrics.count_abort(to_abort(failure).reason)
    root.abort(failure)


async def commit(root: Root, options: Options, result_json: str = "") -> None:
    """Returns after a commit, or after an abort that `Transaction.abort` asked for."""
    root.close()
    try:
        if root.tickets:
            await root.settle()
        _check_can_commit(root)
        # With work elsewhere the coordinator asks all branches at once, when all have their locks.
        if root.local and not root.has_called_out and root.failure is None:
            await root.prepare()
            _check_can_commit(root)
    except BaseException as error:
        root.doom_by(error)
        abandon(root)
        raise
    if root.failure is not None:
        abandon(root)
        if root.wants_abort:
            return
        raise to_abort(root.failure)
    request = wire.Request()
    request.commit.transaction_id = root.id
    if result_json:
        request.commit.result_json = result_json
    if root.follow_ups:
        follow_ups.write(root.follow_ups, request.commit.follow_ups)
    failure = await _decision(root, options, root.ask_to_commit(request))
    root.on_decided(failure)
    if failure is None:
        metrics.committed.inc()
        if root.is_voting:
            await root.applied()
        return
    aborted = to_abort(root.failure or failure)
    metrics.count_abort(aborted.reason)
    raise aborted if is_abort(root.failure or failure) else root.error()


def _check_can_commit(root: Root) -> None:
    session = root.session
    if root.aborted_by is not None:
        root.doom(root.aborted_by)
    elif session.ended:
        root.doom(lost())
    elif root.begin is not None and not root.is_voting and root.loop.time() > root.deadline_s:
        root.doom(fail(reasons.REASON_TRANSACTION_TIMEOUT, "It was unfinished at its timeout."))
    elif not session.latest.takes_follow_ups and (
        refusal := follow_ups.refusal_by_older(root.follow_ups)
    ):
        root.doom(refusal)


async def _decision(
    root: Root, options: Options, asked: asyncio.Future[wire.Reply | None]
) -> Failure | None:
    """None for a commit. The local branches follow it, even if the caller is cancelled."""
    try:
        reply = await (asyncio.shield(asked) if root.local else asked)
    except asyncio.CancelledError:
        if root.local:
            asked.add_done_callback(lambda _: _follow_unawaited(root, asked.result()))
        raise
    if _follow(root, reply):
        return None if reply is None or reply.HasField("commit") else reply.failure
    try:
        timeout_s = options.timeout_s or root.connection.timeout_s
        outcome = await resolve(root.connection, root.id, options.operation_id, timeout_s)
    except BaseException:
        root.let_go()
        raise
    if outcome.outcome == wire.OUTCOME_ABORTED:
        standing.on_late_abort(root)
        return outcome.failure
    root.apply()
    return None


def _follow_unawaited(root: Root, reply: wire.Reply | None) -> None:
    if not _follow(root, reply):
        root.let_go()


def _follow(root: Root, reply: wire.Reply | None) -> bool:
    """False if the reply says nothing for certain."""
    if reply is None or reply.failure.reason == reasons.REASON_OUTCOME_UNKNOWN:
        return False
    if reply.HasField("commit"):
        root.apply()
    else:
        root.undo(reply.failure)
    return True
