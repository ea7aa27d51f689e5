"""A transaction around the caller's code: the `async with` block, and `run`, which repeats one."""

import asyncio
import contextlib
import inspect
import typing
from collections.abc import Awaitable, Callable
from contextvars import Token
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import (
    InvalidRequest,
    TransactionAborted,
    TransactionError,
    TransactionInDoubt,
    text_of,
)
from participant_sdk._base.options import LEAVING, TransactionOption
from participant_sdk._base.threads import run_on
from participant_sdk._base.values import codec
from participant_sdk._client import interactive
from participant_sdk._client.interactive import Options, Replayed
from participant_sdk._client.outcomes import may_have_run_external
from participant_sdk._client.retry import Retries
from participant_sdk._context import follow_ups, loop_thread, tracing
from participant_sdk._context.accounting import GRACE_S, LocalTransaction, lost
from participant_sdk._context.loop_thread import on_loop
from participant_sdk._context.root import Root
from participant_sdk._context.scope import (
    TOP,
    Scope,
    SuppressedScope,
    Transaction,
    handle_of,
    scope_variable,
)
from txcoord.wire.failures import Failure, fail, reasons

if TYPE_CHECKING:
    from participant_sdk._context.spans import BlockSpan

T = TypeVar("T")


class Block:
    """What `Client.transaction` returns. Entering gives the transaction, or None if it has none."""

    # Set only while tracing: the span, and what makes it current for the block's code.
    _span: "BlockSpan | None" = None
    _in_span: contextlib.AbstractContextManager[object] | None = None

    def __init__(self, connection: Connection, option: TransactionOption, options: Options) -> None:
        self._connection = connection
        self._option = option
        self._options = options
        self._made_in = None if option in LEAVING else scope_variable.get().transaction
        self._token: Token[Scope] | None = None
        self._root: Root | None = None
        self._joined: LocalTransaction | None = None
        self._suppressed: SuppressedScope | None = None
        self._result_json = ""
        self.was_entered = False
        self._is_blocking = False
        self._may_rerun: bool | None = None
        self._ran_external = False

    @property
    def failure(self) -> Failure | None:
        """Why the transaction that this block began did not commit."""
        root = self._root
        return None if root is None or root.wants_abort else root.failure

    def store_result(self, result: object, returns: Any = None) -> None:
        """Commits `result` with the operation id. Without `returns`, duplicates get plain JSON."""
        if self._root is not None and self._root.wants_abort:
            return
        if returns is None:
            self._result_json = codec.encode(result, "The result")
        else:
            self._result_json = codec.encode_for_replay(result, returns)

    async def __aenter__(self) -> Transaction:
        scope = await self.enter(scope_variable.get())
        # Settled here, since a loop may have started or stopped by the end.
        self._is_blocking = asyncio._get_running_loop() is None
        self._token = scope_variable.set(scope)
        # Blocking code may end its block in another context, and would leave the span current.
        if self._span is not None and not self._is_blocking:
            self._in_span = self._span.current()
            self._in_span.__enter__()
        # None only for options that the caller chose in order to have no transaction.
        return typing.cast(Transaction, scope.transaction and handle_of(scope.transaction))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        # An async generator may be closed from another task. Its block must still end.
        try:
            if self._token is not None:
                scope_variable.reset(self._token)
            if self._in_span is not None:
                self._in_span.__exit__(None, None, None)
        except ValueError:
            pass
        root = self._root
        if root is None or not self._is_blocking:
            await self.exit(error)
            return
        try:
            loop_thread.run(self.exit(error), root.loop)
        except BaseException:
            # An interrupt may have cancelled the exit before it began.
            run_on(root.loop, root.abort, lost())
            raise

    def blocking(self) -> contextlib.AbstractContextManager[Transaction]:
        """The block, for a thread. As a rule it needs the event loop only when it ends."""
        if asyncio._get_running_loop() is None:
            return loop_thread.AtOnce(self)
        return loop_thread.entered(self, loop_thread.background_loop())

    async def enter(self, outer: Scope) -> Scope:
        """Begins or joins, and returns the scope for the block's code."""
        if self.was_entered:
            raise InvalidRequest("Call transaction() again for each block.")
        if self._made_in is not None:
            outer.check_inside(self._made_in)
        try:
            scope = interactive.scope_without_begin(self._option, self._options, outer)
        except Exception as error:
            if outer.transaction is not None:
                outer.transaction.doom_by(error)
            raise
        if scope is None:
            rank = 0 if outer is TOP else _rank_inside(outer)
            beginning = interactive.begin(self._connection, self._options, outer)
            if tracing.spans is None:
                self._root = await beginning
            else:
                self._span = tracing.spans.block()
                self._root = await self._span.begin(beginning)
            self._root.rank = rank
            scope = self._options.scope(outer, self._root)
        elif scope.transaction is not None:
            self._joined = scope.transaction
            self._joined.start_work()
        elif self._option is TransactionOption.SUPPRESS and not scope.is_detached:
            self._suppressed = SuppressedScope()
            scope = replace(scope, suppressed=self._suppressed)
        self.was_entered = True
        return scope

    async def exit(self, error: BaseException | None) -> None:
        try:
            await self.end(error)
        except TransactionAborted as abort:
            await self._correct_advice(abort)
            raise
        if isinstance(error, TransactionAborted):
            await self._correct_advice(error)

    async def may_rerun(self) -> bool:
        """After an abort: whether the coordinator vouches that no external method was called."""
        if self._may_rerun is None and self._root is not None:
            timeout_s = max(self._options.timeout_s or self._connection.timeout_s, GRACE_S)
            self._may_rerun = False
            with contextlib.suppress(TransactionError):
                ran = await may_have_run_external(self._connection, self._root.id, timeout_s)
                self._may_rerun, self._ran_external = not ran, ran
        return bool(self._may_rerun)

    async def _correct_advice(self, abort: TransactionAborted) -> None:
        """Whoever catches it decides by `retryable` whether to run this whole block again."""
        root = self._root
        if abort.retryable and root is not None and root.has_called_out:
            abort.retryable = await self.may_rerun()
            abort.external = self._ran_external

    async def end(self, error: BaseException | None) -> None:
        if self._suppressed is not None:
            self._suppressed.is_over = True
        elif self._joined is not None:
            self._joined.end_work(error)
            if error is None:
                # If the root ended first it aborted, and nothing else would say so here.
                self._joined.check_open()
        elif self._root is not None and error is None:
            committing = interactive.commit(self._root, self._options, self._result_json)
            try:
                await (committing if self._span is None else self._span.end_with(committing))
            except BaseException as ending:
                if self._root.failure is None:
                    follow_ups.warn_unheard(self._root.follow_ups, self._root.id)
                elif isinstance(ending, Exception):
                    await self._root.announce(committed=False)
                else:
                    self._root.note_abort()
                raise
            if self._root.follow_ups or self._root.on_abort:
                await self._root.announce(committed=self._root.failure is None)
        elif self._root is not None and error is not None:
            # The block's own error is no reason to retry, even if it is another's retryable abort.
            name = type(error).__name__
            self._root.doom(fail(reasons.REASON_APPLICATION_ERROR, text_of(error), error_type=name))
            interactive.abandon(self._root)
            if self._span is not None:
                self._span.end_by(error)
            if isinstance(error, Exception):
                await self._root.announce(committed=False)
            else:
                self._root.note_abort()


