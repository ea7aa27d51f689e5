"""The ambient transaction, and the handle that accounts for all work done in it (rules 8, 9)."""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from participant_sdk._base.connection import Connection, Session
from participant_sdk._base.errors import (
    TransactionEnded,
    TransactionError,
    TransactionNotAllowed,
    to_error,
    to_failure,
)
from txcoord.v1.coordinator_pb2 import CallContext, IssueTicketRequest, Reply, Request
from txcoord.wire import ids
from txcoord.wire.failures import Failure, fail, reasons

if TYPE_CHECKING:
    from participant_sdk._participant.branches import Branch

T = TypeVar("T")


@dataclass(slots=True)
class Detour:
    """A SUPPRESS block. Once it is over, nobody waits for the tasks that it left running."""

    is_over: bool = False


class Scope(NamedTuple):
    """Where the running code stands. It is inherited by the tasks that the code starts."""

    transaction: Transaction | None = None
    read_only: bool = False
    exclusive: bool = False
    depth: int = 0
    # A transaction that waits for this code without including it.
    parent_id: str = ""
    detour: Detour | None = None

    @property
    def is_detached(self) -> bool:
        return self.detour is not None and self.detour.is_over

    def outside(self) -> Scope:
        """The scope of work that leaves the transaction."""
        if self.transaction is None:
            return Scope(depth=self.depth, parent_id=self.parent_id, detour=self.detour)
        self.transaction._check_may_call()
        self.transaction._has_called_out = True
        return Scope(depth=self.depth, parent_id=self.transaction.id)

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


def current_transaction() -> Transaction | None:
    """The transaction that the running code is part of, or None."""
    return scope_variable.get().transaction


def promised(start: Callable[[], Coroutine[Any, Any, T]]) -> Coroutine[Any, Any, T]:
    """Binds work to the transaction in which it is asked for, whichever task then awaits it."""
    transaction = scope_variable.get().transaction
    if transaction is None:
        return start()
    # Counted from now, so that work which is never awaited stops the commit.
    transaction._pending += 1
    return _keep_promise(transaction, start)


