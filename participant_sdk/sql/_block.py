"""One `connection()` or `session()` block: its turn on the branch, and the gate for its SQL."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

from participant_sdk import _loop_thread
from participant_sdk._errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
)
from participant_sdk.resource import Work
from participant_sdk.sql import _statements
from participant_sdk.sql._branch import Branch
from participant_sdk.sql._statements import Statement
from participant_sdk.sql.lines import Line

if TYPE_CHECKING:
    from participant_sdk.sql._open_database import OpenDatabase

# The blocks that the running code is inside. One that opens within another shares its turn.
_blocks_variable: ContextVar[tuple["Block", ...]] = ContextVar("txcoord_sql_blocks", default=())

# More of a statement that was admitted, such as the next rows of a cursor.
CONTINUATION = Statement()


class Block:
    work: Work
    branch: Branch
    line: Line
    first_serial: int

    def __init__(self, database: "OpenDatabase") -> None:
        self.database = database
        self.is_open = False
        self._outer = _blocks_variable.get()
        self._turn: asyncio.Lock | None = None
        self._inner_turn: asyncio.Lock | None = None
        self._forbade_writes = False

    @contextlib.contextmanager
    def blocking(self) -> Iterator[Self]:
        """The block, for a thread."""
        with _loop_thread.entered(self, self.database.loop):
            self._become_ambient()
            yield self

    def _become_ambient(self) -> None:
        _blocks_variable.set((*[block for block in self._outer if block.is_open], self))

    async def __aenter__(self) -> Self:
        self._using = self.database.host.work()
        self.work = await self._using.__aenter__()
        self.branch = self.database.branch(self.work)
        self.branch.blocks += 1
        try:
            await self._take_turn()
            self.line = self.branch.line or await self.database.connect(self.branch)
            self.check_branch()
            if self.work.read_only and not self.branch.forbids_writes:
                with self._own_statement():
                    await self.database.dialect.forbid_writes(self.line, self.branch)
                self.branch.forbids_writes = self._forbade_writes = True
        except BaseException as error:
            await self._leave(error)
            raise
        self.is_open = True
        self.first_serial = self.branch.serial + 1
        self._become_ambient()
        return self

    async def _take_turn(self) -> None:
        turn = self.branch.turn
        for block in self._outer:
            if block.is_open and block.branch is self.branch:
                turn = block._inner_turn = block._inner_turn or asyncio.Lock()
        await self._acquire(turn)
        self._turn = turn

    async def _acquire(self, turn: asyncio.Lock) -> None:
        if self.branch.blocks == 1:
            await turn.acquire()
            return
        try:
            async with self.database.waiting(self.branch, self.database.lock_timeout_s * 1.5):
                await turn.acquire()
        except TimeoutError:
            raise TransactionAborted(
                AbortReason.LOCK_ACQUIRE_TIMEOUT,
                f'Another block of this transaction kept its connection at "{self.database.name}". '
                "End a connection() or session() block before waiting for a call that opens one.",
            ) from None

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.is_open = False
        self._outer = ()
        try:
            if error is None:
                await self._conclude()
        except BaseException as late_error:
            await self._leave(late_error)
            raise
        await self._leave(error)

    async def _conclude(self) -> None:
        branch = self.branch
        if self._inner_turn is not None:
            await self._acquire(self._inner_turn)
        self.check_branch()
        if branch.running.locked():
            message = "A connection() or session() block ended while its statement was running."
            branch.refuse(TransactionAborted(AbortReason.ORPHAN_CALL, message))
        if self._forbade_writes:
            with self._own_statement():
                is_unchanged = await self.database.dialect.allow_writes(self.line, branch)
            branch.forbids_writes = False
            if not is_unchanged:
                self.work.check_writable()

    async def _leave(self, error: BaseException | None) -> None:
        """Never waits. Raises in place of an error that is the database's doing."""
        branch = self.branch
        abort = None if error is None else self._explain(error)
        if error is not None and branch.doom is None:
            branch.doom = abort or TransactionAborted(
                AbortReason.APPLICATION_ERROR, "An earlier block of this transaction failed."
            )
        if self._turn is not None:
            self._turn.release()
        self.database.vacate(branch)
        cause = abort or error
        await self._using.__aexit__(None if cause is None else type(cause), cause, None)
        if abort is not None and branch.failure in (error, error and error.__cause__):
            raise abort from error

    def _explain(self, error: BaseException) -> TransactionAborted | None:
        """The abort behind the error, if running the transaction again may help."""
        failure = self.branch.failure
        if not (isinstance(failure, Exception) and isinstance(error, Exception)):
            return None
        try:
            self.work.check()
        except TransactionAborted as aborted:
            return aborted
        except TransactionEnded:
            return None
        return self.database.explainer.transient_abort(self.branch, failure, self.work.read_only)

    @contextlib.contextmanager
    def _own_statement(self) -> Iterator[None]:
        self.branch.claim()
        try:
            yield
        except BaseException as error:
            self.branch.failure = error
            raise
        finally:
            self.branch.running.release()

    # The gate, in any thread

    def check_open(self) -> None:
        if not self.is_open:
            self.branch.refuse(
                TransactionEnded(
                    f'A connection or session of "{self.database.name}" was used after its block '
                    "had ended. Open a new block."
                )
            )

    def check_branch(self, *, recovers: bool = False) -> None:
        self.work.check()
        self.database.check(self.branch, recovers=recovers)

    def read(self, sql: str) -> Statement:
        return _statements.read(sql, self.database.dialect.syntax)

    def start(self, statement: Statement) -> None:
        """Raises, or must be followed by `finish`."""
        self.check_open()
        self.branch.claim()
        try:
            # Again, since another thread may have ended the block just before the claim.
            self.check_open()
            self.check_branch(recovers=statement.recovers)
            self.branch.admit(statement, self.work)
        except BaseException:
            self.branch.running.release()
            raise

    def note_failure(self, error: BaseException) -> None:
        """For a statement that failed before `start`, or after `finish`."""
        if self.is_open and not isinstance(error, TransactionError):
            self.branch.failure = self.branch.failure or error

    def finish(self, statement: Statement, error: BaseException | None = None) -> None:
        if error is not None:
            self.branch.failure = self.branch.failure or error
        elif statement.savepoints:
            self.branch.savepoints.note_success(statement, self, self.branch.serial)
            if statement.recovers:
                self.branch.failure = None
        self.branch.running.release()
