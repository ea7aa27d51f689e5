"""The ambient transaction: the one that the running code is part of, without naming it."""

import asyncio
import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from participant_sdk._base import calls
from participant_sdk._base.errors import AbortReason, TransactionAborted, TransactionNotAllowed
from participant_sdk._base.options import Call
from participant_sdk._context import tracing, uncommitted, waiting_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.follow_ups import FollowUp, call_on, check_room
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.v1.saga_pb2 import EnqueuedCall, SignalSagaRequest, StartSagaRequest
from txcoord.wire import ids

T = TypeVar("T")

_RUN_OUTSIDE = (
    "This work was asked for in transaction {}, but is run by a task outside it. Await it in the "
    "transaction's own code, or ask for it under TransactionOption.SUPPRESS."
)


@dataclass(slots=True)
class SuppressedScope:
    """A SUPPRESS block. Once it is over, nobody waits for the tasks that it left running."""

    is_over: bool = False


class Scope(Struct, frozen=True):
    """Where the running code stands. It is inherited by the tasks that the code starts."""

    transaction: LocalTransaction | None = None
    read_only: bool = False
    exclusive: bool = False
    depth: int = 0
    # A transaction that waits for this code without including it.
    parent_id: str = ""
    suppressed: SuppressedScope | None = None

    @property
    def is_detached(self) -> bool:
        return self.suppressed is not None and self.suppressed.is_over

    def outside(self) -> "Scope":
        """The scope of work that leaves the transaction."""
        if self.transaction is None:
            return Scope(depth=self.depth, parent_id=self.parent_id, suppressed=self.suppressed)
        self.transaction.note_leaving()
        return Scope(depth=self.depth, parent_id=self.transaction.id)

    def check_inside(self, transaction: LocalTransaction, complaint: str = _RUN_OUTSIDE) -> None:
        """For work that was asked for in `transaction`, and is about to run in this scope."""
        if self.transaction is None or self.transaction.id != transaction.id:
            transaction.refuse(TransactionNotAllowed(complaint.format(transaction.id)))

    def to_wire(self) -> CallContext:
        return CallContext(
            read_only=self.read_only,
            exclusive=self.exclusive,
            depth=self.depth,
            parent_id=self.parent_id,
            detached=self.is_detached,
        )


TOP = Scope()
scope_variable: ContextVar[Scope] = ContextVar("txcoord_scope", default=TOP)


@contextlib.contextmanager
def ambient(scope: Scope) -> Iterator[None]:
    token = scope_variable.set(scope)
    try:
        yield
    finally:
        # A generator may be closed from another thread.
        with contextlib.suppress(ValueError):
            scope_variable.reset(token)


def ambient_transaction() -> LocalTransaction | None:
    return scope_variable.get().transaction


def context_outside() -> Context:
    """A copy of the running code's context variables, in no transaction."""
    context = copy_context()
    context.run(scope_variable.set, TOP)
    return context


def refuse_inside(message: str) -> None:
    """For what can never be part of a transaction."""
    if transaction := scope_variable.get().transaction:
        transaction.check_open()
        transaction.refuse(TransactionNotAllowed(message))


def promised(start: Callable[[], Coroutine[Any, Any, T]]) -> Coroutine[Any, Any, T]:
    """Binds work to the transaction in which it is asked for, whichever task then awaits it."""
    transaction = scope_variable.get().transaction
    if transaction is None:
        return start()
    # Counted from now, so that work which is never awaited stops the commit.
    transaction.start_work()
    return _keep(transaction, start)


