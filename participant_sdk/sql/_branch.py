"""One transaction's connection, and what its statements have done so far."""

import asyncio
import threading
from typing import NoReturn

from participant_sdk._errors import TransactionAborted, TransactionNotAllowed
from participant_sdk.resource import Work
from participant_sdk.sql._savepoints import Savepoints
from participant_sdk.sql._statements import Statement
from participant_sdk.sql.gids import Gid
from participant_sdk.sql.lines import Line


class Branch:
    """Statements may run in any thread. All else happens on the event loop."""

    def __init__(self, gid: Gid, work: Work | None) -> None:
        self.gid = gid
        self.work = work
        self.line: Line | None = None
        # Blocks take turns. `blocks` also counts those that wait, whose timers are in `waiting`.
        self.turn = asyncio.Lock()
        self.blocks = 0
        self.waiting: list[asyncio.Timeout] = []
        self.vacated: asyncio.Event | None = None
        self.is_connecting = False
        self.is_over = False
        self.is_preparing = False
        self.voted_read_only = False
        self.prepared_s: float | None = None

        # Held while a statement runs. `serial` tells one statement from the next.
        self.running = threading.Lock()
        self.serial = 0
        self.wrote = False
        self.may_have_written = False
        self.changed_session = False
        self.left_state = False
        self.forbids_writes = False
        # On MariaDB and MySQL, how many writes the connection had run before the first read,
        # and before the current read-only block.
        self.write_count: int | None = None
        self.write_count_at_read_only = 0
        # A statement's error, until a savepoint undoes it. MariaDB would not remember it.
        self.failure: BaseException | None = None
        # A misuse, which nothing undoes.
        self.doom: Exception | None = None
        # The driver has given up the connection.
        self.is_broken = False
        self.savepoints = Savepoints()

    def refuse(self, error: Exception) -> NoReturn:
        self.doom = self.doom or error
        raise error

    def claim(self) -> None:
        if not self.running.acquire(blocking=False):
            self.refuse(
                TransactionNotAllowed(
                    "Two tasks or threads used one connection at once. Give each its own "
                    "connection() or session() block, and they will take turns."
                )
            )
        self.serial += 1

    def admit(self, statement: Statement, work: Work) -> None:
        """After `claim`: raises if the statement may not run."""
        if statement.refusal:
            self.refuse(TransactionNotAllowed(statement.refusal))
        if work.read_only and (statement.writes or statement.unlocks):
            try:
                work.check_writable()
            except TransactionAborted as error:
                self.refuse(error)
        if (refusal := self.savepoints.admit(statement)) is not None:
            self.refuse(refusal)
        self.wrote = self.wrote or statement.writes
        self.may_have_written = self.may_have_written or not work.read_only
        self.changed_session = self.changed_session or statement.changes_session
        self.left_state = self.left_state or statement.leaves_state