def _rank_inside(outer: Scope) -> int:
    """How much is held by the transaction that will wait for a new one (rule 27)."""
    if (parent := outer.transaction) is None:
        return 1 if outer.parent_id and not outer.is_detached else 0
    ranks = [branch.rank + 1 for branch in list(parent.branches.values())]
    return max([len(ranks) + parent.has_called_out, *ranks])


def _code_of(function: Callable[..., object]) -> int:
    """The same for every closure, wrapper and partial of one function."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    return id(getattr(function, "__code__", type(function)))


async def run(
    connection: Connection,
    function: Callable[[], Awaitable[T]],
    option: TransactionOption,
    options: Options,
    attempts: int | None,
    returns: Any,
) -> T:
    """Runs `function` in a block, and again after a retryable abort. Works under `at_once`."""
    kind = None if interactive.is_admitted(scope_variable.get()) else _code_of(function)
    retries = Retries(connection, attempts, options.timeout_s, connection.now_s(), kind)
    while True:
        block = Block(connection, option, options)
        try:
            async with retries, block:
                result = await function()
                if options.operation_id is not None:
                    block.store_result(result, returns)
        except Exception as error:
            if isinstance(error, Replayed) and not block.was_entered:
                return typing.cast(T, codec.decode_replay(error.result_json, returns))
            failure = None if isinstance(error, TransactionInDoubt) else block.failure
            loop = loop_thread.loop_for(connection)
            if failure is None or not await on_loop(retries.pause(failure), loop):
                raise
            if not await on_loop(block.may_rerun(), loop):
                if isinstance(error, TransactionAborted):
                    error.retryable = False
                raise
            options.age = retries.age
        else:
            connection.budget.earn()
            return result