async def _keep(transaction: LocalTransaction, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    try:
        if (scope := scope_variable.get()).transaction is not transaction:
            scope.check_inside(transaction)
        return await start()
    finally:
        transaction.end_work()


def leave_to_coordinator(
    transaction: LocalTransaction, work: EnqueuedCall | StartSagaRequest | SignalSagaRequest
) -> None:
    """Makes the work part of the commit (rule 25)."""
    scope = scope_variable.get()
    if scope.read_only and scope.transaction is transaction:
        message = "Read-only work tried to enqueue a call, or to start or signal a saga."
        raise TransactionAborted(
            AbortReason.READ_ONLY_VIOLATED, message, transaction_id=transaction.id
        )
    check_room(transaction.follow_ups, size_bytes := work.ByteSize())
    follow_up = FollowUp(work=work, size_bytes=size_bytes)
    transaction.follow_with(uncommitted.tie(follow_up, transaction))


class Transaction:
    """What a transaction's block gives, and what `current_transaction()` returns inside it."""

    __slots__ = ("__weakref__", "_local")

    def __init__(self, local: LocalTransaction) -> None:
        self._local = local

    def __repr__(self) -> str:
        return f"<Transaction {self._local.id}>"

    @property
    def id(self) -> str:
        """What `Client.outcome` and the command line know it by."""
        # Whoever learns the id may ask about it, which would abort one that is unheard of.
        self._local.tell()
        return self._local.id

    def abort(self) -> None:
        """Lets nothing commit. The block or `run` that began the transaction ends without error.

        From inside a method, the caller gets TransactionAborted with the reason REQUESTED.
        """
        self._local.check_open()
        self._local.wants_abort = True

    def enqueue(
        self,
        call: Call,
        *,
        delay: float = 0,
        order_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Has the coordinator make the call if, and only if, this transaction commits.

        It waits `delay` seconds from the commit. Calls with one `order_key` run in commit order.
        `timeout` is for each attempt. A rollback of the changes made before it drops the call.
        """
        self._local.check_open()
        try:
            calls.check_timeout(timeout)
            work = EnqueuedCall(
                delay_ms=calls.duration_ms(delay, "delay"),
                timeout_ms=math.ceil((timeout or 0) * 1000),
            )
            calls.fill(work, call, is_bound=False)
            if order_key is not None:
                work.order_key = self._local.connection.namespace.full(order_key, "order key")
            if tracing.spans is not None:
                tracing.spans.stamp(work)
            leave_to_coordinator(self._local, work)
        except Exception as error:
            self._local.refuse(error)

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Calls it in this process after the commit, outside the transaction. A crash loses it.

        Given on an event loop it runs there, and otherwise in a thread. It may be async. Its error
        is logged. A rollback of the changes made before it drops it.
        """
        if not callable(callback):
            self._local.refuse(TypeError(f"on_commit() takes a function, not {callback!r:.80}."))
        context, loop = context_outside(), asyncio._get_running_loop()

        async def listen(committed: bool) -> None:
            # A thread that waits for the commit may be the one that would have to run that loop.
            is_awaited = asyncio.current_task() in waiting_thread.waiting
            if committed and loop is not None and not (is_awaited or loop.is_closed()):
                await call_on(loop, context, callback)
            elif committed:
                result = await waiting_thread.call(lambda: context.run(callback))
                if inspect.isawaitable(result):
                    await call_on(asyncio.get_running_loop(), context, lambda: result)

        self._local.follow_with(uncommitted.tie(FollowUp(listen), self._local))

    def headers(self) -> dict[str, str]:
        """Headers that let one request join. Call it once for each request, and send each one."""
        local, scope = self._local, scope_variable.get()
        ticket = local.issue_ticket(scope.to_wire() if scope.transaction is local else None)
        return {ids.HEADER_NAME: ids.format_header(local.id, ticket)}


def handle_of(local: LocalTransaction) -> Transaction:
    """The same one for as long as anybody holds it."""
    handle: Transaction | None = None if local.handle is None else local.handle()
    if handle is None:
        handle = Transaction(local)
        # Weak, since a cycle would leave each transaction to the garbage collector.
        local.handle = weakref.ref(handle)
    return handle


def current_transaction() -> Transaction | None:
    """The transaction that the running code is part of, or None."""
    local = scope_variable.get().transaction
    # One with no id only keeps a saga's function from using data.
    return None if local is None or not local.id else handle_of(local)
