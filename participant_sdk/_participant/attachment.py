"""One stream from a participant to the coordinator."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from participant_sdk._participant.branches import Branch, Branches, acknowledge, logger
from participant_sdk._participant.invocations import Invocations
from participant_sdk.resource import Inventory, LogMark, Resource
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.wire.failures import Failure, fail, reasons
from txcoord.wire.link import Link, LinkRefused, Stream

if TYPE_CHECKING:
    from participant_sdk._participant.host import ParticipantHost

JoinResult = tuple[Branch, CallContext] | Failure


class Attachment:
    def __init__(
        self,
        link: Link[wire.AttachRequest, wire.AttachResponse],
        host: "ParticipantHost",
        resource: Resource,
        branches: Branches,
        invocations: Invocations,
    ) -> None:
        self._host = host
        self._resource = resource
        self._branches = branches
        self._invocations = invocations
        self._stream = Stream(link, self._wrap)
        self.send: Callable[[wire.FromParticipant], None] = self._stream.put
        self.end = self._stream.end
        self.finish = self._stream.finish
        self.welcomed = False
        self._denied = False
        # For the next Hello, if the coordinator asks for the position to be read again.
        self.known_position = 0
        self.ping_interval_s = 60.0
        # Set once the store has saved which log it belongs to, or the stream has ended.
        self._bound = asyncio.Event()
        self._inventory: Inventory | None = None
        self._joins: dict[int, tuple[str, asyncio.Future[JoinResult]]] = {}
        self._join_number = 0

    def _wrap(self, messages: list[wire.FromParticipant]) -> wire.AttachRequest:
        return wire.AttachRequest(messages=messages, position=self._resource.position)

    async def run(self, hello: wire.Hello, inventory: Inventory) -> str:
        """Returns why the stream ended."""
        self._inventory = inventory
        self.send(wire.FromParticipant(hello=hello))
        try:
            cause = await self._stream.run(self._on_batch)
            if self._denied:
                raise LinkRefused(fail(reasons.REASON_PERMISSION_DENIED, cause))
            return cause
        finally:
            self._branches.on_detach()
            self._bound.set()
            for _, future in self._joins.values():
                if not future.done():
                    future.set_result(self._host.detached_failure())

    def _on_batch(self, batch: wire.AttachResponse) -> None:
        branches, send = self._branches, self.send
        for message in batch.messages:
            match message.WhichOneof("kind"):
                case "invoke":
                    self._invocations.start(message.invoke, send, self._bound)
                case "prepare":
                    branches.on_prepare(message.prepare.transaction_id, send, self._bound)
                case "decide" if message.decide.commit:
                    branches.on_commit(message.decide.transaction_ids, send)
                case "decide":
                    branches.on_abort(message.decide.transaction_ids, message.decide.cause)
                case "forget":
                    branches.spawn(branches.forget(list(message.forget.transaction_ids)))
                case "noted":
                    self._host.left_behind.unnoted.pop(message.noted.transaction_id, None)
                case "check":
                    self._invocations.check(message.check, send)
                case "joined":
                    self._on_joined(message.joined)
                case "welcome":
                    self._on_welcome(message.welcome)
                case "quarantine":
                    self._host.on_quarantine(message.quarantine.message)
                case "goodbye":
                    self.known_position = message.goodbye.position
                    self._denied = message.goodbye.denied
                    self.end(message.goodbye.message)
                    return
        if self.welcomed and batch.log_position > self._host.log.position:
            self._host.log = LogMark(*self._host.log[:2], batch.log_position)

    def _on_welcome(self, welcome: wire.Welcome) -> None:
        self.welcomed = True
        self.ping_interval_s = welcome.ping_interval_ms / 1000
        self._host.relaxed = welcome.relaxed
        self._host.log = LogMark(welcome.log.log_id, welcome.log.epoch_id, welcome.log.position)
        if self._inventory is not None:
            acknowledge(self.send, self._inventory.applied)
        self._host.left_behind.resend(self.send)
        self._branches.spawn(self._bind(self._host.log))

    async def _bind(self, log: LogMark) -> None:
        try:
            await self._resource.bind(log)
        except Exception as error:
            logger.debug('"%s" could not save the log\'s identity: %r', self._host.name, error)
            self.end(f"the store failed: {error}")
        else:
            if not self._bound.is_set():
                self._bound.set()
                self._host.on_attached(self)

    def join(self, transaction_id: str, ticket: str) -> asyncio.Future[JoinResult]:
        """A granted join counts as running work of the branch, until the joiner ends it."""
        future: asyncio.Future[JoinResult] = asyncio.get_running_loop().create_future()
        self._join_number += 1
        self._joins[self._join_number] = (transaction_id, future)
        join = wire.Join(number=self._join_number, transaction_id=transaction_id, ticket=ticket)
        self.send(wire.FromParticipant(join=join))
        return future

    def _on_joined(self, joined: wire.Joined) -> None:
        transaction_id, future = self._joins.pop(joined.number)
        if joined.HasField("failure"):
            if not future.done():
                future.set_result(joined.failure)
            return
        # Opened here and now, so that a later abort on this stream finds it.
        branch = self._branches.open(transaction_id, self.send)
        branch.running += 1
        branch.turn = joined.turn
        if future.done():
            failure = fail(reasons.REASON_ORPHAN_CALL, "A call was cancelled while it joined.")
            self._branches.fail(branch, failure)
        else:
            future.set_result((branch, joined.context))
