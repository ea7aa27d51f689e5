"""Whether the coordinator has accepted each participant that runs in this process (rule 15).

A second copy of an application, on another database, is quarantined. A call to its own name would
then commit in the first copy's database, so the process's clients `check` first. What a
caller hears about a commit does not come through an attachment, so it is weighed here too.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk._base.logs import logger
from participant_sdk._base.metrics import ParticipantMetrics
from participant_sdk._context.loop_thread import blocked_loop
from participant_sdk._context.root import Root
from txcoord.v1.participant_pb2 import FromParticipant
from txcoord.wire import ids
from txcoord.wire.failures import Failure, fail, reasons

_POLL_S = 0.01


class Standing:
    def __init__(self, name: str, connection: Connection, metrics: ParticipantMetrics) -> None:
        self.name = name
        # That of the participant's own client.
        self.connection = connection
        self.loop = asyncio.get_running_loop()
        self._metrics = metrics
        # Set while it is accepted and takes work.
        self.send: Callable[[FromParticipant], None] | None = None
        self.attached = asyncio.Event()
        self.ping_interval_s = 60.0
        # Why the coordinator has not accepted it. Kept while it dials again.
        self.quarantine = ""
        # Set while the coordinator refuses its token.
        self.refusal: Failure | None = None
        # Set once starting need not wait any longer.
        self.settled = asyncio.Event()
        self.is_stopping = False
        self._last_complaint = ""

    def start(self) -> None:
        _running[self] = unaccepted[self] = None

    def stop(self) -> None:
        _running.pop(self, None)
        unaccepted.pop(self, None)

    def on_attached(self, send: Callable[[FromParticipant], None]) -> None:
        self.send, self.quarantine, self.refusal, self._last_complaint = send, "", None, ""
        unaccepted.pop(self, None)
        self.attached.set()
        self.settled.set()
        self._metrics.attached.set(1)
        logger.info('Participant "%s" is attached to %s.', self.name, self.connection.dialer)

    def on_quarantine(self, message: str) -> None:
        self.quarantine, self.refusal = message, None
        unaccepted[self] = None
        self.settled.set()
        logger.error("%s", message)

    def on_detach(self) -> None:
        self.send = None
        self.attached.clear()
        self._metrics.attached.set(0)

    def complain(self, text: str) -> None:
        if text != self._last_complaint:
            self._last_complaint = text
            logger.warning('Participant "%s" %s', self.name, text)

    def detached_failure(self) -> Failure:
        message = self.quarantine or f'Participant "{self.name}" is not attached.'
        if self.refusal is not None:
            message += f" {self.refusal.message}"
        return fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message)


_running: dict[Standing, None] = {}
# Those that are quarantined, or have had no answer yet.
unaccepted: dict[Standing, None] = {}
# Each starts a participant that `start` has yet to open in this process.
dormant: dict[Callable[[], Awaitable[object]], None] = {}


def expect_anew(address: str) -> list[Standing]:
    """Another coordinator takes the place of this one, and has accepted none of them yet."""
    moved = [each for each in list(_running) if str(each.connection.dialer) == address]
    unaccepted.update(dict.fromkeys(moved))
    return moved


def forget_all() -> None:
    """A new process runs none of the participants of the one before it."""
    _running.clear()
    unaccepted.clear()
    dormant.clear()


os.register_at_fork(after_in_child=forget_all)


def moves_mark(transaction_id: str, position: int, mark_epoch_id: str, mark_position: int) -> bool:
    """Whether a store saves the log's position that came with the answer to a commit."""
    return position > mark_position and mark_epoch_id == ids.epoch_of(transaction_id)


def on_late_abort(root: Root) -> None:
    """It may come from an older copy of the log, which only a store's attachment reveals."""
    root.let_go()


def needs_check() -> bool:
    return bool(unaccepted or dormant or blocked_loop())


async def check(connection: Connection, names: Collection[str], timeout_s: float | None) -> None:
    """Raises unless `connection` may send new work to these participants."""
    await asyncio.gather(*(start() for start in list(dormant)))
    _check_not_blocked(connection, names)
    deadline_s = connection.now_s() + (timeout_s or connection.timeout_s)
    while (standing := _in_the_way(connection, names)) is not None:
        if standing.quarantine:
            raise TransactionAborted(
                AbortReason.PARTICIPANT_UNAVAILABLE,
                f"Nothing was sent, since this process's own participant is quarantined. "
                f"{standing.quarantine}",
                retryable=False,
            )
        if connection.now_s() >= deadline_s:
            message = f'Nothing was sent, since "{standing.name}" in this process has not attached.'
            raise TransactionAborted(AbortReason.PARTICIPANT_UNAVAILABLE, message)
        await connection.wait(deadline_s, admitted=True)
        # The participant may run on another event loop.
        await asyncio.sleep(_POLL_S)


async def wait_until_attached(
    connection: Connection, names: Collection[str], deadline_s: float
) -> None:
    """For those of them that run in this process, so that no other replica is chosen."""
    while connection.now_s() < deadline_s:
        here = [s for s in list(_running) if s.name in names and _dials_the_same(s, connection)]
        expected = {s.name for s in here if not (s.is_stopping or s.quarantine or s.refusal)}
        if expected <= {s.name for s in here if s.send is not None}:
            return
        await asyncio.sleep(_POLL_S)


def _check_not_blocked(connection: Connection, names: Collection[str]) -> None:
    loop = blocked_loop()
    for standing in list(_running):
        is_stuck = standing.loop is loop and standing.name in names
        if is_stuck and _dials_the_same(standing, connection):
            raise RuntimeError(
                f'This call would block the event loop on which "{standing.name}" has to serve it. '
                "In an `async def`, use the async Client, or move the call to asyncio.to_thread()."
            )


def _in_the_way(connection: Connection, names: Collection[str]) -> Standing | None:
    for standing in list(unaccepted):
        is_own = standing.connection is connection
        if is_own and (standing.quarantine or standing.name in names):
            return standing
        if standing.name in names and _dials_the_same(standing, connection):
            rivals = [s for s in list(_running) if s not in unaccepted and s.name == standing.name]
            if not any(_dials_the_same(rival, connection) for rival in rivals):
                return standing
    return None


def _dials_the_same(standing: Standing, connection: Connection) -> bool:
    return str(standing.connection.dialer) == str(connection.dialer)
