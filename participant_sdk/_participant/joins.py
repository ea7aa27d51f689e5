"""How work that the coordinator did not relay gets into a branch, and is counted (rule 9)."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from typing import Self

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionRequired,
    to_abort,
    to_error,
)
from participant_sdk._client.standing import Standing
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.loop_thread import on_loop
from participant_sdk._context.root import Root
from participant_sdk._context.scope import scope_variable
from participant_sdk._participant.branches import Branch, Send, Stage
from participant_sdk._participant.local import LocalBranches
from participant_sdk._participant.relays import Elsewhere, Relays
from participant_sdk.resource import Host
from txcoord.process.backoff import Backoff
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.wire.failures import Failure, fail, reasons

# A header can overtake the announcement of its ticket.
_TICKET_WAIT_S = 1.0
_TICKET_POLL = Backoff(0.001, 0.1)

Granted = tuple[Branch, CallContext]
_Answer = Granted | Failure | Elsewhere


class Joins:
    def __init__(
        self, local: LocalBranches, standing: Standing, connection: Connection, relays: Relays
    ) -> None:
        self._relays = relays
        self.branches = local.branches
        self._standing = standing
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        # The open stream's unanswered requests, by number.
        self._asked: dict[int, tuple[wire.Join, asyncio.Future[_Answer]]] = {}
        self._number = 0
        self.local = local

    async def join_ambient(self, transaction: LocalTransaction) -> Branch:
        """A block opens its own branch. A method invites this participant, as with a header."""
        self._check_loop()
        if not isinstance(transaction, Root):
            return await on_loop(self._join_by_ticket(transaction), self._loop)
        # A snapshot has ended with the stream.
        if self._standing.send is None and not transaction.is_snapshot:
            await on_loop(self._wait_until_attached(transaction.deadline_s), self._loop)
        branch = self.local.open(transaction)
        # Until the coordinator takes a new branch, a call's writes may be on another replica.
        if transaction.has_called_out:
            await transaction.started()
        return branch

    async def _join_by_ticket(self, transaction: LocalTransaction) -> Branch:
        ticket = await transaction.await_ticket()
        branch, _ = await self.join(transaction.id, ticket, transaction.deadline_s)
        # The transaction accounts for the work from here on.
        branch.running -= 1
        branch.calls += 1
        return branch

    def _check_loop(self) -> None:
        if asyncio._get_running_loop() not in (self._loop, None):
            name = self.branches.name
            raise RuntimeError(
                f'Participant "{name}" was started on another event loop. Async code needs it on '
                "its own: use `async with` on it there, as in an ASGI lifespan, and not start()."
            )

    async def _wait_until_attached(self, deadline_s: float) -> None:
        standing = self._standing
        if standing.send is None and not (standing.is_stopping or standing.refusal):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(standing.attached.wait(), deadline_s - self._loop.time())

    async def join(
        self, transaction_id: str, ticket: str, deadline_s: float = math.inf, *, kind: str = ""
    ) -> Granted:
        """A granted join counts as running work of the branch, until the joiner ends it.

        With the `kind` of a request that can be relayed, it may raise Elsewhere.
        """
        loop = self._loop
        self._check_loop()
        began_s, polls = loop.time(), 0
        if math.isinf(deadline_s):
            deadline_s = began_s + self._connection.timeout_s
        join = wire.Join(transaction_id=transaction_id, ticket=ticket, kind=kind)
        while isinstance(result := await self._ask(join, deadline_s), Failure):
            is_early = result.reason == reasons.REASON_UNKNOWN_TICKET
            if not is_early or loop.time() - began_s > _TICKET_WAIT_S:
                result.transaction_id = transaction_id
                raise to_error(result)
            await asyncio.sleep(_TICKET_POLL.delay_s(polls))
            polls += 1
        if isinstance(result, Elsewhere):
            raise result
        return result

    async def _ask(self, join: wire.Join, deadline_s: float) -> _Answer:
        await self._wait_until_attached(deadline_s)
        standing = self._standing
        if standing.send is None:
            return standing.detached_failure()
        future: asyncio.Future[_Answer] = self._loop.create_future()
        join.number = self._number = self._number + 1
        self._asked[self._number] = (join, future)
        standing.send(wire.FromParticipant(join=join))
        return await future

    def on_joined(self, joined: wire.Joined, send: Send) -> None:
        join, future = self._asked.pop(joined.number)
        if joined.HasField("failure"):
            if not future.done():
                future.set_result(joined.failure)
            return
        if joined.relay_within_ms:
            if not future.done():
                future.set_result(self._relays.elsewhere(join, joined))
            return
        # Opened here and now, so that a later abort on this stream finds it.
        branch = self.branches.open(join.transaction_id, send)
        branch.running += 1
        branch.turn, branch.rank = joined.turn, joined.rank
        if future.done():
            failure = fail(reasons.REASON_ORPHAN_CALL, "A call was cancelled while it joined.")
            self.branches.fail(branch, failure)
        else:
            future.set_result((branch, joined.context))

    def on_detach(self) -> None:
        asked, self._asked, self._number = self._asked, {}, 0
        for _, future in asked.values():
            if not future.done():
                future.set_result(self._standing.detached_failure())


class Work:
    """One use of a resource, in the ambient transaction. It counts as pending from creation."""

    __slots__ = ("_branch", "_host", "_joins", "_local", "exclusive", "read_only", "transaction_id")

    def __init__(self, host: Host, joins: Joins) -> None:
        scope = scope_variable.get()
        if (transaction := scope.transaction) is None:
            raise TransactionRequired(
                f'The data of "{host.name}" can be used only inside a transaction.'
            )
        transaction.start_work()
        self.read_only, self.exclusive = scope.read_only, scope.exclusive
        self._host = host
        self._joins = joins
        self._local = transaction
        self._branch: Branch
        self.transaction_id = transaction.id

    async def __aenter__(self) -> Self:
        transaction = self._local
        try:
            transaction.check_usable()
            branch = transaction.branches.get(self._host) or await self._join()
            self._branch = branch
            self.check()
        except BaseException as error:
            self._local.end_work(error)
            raise
        branch.running += 1
        return self

    async def _join(self) -> Branch:
        branch = self._local.branches[self._host] = await self._joins.join_ambient(self._local)
        return branch

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._branch.running -= 1
        if error is not None and self._branch.failure is not None:
            self._local.doom(self._branch.failure)
        self._local.end_work(error)

    @property
    def turn(self) -> int:
        return self._branch.turn

    @property
    def rank(self) -> int:
        """The coordinator may not have heard yet of the branches in this process."""
        local = self._local
        return max(self._branch.rank, len(local.branches) - 1 + local.has_called_out)

    @property
    def may_follow(self) -> bool:
        return self._branch.may_follow

    def follow(self, predecessors: Mapping[str, bool]) -> None:
        self._joins.branches.follow(self._branch, predecessors)

    def check(self) -> None:
        branch = self._branch
        if branch.stage is not Stage.ACTIVE:
            if branch.failure is not None:
                raise to_abort(branch.failure)
            raise TransactionEnded(f"Transaction {branch.id} is already committing.")

    def check_writable(self) -> None:
        if self.read_only:
            raise TransactionAborted(
                AbortReason.READ_ONLY_VIOLATED,
                f'Read-only work tried to write at "{self._host.name}".',
                transaction_id=self.transaction_id,
            )
