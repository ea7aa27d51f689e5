"""Keeps a participant attached: scans its store, dials, and does both again (rule 12)."""

import asyncio

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._participant.attachment import Attachment, make_hello
from participant_sdk._participant.host import ParticipantHost
from participant_sdk.resource import LogMark
from txcoord.wire.link import LinkClosed, LinkRefused

# Starting waits this long for a coordinator that is down.
_START_WAIT_S = 1.0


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
        hello = make_hello(host, inventory, self._known_position)
        link = await host.connection.dialer.dial_participant()
        self.attachment = attachment = Attachment(link, host, inventory)
        try:
            return await attachment.run(hello)
        finally:
            self.attachment, self._known_position = None, attachment.known_position

    def on_scan(self, log: LogMark) -> None:
        if self.attachment is not None:
            self.attachment.on_scan(log)
