"""Whether the coordinator has accepted a participant, and if it has not, why."""

import asyncio

from participant_sdk._base.connection import Connection
from participant_sdk._base.logs import logger
from participant_sdk._base.metrics import ParticipantMetrics
from participant_sdk._client.standing import Standing
from participant_sdk._participant.branch import Send
from txcoord.wire.failures import Failure, fail, reasons


class Presence:
    def __init__(self, name: str, connection: Connection, metrics: ParticipantMetrics) -> None:
        self._name = name
        self._connection = connection
        self._metrics = metrics
        # Set while it is accepted and takes work.
        self.send: Send | None = None
        self.attached = asyncio.Event()
        self.ping_interval_s = 60.0
        # What the coordinator said on the open stream, if it has not accepted it.
        self.quarantine = ""
        # Set while the coordinator refuses its token.
        self.refusal: Failure | None = None
        # What the clients of this process go by.
        self.standing = Standing(name, connection)
        # Set once starting need not wait any longer.
        self.settled = asyncio.Event()
        self.is_stopping = False
        self._last_complaint = ""

    @property
    def is_attached(self) -> bool:
        return self.send is not None

    def on_attached(self, send: Send) -> None:
        self.send, self.quarantine, self.refusal, self._last_complaint = send, "", None, ""
        self.standing.note_accepted()
        self.attached.set()
        self.settled.set()
        self._metrics.attached.set(1)
        logger.info('Participant "%s" is attached to %s.', self._name, self._connection.dialer)

    def on_quarantine(self, message: str) -> None:
        self.quarantine, self.refusal = message, None
        self.standing.note_quarantined(message)
        self.settled.set()
        logger.error("%s", message)

    def on_detach(self) -> None:
        self.send, self.quarantine = None, ""
        self.attached.clear()
        self._metrics.attached.set(0)

    def complain(self, text: str) -> None:
        if text != self._last_complaint:
            self._last_complaint = text
            logger.warning('Participant "%s" %s', self._name, text)

    def detached_failure(self) -> Failure:
        message = self.quarantine or f'Participant "{self._name}" is not attached.'
        if self.refusal is not None:
            message += f" {self.refusal.message}"
        return fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message)
