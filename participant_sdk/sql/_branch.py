"""One transaction's connection, and what its statements have done so far."""

import asyncio
import threading
from contextvars import ContextVar
from typing import NoReturn

from participant_sdk._errors import AbortReason, TransactionAborted, TransactionNotAllowed
from participant_sdk.resource import Work
from participant_sdk.sql._statements import Statement
from participant_sdk.sql.gids import Gid
from participant_sdk.sql.lines import Line


class Savepoint:
    __slots__ = ("covers_others", "is_open", "maker", "name", "serial")

    def __init__(self, name: str, maker: object, serial: int) -> None:
        self.name = name
        # The block and the statement that made it.
        self.maker = maker
        self.serial = serial
        # Code outside it has run a statement since, which a rollback would silently undo.
        self.covers_others = False
        self.is_open = True


# The savepoints that the running code is inside. The tasks that it starts are inside them too.
savepoints_variable: ContextVar[tuple[Savepoint, ...]] = ContextVar("txcoord_sql", default=())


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
        self._savepoints: list[Savepoint] = []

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
        if self._savepoints:
            self._check_savepoints(statement)
        self.wrote = self.wrote or statement.writes
        self.may_have_written = self.may_have_written or not work.read_only
        self.changed_session = self.changed_session or statement.changes_session
        self.left_state = self.left_state or statement.leaves_state

    def _check_savepoints(self, statement: Statement) -> None:
        inside = savepoints_variable.get()
        for verb, name in statement.savepoints:
            index = self._find(name)
            if verb == "ROLLBACK" and index is not None and self._savepoints[index].covers_others:
                message = (
                    "Rolling back this savepoint would also undo the statements of a parallel "
                    "task, or what another session flushed. Give each task its own connection() "
                    "or session() block, and flush an outer session before the savepoint."
                )
                self.refuse(TransactionAborted(AbortReason.ORPHAN_CALL, message, retryable=False))
        if not statement.savepoints or statement.writes:
            for savepoint in self._savepoints:
                savepoint.covers_others = savepoint.covers_others or savepoint not in inside

    def note_flush(self, block: object, first_serial: int) -> None:
        """A session that is older than a savepoint may flush changes that were made before it."""
        for savepoint in self._savepoints:
            if savepoint.maker is not block and savepoint.serial >= first_serial:
                savepoint.covers_others = True

    def note_success(self, statement: Statement, block: object) -> None:
        for verb, name in statement.savepoints:
            if verb == "SAVEPOINT":
                inside = [s for s in savepoints_variable.get() if s.is_open]
                self._savepoints.append(Savepoint(name, block, self.serial))
                savepoints_variable.set((*inside, self._savepoints[-1]))
            elif (index := self._find(name)) is not None:
                self.drop_savepoints(index + (verb == "ROLLBACK"))
        if statement.recovers:
            self.failure = None

    def drop_savepoints(self, start: int = 0) -> None:
        while len(self._savepoints) > start:
            self._savepoints.pop().is_open = False

    def _find(self, name: str) -> int | None:
        found = [i for i, savepoint in enumerate(self._savepoints) if savepoint.name == name]
        return found[-1] if found else None
