"""One turn on a branch's connection, and the gate for the SQL that runs in it."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Self, cast

from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
)
from participant_sdk._base.stand_ins import Resize, pool_of_this_thread
from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.resource import Work
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import SqlConnection
from participant_sdk.sql._base.savepoints import Savepoint
from participant_sdk.sql._base.statements import Statement
from participant_sdk.sql._base.turn import Turn
from participant_sdk.sql._resource.open_database import OpenDatabase
from txcoord.process import forking

# The blocks that the running code is inside. One that opens within another shares its turn.
_blocks_variable: ContextVar[tuple["Block", ...]] = ContextVar("txcoord_sql_blocks", default=())

# More of a statement that was admitted, such as the next rows of a cursor.
CONTINUATION = Statement()

_USED_OUTSIDE = (
    "This session or connection belongs to transaction {}, and the code that uses it runs outside "
    "that transaction. Give a thread its context, with asyncio.to_thread() or "
    "contextvars.copy_context().run. In FastAPI, a plain `def` dependency has a context of its "
    "own: open the transaction in the handler or in an `async def` dependency. Under SUPPRESS or "
    "CREATE, open a new session."
)


def check_ambient(transaction: LocalTransaction) -> None:
    scope_variable.get().check_inside(transaction, _USED_OUTSIDE)


class Block:
    """A `connection()` or `session()` block, or a brief one around one statement of a session.

    An error that leaves a brief block dooms nothing yet, as its session may still roll back.
    """

    work: Work
    branch: Branch
    connection: SqlConnection
    first_serial: int

    def __init__(self, database: OpenDatabase, *, is_brief: bool = False) -> None:
        self.database = database
        self.is_brief = is_brief
        # Its statement says NOWAIT, so a lock that is taken is an answer and no accident.
        self.expects_busy = False
        # No unit looks after its savepoints, so the branch must.
        self.owns_savepoints = not is_brief
        self.transaction = cast(LocalTransaction, ambient_transaction())
        self.is_open = False
        self._thread_pool: Resize | None = None
        self._outer = _blocks_variable.get()
        self._turn: Turn | None = None
        self._inner_turn: Turn | None = None
        self._read_only_from: Savepoint | None = None

    def blocking(self) -> contextlib.AbstractContextManager["Block"]:
        """The block, for a thread. With a blocking driver it needs the event loop only to wait."""
        self._thread_pool = pool_of_this_thread()
        if self.database.is_blocking and asyncio._get_running_loop() is None:
            return self
        return self._held_on_loop()

    def __enter__(self) -> Self:
        forking.check()
        return loop_thread.at_once(self.__aenter__())

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        loop_thread.at_once(self.__aexit__(None, error, None))

    @contextlib.contextmanager
    def _held_on_loop(self) -> Iterator[Self]:
        with loop_thread.entered(self, self.database.loop):
            self._become_ambient()
            yield self

    def _become_ambient(self) -> None:
        _blocks_variable.set((*[block for block in self._outer if block.is_open], self))

    async def __aenter__(self) -> Self:
        self._using = self.database.host.work()
        self.work = await self._using.__aenter__()
        self.branch = self.database.occupy(self.work)
        try:
            await self._take_turn()
            self.branch.thread_pool = self._thread_pool
            self.connection = self.branch.connection or await self.database.connect(self.branch)
            self.check_branch(recovers=self.is_brief)
            if self.must_forbid_writes and not self.is_brief:
                await self.forbid_writes()
        except BaseException as error:
            await self._leave(error)
            raise
        self.is_open = True
        self.first_serial = self.branch.serial + 1
        self._become_ambient()
        return self

    @property
    def must_forbid_writes(self) -> bool:
        return self.work.read_only and not self.branch.forbids_writes

    async def forbid_writes(self) -> None:
        """Until the block ends."""
        self.check_branch()
        with self.own_statement():
            await self.database.dialect.forbid_writes(self.connection, self.branch)
        self.branch.forbids_writes = True
        # On PostgreSQL it is a savepoint, whose end also ends those that were set after it.
        self._read_only_from = self.branch.savepoints.push("", self.branch.serial)

    async def _take_turn(self) -> None:
        turn = self.branch.turn
        for block in self._outer:
            if block.is_open and block.branch is self.branch:
                turn = block._inner_turn = block._inner_turn or Turn()
        await self._acquire(turn)
        self._turn = turn

    async def _acquire(self, turn: Turn) -> None:
        if not turn.try_take():
            await loop_thread.on_loop(self._wait_for(turn), self.database.loop)

    async def _wait_for(self, turn: Turn) -> None:
        try:
            with self.database.waiting(self.branch, self.database.lock_timeout_s * 1.5):
                await turn.take()
        except TimeoutError:
            raise TransactionAborted(
                AbortReason.LOCK_ACQUIRE_TIMEOUT,
                f'Another block of this transaction kept its connection at "{self.database.name}". '
                "End a connection() or session() block before waiting for a call that opens one.",
            ) from None

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.is_open = False
        self._outer = ()
        if self.is_brief and error is not None and self.is_survivable(error):
            error = None
        try:
            if error is None:
                await self._conclude()
            elif isinstance(error, Exception):
                await self.database.look_back(self.branch, self.connection)
        except BaseException as late_error:
            await self._leave(late_error)
            raise
        await self._leave(error)

    def is_survivable(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or isinstance(error, TransactionError):
            return False
        abort = self._explain(error)
        is_busy = getattr(abort, "reason", None) is AbortReason.LOCK_ACQUIRE_TIMEOUT
        return abort is None or (is_busy and self.expects_busy)

    async def _conclude(self) -> None:
        branch = self.branch
        if self._inner_turn is not None:
            await self._acquire(self._inner_turn)
        if not self.is_brief:
            await self.database.look_back(branch, self.connection)
        self.check_branch(recovers=self.is_brief)
        if branch.running.locked():
            message = "A connection() or session() block ended while its statement was running."
            branch.refuse(TransactionAborted(AbortReason.ORPHAN_CALL, message))
        if self._read_only_from is not None:
            branch.forbids_writes = False
            if branch.failure is None:
                with self.own_statement():
                    is_unchanged = await self.database.dialect.allow_writes(self.connection, branch)
                branch.savepoints.release(self._read_only_from)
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

    def _explain(self, error: BaseException) -> TransactionError | None:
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
    def own_statement(self) -> Iterator[None]:
        self.branch.claim()
        try:
            yield
        except TransactionError as error:
            self.branch.refuse(error)
        except BaseException as error:
            self.branch.failure = self.branch.failure or error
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

    def check_user(self) -> None:
        """Raises unless it is open, and the running code is in its transaction."""
        if self.is_open and scope_variable.get().transaction is self.transaction:
            return
        self.check_open()
        try:
            check_ambient(self.transaction)
        except TransactionError as error:
            self.branch.refuse(error)

    def check_branch(self, *, recovers: bool = False) -> None:
        self.work.check()
        self.database.check(self.branch, recovers=recovers)

    def read(self, sql: str) -> Statement:
        return self.database.dialect.read_statement(sql, self.connection)

    def start(self, statement: Statement) -> None:
        """Raises, or must be followed by `finish`."""
        self.check_user()
        self.branch.claim()
        try:
            # Again, since another thread may have ended the block just before the claim.
            self.check_open()
            self.check_branch(recovers=statement.recovers)
            self.branch.admit(statement, self.work)
        except BaseException:
            self.branch.running.release()
            raise

    def finish(self, statement: Statement, error: BaseException | None = None) -> None:
        if error is not None:
            self.branch.failure = self.branch.failure or error
        elif statement.savepoints:
            maker = self if self.owns_savepoints else None
            self.branch.savepoints.note_success(statement, maker, self.branch.serial)
            if statement.recovers:
                self.branch.failure = None
        self.branch.running.release()
