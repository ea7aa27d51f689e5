"""Keeps a participant attached, by a stream on which each end names itself (rules 12 and 15)."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._base.logs import logger
from participant_sdk._participant.branches import acknowledge
from participant_sdk._participant.host import ParticipantHost
from participant_sdk.resource import Inventory, LogMark, Snapshots
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import fail, reasons
from txcoord.wire.link import Link, LinkClosed, LinkRefused, Stream

_Link = Link[wire.AttachRequest, wire.AttachResponse]

_WELCOME_TIMEOUT_S = 10.0
# Ids in all, so that Hello fits a message.
_MAX_DEPENDENCIES = 30_000
# Starting waits this long for a coordinator that is down.
_START_WAIT_S = 1.0

# Set where only a restart of the process can bring a participant another token.
stops_when_refused = ContextVar("stops_when_refused", default=False)


class Attacher:
    def __init__(self, host: ParticipantHost) -> None:
        self._host = host
        # The open stream, accepted or not.
        self.attachment: Attachment | None = None
        self._known_position = 0

    async def stay_attached(self) -> None:
        loop, standing, connection = self._host.loop, self._host.standing, self._host.connection
        began_s, failures = loop.time(), 0
        while not standing.is_stopping:
            tried_s = loop.time()
            try:
                cause = await self._attach()
            except LinkRefused as refusal:
                if stops_when_refused.get():
                    raise ResourceUnusable(f"{refusal} A restart reads its token anew.") from None
                # Once started it keeps trying: its token file may be replaced.
                cause, standing.refusal = str(refusal), refusal.failure
                standing.settled.set()
            except LinkClosed as error:
                cause = str(error)
            except ResourceUnusable:
                raise
            except Exception as error:
                cause = f"its store failed: {error}"
            if standing.is_stopping:
                return
            if loop.time() - began_s >= _START_WAIT_S:
                standing.settled.set()
            if standing.settled.is_set():
                dialer = connection.dialer
                standing.complain(f"is not attached to {dialer} ({cause}), and keeps trying.")
            failures = 1 if loop.time() - tried_s > 1 else failures + 1
            await asyncio.sleep(connection.redial_delay_s(failures))

    async def _attach(self) -> str:
        host = self._host
        inventory = await host.resource.scan()
        host.branches.adopt(inventory.prepared)
        host.log = inventory.log
        hello = make_hello(host, inventory, self._known_position)
        link = await host.connection.dialer.dial_participant()
        self.attachment = attachment = Attachment(link, host, inventory)
        try:
            return await attachment.run(hello)
        finally:
            self.attachment, self._known_position = None, attachment.known_position


def make_hello(host: ParticipantHost, inventory: Inventory, known_position: int) -> wire.Hello:
    hello = wire.Hello(
        name=host.name,
        store_id=inventory.store_id,
        methods=[method.wire for method in host.methods.values()],
        prepared=inventory.prepared,
        log=wire.LogMark(**inventory.log._asdict()),
        shared=host.resource.shared,
        prepare_frees_locks=not getattr(host.resource, "prepare_keeps_locks", True),
        applied_count=len(inventory.applied),
        checks=True,
        rereads=True,
        known_position=known_position,
        process_id=host.connection.process_id,
        serves=host.relays.serves,
        snapshots=isinstance(host.resource, Snapshots),
    )
    if not inventory.log.log_id:
        hello.origins.extend(wire.Origin(**origin._asdict()) for origin in inventory.origins)
    room = _MAX_DEPENDENCIES
    for transaction_id, uses in inventory.uses.items():
        if (room := room - 1 - len(uses)) >= 0:
            hello.dependencies.add(transaction_id=transaction_id, uses=uses)
    return hello


class Attachment:
    def __init__(self, link: _Link, host: ParticipantHost, inventory: Inventory) -> None:
        self._host = host
        self._branches = host.branches
        # What its Hello was made from.
        self._inventory = inventory
        self._stream = Stream(link, self._wrap)
        self.send: Callable[[wire.FromParticipant], None] = self._stream.put
        host.invocations.unsent_bytes = lambda: self._stream.backlog_bytes
        self.end = self._stream.end
        self.finish = self._stream.finish
        self._welcomed = False
        self._quarantined = False
        self._denied = False
        # For the next Hello, if the coordinator asks for the position to be read again.
        self.known_position = 0
        # Set once the store has saved which log it belongs to, or the stream has ended.
        self._bound = asyncio.Event()

    def _wrap(self, messages: list[wire.FromParticipant]) -> wire.AttachRequest:
        return wire.AttachRequest(messages=messages, position=self._host.resource.position)

    async def run(self, hello: wire.Hello) -> str:
        """Returns why the stream ended."""
        self.send(wire.FromParticipant(hello=hello))
        timer = self._host.loop.call_later(_WELCOME_TIMEOUT_S, self._give_up)
        try:
            cause = await self._stream.run(self._on_batch)
            if self._denied:
                raise LinkRefused(fail(reasons.REASON_PERMISSION_DENIED, cause))
            return cause
        finally:
            timer.cancel()
            self._branches.on_detach()
            self._bound.set()
            self._host.joins.on_detach()
            self._host.relays.on_detach()
            self._host.standing.on_detach()

    def _give_up(self) -> None:
        if not (self._welcomed or self._quarantined):
            self.end("no answer")

    def on_scan(self, log: LogMark) -> None:
        """A sibling may have been accepted, and have bound the store anew, just after our Hello."""
        if self._quarantined and not self._bound.is_set() and self._inventory.log[:2] != log[:2]:
            self.end("its store's log mark has changed")

    def _on_batch(self, batch: wire.AttachResponse) -> None:
        branches, send = self._branches, self.send
        for message in batch.messages:
            match message.WhichOneof("kind"):
                case "invoke":
                    self._host.invocations.start(message.invoke, send, self._bound)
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
                    self._host.invocations.check(message.check, send)
                case "replay":
                    self._host.invocations.replay(message.replay, send)
                case "joined":
                    self._host.joins.on_joined(message.joined, send)
                case "relay":
                    self._host.relays.on_relay(message.relay, send)
                case "relayed":
                    self._host.relays.on_relayed(message.relayed)
                case "open_snapshot":
                    self._host.snapshots.on_open(message.open_snapshot, send)
                case "take_snapshot":
                    self._host.snapshots.on_take(message.take_snapshot.transaction_id)
                case "hurry":
                    self._host.local.hurry(message.hurry.transaction_ids)
                case "welcome":
                    self._on_welcome(message.welcome)
                case "quarantine":
                    self._quarantined = True
                    self._host.standing.on_quarantine(message.quarantine.message)
                case "goodbye":
                    self.known_position = message.goodbye.position
                    self._denied = message.goodbye.denied
                    self.end(message.goodbye.message)
                    return
        if self._welcomed and batch.log_position > self._host.log.position:
            self._host.log = LogMark(*self._host.log[:2], batch.log_position)

    def _on_welcome(self, welcome: wire.Welcome) -> None:
        self._welcomed = True
        self._host.standing.ping_interval_s = welcome.ping_interval_ms / 1000
        self._host.relaxed = welcome.relaxed
        self._host.local.key = welcome.key
        self._branches.takes_follow_ups = welcome.takes_follow_ups
        self._host.log = LogMark(welcome.log.log_id, welcome.log.epoch_id, welcome.log.position)
        acknowledge(self.send, self._inventory.applied)
        self._host.left_behind.resend(self.send)
        self._branches.spawn(self._bind(self._host.log))

    async def _bind(self, log: LogMark) -> None:
        try:
            await self._host.resource.bind(log)
        except Exception as error:
            logger.debug('"%s" could not save the log\'s identity: %r', self._host.name, error)
            self.end(f"the store failed: {error}")
        else:
            if not self._bound.is_set():
                self._bound.set()
                self._host.standing.on_attached(self.send)
                # A kind may have been added since Hello.
                self._host.relays.announce()
