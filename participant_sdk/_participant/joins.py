"""Asks the coordinator for a branch, for work that it did not relay itself (rule 9)."""

import asyncio
import contextlib
import math

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import PermissionDenied, to_error
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._participant.branch import Branch, Send
from participant_sdk._participant.branches import Branches
from participant_sdk._participant.presence import Presence
from txcoord.process.backoff import Backoff
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.wire.failures import Failure, fail, reasons

# A header can overtake the announcement of its ticket.
_TICKET_WAIT_S = 1.0
_TICKET_POLL = Backoff(0.001, 0.1)

Granted = tuple[Branch, CallContext]


class Joins:
    def __init__(self, branches: Branches, presence: Presence, connection: Connection) -> None:
        self.branches = branches
        self._presence = presence
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        # The open stream's unanswered requests, by number.
        self._asked: dict[int, tuple[str, asyncio.Future[Granted | Failure]]] = {}
        self._number = 0
        # Set once the coordinator has refused a join without a ticket.
        self._needs_tickets = False

    async def join_ambient(self, transaction: LocalTransaction) -> Branch:
        """Joins a transaction of this process. Another identity's must invite it with a ticket."""
        if not self._needs_tickets or transaction.connection is self._connection:
            try:
                return (await self.join(transaction.id, "", transaction.deadline_s))[0]
            except PermissionDenied:
                self._needs_tickets = True
        ticket = await transaction.await_ticket()
        return (await self.join(transaction.id, ticket, transaction.deadline_s))[0]

    async def join(self, transaction_id: str, ticket: str, deadline_s: float = math.inf) -> Granted:
        """A granted join counts as running work of the branch, until the joiner ends it."""
        loop = self._loop
        if asyncio.get_running_loop() is not loop:
            name = self.branches.name
            raise RuntimeError(f'Participant "{name}" was started on another event loop.')
        began_s, polls = loop.time(), 0
        if math.isinf(deadline_s):
            deadline_s = began_s + self._connection.timeout_s
        while isinstance(result := await self._ask(transaction_id, ticket, deadline_s), Failure):
            is_early = result.reason == reasons.REASON_UNKNOWN_TICKET
            if not is_early or loop.time() - began_s > _TICKET_WAIT_S:
                result.transaction_id = transaction_id
                raise to_error(result)
            await asyncio.sleep(_TICKET_POLL.delay_s(polls))
            polls += 1
        return result

    async def _ask(self, transaction_id: str, ticket: str, deadline_s: float) -> Granted | Failure:
        presence = self._presence
        if presence.send is None and not (presence.is_stopping or presence.refusal):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(presence.attached.wait(), deadline_s - self._loop.time())
        if presence.send is None:
            return presence.detached_failure()
        future: asyncio.Future[Granted | Failure] = self._loop.create_future()
        self._number += 1
        self._asked[self._number] = (transaction_id, future)
        join = wire.Join(number=self._number, transaction_id=transaction_id, ticket=ticket)
        presence.send(wire.FromParticipant(join=join))
        return await future

    def on_joined(self, joined: wire.Joined, send: Send) -> None:
        transaction_id, future = self._asked.pop(joined.number)
        if joined.HasField("failure"):
            if not future.done():
                future.set_result(joined.failure)
            return
        # Opened here and now, so that a later abort on this stream finds it.
        branch = self.branches.open(transaction_id, send)
        branch.running += 1
        branch.turn = joined.turn
        if future.done():
            failure = fail(reasons.REASON_ORPHAN_CALL, "A call was cancelled while it joined.")
            self.branches.fail(branch, failure)
        else:
            future.set_result((branch, joined.context))

    def on_detach(self) -> None:
        asked, self._asked, self._number = self._asked, {}, 0
        for _, future in asked.values():
            if not future.done():
                future.set_result(self._presence.detached_failure())