async def _keep_promise(transaction: Transaction, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    try:
        transaction._check_ambient(scope_variable.get())
        return await start()
    finally:
        transaction._pending -= 1


class Transaction:
    """A transaction, as one block or one method sees it."""

    __slots__ = (
        "_begun",
        "_branches",
        "_closed",
        "_connection",
        "_deadline_s",
        "_failure",
        "_has_called_out",
        "_loop",
        "_on_abort",
        "_on_close",
        "_on_outcome",
        "_pending",
        "_serves_request",
        "_session",
        "_tickets",
        "_wants_abort",
        "id",
    )

    def __init__(
        self, transaction_id: str, connection: Connection, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.id = transaction_id
        self._connection = connection
        self._loop = loop
        # Only the root has these: the stream that began it, and the reply to its Begin.
        self._session: Session | None = None
        self._begun: asyncio.Future[Reply | None] | None = None
        self._deadline_s = math.inf
        # Work that was asked for and has not finished.
        self._pending = 0
        self._tickets: list[concurrent.futures.Future[None]] | None = None
        # The branches that this handle has joined, by the participant's host object.
        self._branches: dict[object, Branch] = {}
        self._failure: Failure | None = None
        # Whether work went elsewhere, and so may have reached an external method.
        self._has_called_out = False
        self._wants_abort = False
        self._closed = False
        # Called when its code has ended without an error. They may still doom it.
        self._on_close: list[Callable[[], None]] = []
        # Only for the root: awaited with whether it committed, if that becomes known.
        self._on_outcome: list[Callable[[bool], Awaitable[None]]] = []
        # Only for the root: called once it has aborted, even if its task was cancelled.
        self._on_abort: list[Callable[[], None]] = []
        # It ends with a response, and the request's clean-up comes later.
        self._serves_request = False

    def __repr__(self) -> str:
        return f"<Transaction {self.id}>"

    def abort(self) -> None:
        """Lets nothing commit. The block or `run` that began the transaction ends without error.

        From inside a method, the caller gets TransactionAborted with the reason REQUESTED.
        """
        self._check_open()
        self._wants_abort = True

    def headers(self) -> dict[str, str]:
        """Headers that let one request join. Call it once for each request, and send each one."""
        self._check_open()
        self._check_may_call()
        scope = scope_variable.get()
        ticket = ids.new_ticket(self._connection.random)
        request = IssueTicketRequest(
            transaction_id=self.id,
            ticket=ticket,
            context=scope.to_wire() if scope.transaction is self else None,
        )
        if self._tickets is None:
            self._tickets = []
        self._tickets.append(asyncio.run_coroutine_threadsafe(self._issue(request), self._loop))
        return {ids.HEADER_NAME: ids.format_header(self.id, ticket)}

    async def _new_ticket(self) -> str:
        """Returns once the coordinator knows of it. Any event loop may ask."""
        ticket = ids.new_ticket(self._connection.random)
        issuing = self._issue(IssueTicketRequest(transaction_id=self.id, ticket=ticket))
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(issuing, self._loop))
        if self._failure is not None:
            raise self._error()
        return ticket

    async def _issue(self, request: IssueTicketRequest) -> None:
        try:
            reply = await self._ask(self._connection, Request(issue_ticket=request), math.inf)
            if reply.HasField("failure"):
                self._doom(reply.failure)
        except Exception as error:
            self._doom(to_failure(error))

    def _check_open(self) -> None:
        if self._closed:
            raise TransactionEnded(
                f"Transaction {self.id} has ended here, but a task that inherited it still runs. "
                "Await the task first, or start it under TransactionOption.SUPPRESS."
            )

    def _check_ambient(self, scope: Scope) -> None:
        """For work that was asked for in this transaction, and is about to run in `scope`."""
        if scope.transaction is None or scope.transaction.id != self.id:
            error = TransactionNotAllowed(
                f"This work was asked for in transaction {self.id}, but is run by a task outside "
                "it. Await it in the transaction's own code, or ask for it under "
                "TransactionOption.SUPPRESS."
            )
            self._doom_by(error)
            raise error

    def _check_usable(self) -> None:
        if self._closed or self._failure is not None:
            self._check_open()
            raise self._error()

    def _check_may_call(self) -> None:
        """Undecided data must not leave the method. Run in two rounds, it gets none (rule 18)."""
        for branch in list(self._branches.values()):
            if branch.leaders and branch.rests_on_undecided():
                message = "A listed method made a nested call after it had used undecided data."
                self._doom(fail(reasons.REASON_NEEDS_SEPARATE_PREPARE, message))
                raise self._error()

    def _doom(self, failure: Failure) -> None:
        """Keeps the first cause."""
        if self._failure is None:
            self._failure = self._begin_failure() or failure
            self._failure.transaction_id = self.id

    def _doom_by(self, error: BaseException) -> None:
        if self._failure is not None:
            return
        if isinstance(error, asyncio.CancelledError):
            self._doom(fail(reasons.REASON_ORPHAN_CALL, "A call was cancelled while it ran."))
        else:
            self._doom(to_failure(error))

    def _error(self) -> TransactionError:
        return to_error(self._failure or lost())

    def _begin_failure(self) -> Failure | None:
        """Begin is not awaited, so its refusal first shows as the failure of later requests."""
        reply = self._begun.result() if self._begun is not None and self._begun.done() else None
        return reply.failure if reply is not None and reply.HasField("failure") else None

    async def _started(self) -> None:
        """Returns once other streams may name the transaction."""
        begun = self._begun
        if begun is None:
            return
        if not begun.done():
            if asyncio.get_running_loop() is self._loop:
                await asyncio.shield(begun)
            else:
                waiting = asyncio.run_coroutine_threadsafe(self._started(), self._loop)
                await asyncio.wrap_future(waiting)
        if begun.result() is None or self._begin_failure():
            self._doom(lost())
            raise self._error()

    async def _ask(self, connection: Connection, request: Request, deadline_s: float) -> Reply:
        """Sends a request that is part of the transaction. A lost reply dooms it."""
        self._has_called_out = True
        now_s = connection.now_s()
        deadline_s = min(deadline_s, self._deadline_s + GRACE_S)
        session = self._session
        if session is None or connection is not self._connection:
            await self._started()
            session = connection.ready(now_s, admitted=True) or await connection.wait(
                min(deadline_s, now_s + connection.timeout_s), admitted=True
            )
        reply = await session.ask(request, deadline_s)
        if reply is None:
            timeout = fail(reasons.REASON_TRANSACTION_TIMEOUT, "A call did not return in time.")
            self._doom(lost() if session.ended else timeout)
            raise self._error()
        return reply

    def _close(self) -> None:
        """Takes no more work, and dooms the transaction if some is unfinished."""
        self._closed = True
        if self._pending:
            message = "Its code ended while a call was still running, or was never awaited."
            self._doom(fail(reasons.REASON_ORPHAN_CALL, message))
        elif self._wants_abort:
            self._doom(fail(reasons.REASON_REQUESTED, "The application called abort()."))
        while self._on_close:
            self._on_close.pop()()

    def _note_abort(self) -> None:
        while self._on_abort:
            self._on_abort.pop()()

    async def _announce(self, *, committed: bool) -> None:
        if committed:
            self._on_abort.clear()
        else:
            self._note_abort()
        callbacks, self._on_outcome = self._on_outcome, []
        for callback in callbacks:
            await callback(committed)

    async def _settle(self) -> None:
        """After `_close`: waits until the coordinator knows of every header that was made."""
        for ticket in self._tickets or ():
            await asyncio.wrap_future(ticket)


# How long past a deadline the coordinator's own verdict is awaited.
GRACE_S = 1.0


def lost() -> Failure:
    return fail(reasons.REASON_INTERRUPTED, "The stream to the coordinator ended before commit.")
