"""One transaction's connection, and what its statements have done so far."""

import asyncio
import threading
from typing import NoReturn

from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionError,
    TransactionNotAllowed,
)
from participant_sdk._base.stand_ins import Resize
from participant_sdk.resource import Work
from participant_sdk.sql._base.connection import SqlConnection
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._base.savepoints import Savepoints
from participant_sdk.sql._base.statements import READS_LATEST, Statement
from participant_sdk.sql._base.timeouts import Timeout
from participant_sdk.sql._base.turn import Turn


class Branch:
    """Its blocks and statements may run in any thread. It ends on the event loop."""

    def __init__(self, gid: Gid, work: Work | None) -> None:
        self.gid = gid
        self.work = work
        self.connection: SqlConnection | None = None
        self.generation = 0
        # Blocks take turns. `blocks` also counts those that wait, whose timers are in `waiting`.
        self.turn = Turn()
        self.blocks = 0
        self.waiting: list[Timeout] = []
        # Of the thread of the last block to take the turn, if that pool can have stand-ins.
        self.thread_pool: Resize | None = None
        self.vacated: asyncio.Event | None = None
        self.is_connecting = False
        self.is_exclusive = False
        self.is_snapshot = False
        self.isolation = ""
        self.is_over = False
        self.is_preparing = False
        self.voted_read_only = False
        self.prepared_s: float | None = None

        # Held while a statement runs. `serial` tells one statement from the next.
        self.running = threading.Lock()
        self.serial = 0
        self.wrote = False
        self.may_have_written = False
        self.locked_session = False
        self.forbids_writes = False
        # On MariaDB and MySQL, how many writes had run before the current read-only block.
        self.write_count_at_read_only: int | None = 0
        # The last statement whose effects were looked at, and what an abort would leave behind.
        self.examined_serial = 0
        self.cannot_roll_back = False
        self.left_behind = ""
        # A statement's error, until a savepoint undoes it. MariaDB would not remember it.
        self.failure: BaseException | None = None
        # A misuse, which nothing undoes.
        self.doom: Exception | None = None
        # The driver has given up the connection.
        self.is_broken = False
        self.savepoints = Savepoints()

    @property
    def was_committed(self) -> bool:
        """`Resource.rollback` also ends a branch that only read, after its transaction commits."""
        if self.work is None or self.is_snapshot or not self.voted_read_only:
            return False
        try:
            self.work.check()
        except TransactionError as error:
            return not isinstance(error, TransactionAborted)
        return True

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
        if self.is_snapshot and statement.reads_latest and not statement.writes:
            self.refuse(TransactionAborted(AbortReason.READ_ONLY_VIOLATED, READS_LATEST))
        if work.read_only and statement.writes:
            try:
                work.check_writable()
            except TransactionAborted as error:
                self.refuse(error)
        if (refusal := self.savepoints.admit(statement)) is not None:
            self.refuse(refusal)
        self.wrote = self.wrote or statement.writes
        self.may_have_written = self.may_have_written or not work.read_only
        self.locked_session = self.locked_session or statement.locks_session
