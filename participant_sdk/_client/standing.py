"""Keeps a process's calls from reaching another holder of a name that the process runs itself.

A second copy of an application, on another database, is quarantined. A call to its own name would
then commit in the first copy's database.
"""

import asyncio
import os
from collections.abc import Collection

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import AbortReason, TransactionAborted

_POLL_S = 0.01


class Standing:
    """What the coordinator last said of a participant that runs in this process."""

    def __init__(self, name: str, connection: Connection) -> None:
        self.name = name
        # That of the participant's own client.
        self.connection = connection
        # Kept while it dials again.
        self.quarantine = ""

    def start(self) -> None:
        _running[self] = unaccepted[self] = None

    def note_accepted(self) -> None:
        self.quarantine = ""
        unaccepted.pop(self, None)

    def note_quarantined(self, message: str) -> None:
        self.quarantine = message
        unaccepted[self] = None

    def stop(self) -> None:
        _running.pop(self, None)
        unaccepted.pop(self, None)


_running: dict[Standing, None] = {}
# Those that are quarantined, or have had no answer yet. Callers skip `check` while it is empty.
unaccepted: dict[Standing, None] = {}


def forget_all() -> None:
    """A new process runs none of the participants of the one before it."""
    _running.clear()
    unaccepted.clear()


os.register_at_fork(after_in_child=forget_all)


async def check(connection: Connection, names: Collection[str], timeout_s: float | None) -> None:
    """Raises unless `connection` may send new work to these participants."""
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
