"""Keeps a participant attached: dials, says what its store holds, and dials again (rule 12)."""

import asyncio

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._participant.attachment import Attachment
from participant_sdk._participant.host import ParticipantHost
from participant_sdk.resource import Inventory, LogMark
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.link import LinkClosed, LinkRefused

# Starting waits this long for a coordinator that is down.
_START_WAIT_S = 1.0
_WELCOME_TIMEOUT_S = 10.0
# Ids in all, so that Hello fits a message.
_MAX_DEPENDENCIES = 30_000


class Attacher:
    def __init__(self, host: ParticipantHost) -> None:
        self._host = host
        # The open stream, accepted or not.
        self.attachment: Attachment | None = None
        self._known_position = 0

    async def stay_attached(self) -> None:
        loop, presence, connection = self._host.loop, self._host.presence, self._host.connection
        began_s, failures = loop.time(), 0
        while not presence.is_stopping:
            tried_s = loop.time()
            try:
                cause = await self._attach()
            except LinkRefused as refusal:
                # Once started it keeps trying: its token file may be replaced.
                cause, presence.refusal = str(refusal), refusal.failure
                presence.settled.set()
            except LinkClosed as error:
                cause = str(error)
            except ResourceUnusable:
                raise
            except Exception as error:
                cause = f"its store failed: {error}"
            if presence.is_stopping:
                return
            if loop.time() - began_s >= _START_WAIT_S:
                presence.settled.set()
            if presence.settled.is_set():
                dialer = connection.dialer
                presence.complain(f"is not attached to {dialer} ({cause}), and keeps trying.")
            failures = 1 if loop.time() - tried_s > 1 else failures + 1
            await asyncio.sleep(connection.redial_delay_s(failures))

    async def _attach(self) -> str:
        host = self._host
        inventory = await host.resource.scan()
        host.branches.adopt(inventory.prepared)
        host.log = inventory.log
        hello = self._hello(inventory)
        attachment = Attachment(await host.connection.dialer.dial_participant(), host, inventory)

        def give_up() -> None:
            if not (attachment.welcomed or host.presence.quarantine):
                attachment.end("no answer")

        timer = host.loop.call_later(_WELCOME_TIMEOUT_S, give_up)
        self.attachment = attachment
        try:
            return await attachment.run(hello)
        finally:
            timer.cancel()
            self.attachment, self._known_position = None, attachment.known_position

    def _hello(self, inventory: Inventory) -> wire.Hello:
        host = self._host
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
            known_position=self._known_position,
        )
        room = _MAX_DEPENDENCIES
        for transaction_id, uses in inventory.uses.items():
            if (room := room - 1 - len(uses)) >= 0:
                hello.dependencies.add(transaction_id=transaction_id, uses=uses)
        return hello

    def on_scan(self, log: LogMark) -> None:
        """A sibling may have been accepted, and have bound the store anew, just after our Hello."""
        attachment = self.attachment
        if (
            self._host.presence.quarantine
            and attachment
            and attachment.inventory.log[:2] != log[:2]
        ):
            attachment.end("its store's log mark has changed")
