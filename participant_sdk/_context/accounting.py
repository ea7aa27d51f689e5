"""Accounts for all the work that one block or one method does in a transaction (rules 8, 9)."""

import asyncio
import concurrent.futures
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from participant_sdk._base.connection import Connection, Session
from participant_sdk._base.errors import TransactionEnded, TransactionError, to_error, to_failure
from participant_sdk._context.follow_ups import FollowUp, announce
from txcoord.v1.coordinator_pb2 import CallContext, IssueTicketRequest, Reply, Request
from txcoord.wire import ids
from txcoord.wire.failures import Failure, fail, reasons

# How long past a deadline the coordinator's own verdict is awaited.
GRACE_S = 1.0


@dataclass(slots=True, eq=False, repr=False)
class LocalTransaction:
    """A transaction, as one block or one method sees it. The one that began it is the root."""

    id: str
    connection: Connection
    loop: asyncio.AbstractEventLoop
    # The branches that it has joined, by their participant's host.
    branches: dict[object, Any]
    # Only the root has one: the stream that began it.
    session: Session | None = None
    deadline_s: float = math.inf
    # Set once it is doomed.
    failure: Failure | None = None
    # Whether work went elsewhere, and so may have reached an external method.
    has_called_out: bool = False
    # Only a root knows this.
    is_snapshot: bool = False
    wants_abort: bool = False
    is_closed: bool = False
    # It ends with a response, and the request's clean-up comes later.
    serves_request: bool = False
    # Called when its code has ended without an error. They may still doom it.
    on_close: list[Callable[[], None]] = field(default_factory=list)
    # The root's own, or else those of the branch that it runs in.
    follow_ups: list[FollowUp] = field(default_factory=list)
    # Only for the root: called once it has aborted, even if its task was cancelled.
    on_abort: list[Callable[[], None]] = field(default_factory=list)
    # One for each header that was made. It is done once the coordinator knows of its ticket.
    tickets: list[concurrent.futures.Future[None]] = field(default_factory=list)
    # A weak reference to the application's handle.
    handle: Callable[[], Any] | None = None
    _pending: int = 0

    @property
    def is_root(self) -> bool:
        return self.session is not None

    @property
    def is_unused(self) -> bool:
        has_worked = self.branches or self.has_called_out or self.tickets or self._pending
        return not (has_worked or self.follow_ups or self.wants_abort or self.failure is not None)

    # Work

    def start_work(self) -> None:
        """Until `end_work`, it cannot commit."""
        self._pending += 1

    def end_work(self, error: BaseException | None = None) -> None:
        self._pending -= 1
        if error is not None:
            self.doom_by(error)

    def follow_with(self, follow_up: FollowUp) -> None:
        """From any thread. It counts as work, so that a commit meanwhile cannot leave it out."""
        self.start_work()
        try:
            self.check_open()
            self.follow_ups.append(follow_up)
        finally:
            self.end_work()

    def check_open(self) -> None:
        if self.is_closed:
            raise TransactionEnded(
                f"Transaction {self.id} has ended here, but a task that inherited it still runs. "
                "Await the task first, or start it under TransactionOption.SUPPRESS."
            )

    def check_usable(self) -> None:
        if self.is_closed or self.failure is not None:
            self.check_open()
            raise self.error()

    def start_call(self) -> None:
        """`start_work`, for a nested call."""
        self.check_usable()
        if self.branches:
            self._check_may_call()
        self._pending += 1

    def note_leaving(self) -> None:
        """For work that it waits for without including it."""
        self._check_may_call()
        self.has_called_out = True
        self.tell()

    def _check_may_call(self) -> None:
        """A nested call, work that leaves and a header could each leak undecided data (rule 18)."""
        for branch in list(self.branches.values()):
            if branch.predecessors and (failure := branch.call_refusal()):
                self.doom(failure)
                raise self.error()

    def tell(self) -> None:
        """From any thread: sends what the coordinator has yet to hear. Only a root has any."""

    async def started(self) -> None:
        """Returns once other streams may name the transaction."""

    async def ask(self, connection: Connection, request: Request, deadline_s: float) -> Reply:
        """Sends a request that is part of the transaction. A lost reply dooms it."""
        self.has_called_out = True
        now_s = connection.now_s()
        deadline_s = min(deadline_s, self.deadline_s + GRACE_S)
        session = self.session
        self.tell()
        if session is None or connection is not self.connection:
            await self.started()
            session = connection.ready(now_s, admitted=True) or await connection.wait(
                min(deadline_s, now_s + connection.timeout_s), admitted=True
            )
        reply = await session.ask(request, deadline_s)
        if reply is None:
            timeout = fail(reasons.REASON_TRANSACTION_TIMEOUT, "A call did not return in time.")
            self.doom(lost() if session.ended else timeout)
            raise self.error()
        return reply

    # Tickets, each of which lets one request join. Any thread may ask for one.

    def issue_ticket(self, context: CallContext | None) -> str:
        """Returns at once. `settle` waits until the coordinator knows of it."""
        self.check_open()
        self._check_may_call()
        ticket = ids.new_ticket(self.connection.random)
        issuing = self._issue(ticket, context)
        self.tickets.append(asyncio.run_coroutine_threadsafe(issuing, self.loop))
        return ticket

    async def await_ticket(self) -> str:
        """Returns once the coordinator knows of it."""
        ticket = ids.new_ticket(self.connection.random)
        issuing = self._issue(ticket, None)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(issuing, self.loop))
        if self.failure is not None:
            raise self.error()
        return ticket

    async def _issue(self, ticket: str, context: CallContext | None) -> None:
        request = IssueTicketRequest(transaction_id=self.id, ticket=ticket, context=context)
        try:
            reply = await self.ask(self.connection, Request(issue_ticket=request), math.inf)
            if reply.HasField("failure"):
                self.doom(reply.failure)
        except Exception as error:
            self.doom(to_failure(error))

    async def settle(self) -> None:
        for ticket in self.tickets:
            await asyncio.wrap_future(ticket)

    # Failing

    def doom(self, failure: Failure) -> None:
        """Keeps the first cause."""
        if self.failure is None:
            self.failure = failure
            self.failure.transaction_id = self.id

    def doom_by(self, error: BaseException) -> None:
        if self.failure is not None:
            return
        if isinstance(error, asyncio.CancelledError):
            self.doom(fail(reasons.REASON_ORPHAN_CALL, "A call was cancelled while it ran."))
        else:
            self.doom(to_failure(error))

    def refuse(self, error: Exception) -> NoReturn:
        """Raises, and nothing commits even if the application catches the error."""
        self.doom_by(error)
        raise error

    def fail_with(self, error: BaseException) -> Failure:
        """The application's last word on its own error, but never in place of another cause."""
        if self.failure is None or self.failure.reason == reasons.REASON_APPLICATION_ERROR:
            self.failure = to_failure(error)
        return self.failure

    def error(self) -> TransactionError:
        return to_error(self.failure or lost())

    # Ending

    def close(self) -> None:
        """Takes no more work, and dooms the transaction if some is unfinished."""
        self.is_closed = True
        if self._pending:
            message = "Its code ended while a call was still running, or was never awaited."
            self.doom(fail(reasons.REASON_ORPHAN_CALL, message))
        elif self.wants_abort:
            self.doom(fail(reasons.REASON_REQUESTED, "The application called abort()."))
        while self.on_close:
            self.on_close.pop()()

    def note_abort(self) -> None:
        while self.on_abort:
            self.on_abort.pop()()

    async def announce(self, *, committed: bool) -> None:
        if committed:
            self.on_abort.clear()
        else:
            self.note_abort()
        follow_ups, self.follow_ups = self.follow_ups, []
        await announce(follow_ups, self.id, committed)


def lost() -> Failure:
    return fail(reasons.REASON_INTERRUPTED, "The stream to the coordinator ended before commit.")
