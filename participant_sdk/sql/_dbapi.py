"""The DB-API connection that SQLAlchemy is given in a branch. All that it does passes the gate."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, cast

from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
    TransactionNotAllowed,
)
from participant_sdk._context.transaction import Transaction, current_transaction, scope_variable
from participant_sdk.sql import _effects
from participant_sdk.sql._block import CONTINUATION, Block, check_ambient
from participant_sdk.sql._branch import Branch
from participant_sdk.sql._cursors import UNKNOWN, BufferedCursor, DeclaredCursor, GatedCursor
from participant_sdk.sql._effects import Effect
from participant_sdk.sql._joint import Joint
from participant_sdk.sql._statements import Statement
from participant_sdk.sql._units import Unit, Units
from participant_sdk.sql.engine_lines import EngineLine
from participant_sdk.sql.lines import Rows

# The ways in which drivers begin or end a transaction, other than commit() and rollback().
_TRANSACTION_CONTROL = ("tpc_", "begin", "set_", "transaction", "detach")


class GatedConnection:
    """With a `block`, it is that block's. Without, it takes a turn for each statement."""

    branch: Branch
    _line: EngineLine
    _units: Units

    def __init__(self, joint: Joint, transaction: Transaction, block: Block | None = None) -> None:
        self.joint = joint
        self.transaction = transaction
        self.is_block = block is not None
        self.unit: Unit | None = None
        # A `with` of its owner will call commit().
        self.will_commit = False
        self._block = block
        self._has_joined = False
        self._is_closed = False
        if block is not None:
            self._join(block)

    def __del__(self) -> None:
        self.drop()

    def _join(self, block: Block) -> None:
        self.branch, self._line = block.branch, cast(EngineLine, block.line)
        self._units = self.joint.units(block.branch)
        self._has_joined = True

    @property
    def has_effects(self) -> bool:
        return self.unit is not None and self.unit.has_effects

    @property
    def is_valid(self) -> bool:
        """Once this is false, no more SQL is sent to clean up."""
        if self.transaction._closed or self.transaction._failure or not self._has_joined:
            return False
        if self._block is not None and not self._block.is_open:
            return False
        return not (self.branch.is_broken or self.branch.is_over or self.branch.doom)

    def refuse(self, error: Exception | str) -> NoReturn:
        error = TransactionNotAllowed(error) if isinstance(error, str) else error
        self.transaction._doom_by(error)
        if self._has_joined:
            self.branch.refuse(error)
        raise error

    def check(self) -> None:
        """Raises unless the running code may use it."""
        if self._block is not None:
            self._block.check_open()
            self._block.check_ambient()
            return
        if self._is_closed:
            self.refuse("This cursor's connection was closed, or has moved on. Make a new cursor.")
        ambient = current_transaction()
        if ambient is not None and ambient.id == self.transaction.id and not ambient._closed:
            # Another call of the same transaction may go on with it.
            self.transaction = ambient
        if self.transaction._closed:
            self.refuse(ended())
        check_ambient(self.transaction)

    @contextlib.contextmanager
    def turn(self) -> Iterator[Block]:
        self.check()
        if self._block is not None:
            yield self._block
            return
        block = Block(self.joint.database, is_brief=True)
        try:
            with _awaited(block) if self.joint.is_async else block.blocking():
                if not self._has_joined:
                    self._join(block)
                self._block = block
                yield block
        except BaseException as error:
            if self._block is None:
                self.transaction._doom_by(error)
            raise
        finally:
            self._block = None

    def execute(self, sql: str, run: Callable[[], Any], *, is_streaming: bool) -> Any:
        with self.turn() as block:
            block.expects_busy = "nowait" in sql[-40:].lower()
            statement = block.read(sql)
            effect = Effect.WRITES if statement.writes else _effects.read(sql)[0]
            if is_streaming:
                # A rollback to an earlier mark would close its cursor.
                effect = max(effect, Effect.HOLDS)
            return self._run(block, statement, effect, run)

    def call(self, statement: Statement, function: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        effect = Effect.WRITES if statement.writes else Effect.QUERIES
        with self.turn() as block:
            return self._run(block, statement, effect, functools.partial(function, *a, **k))

    def _run(
        self, block: Block, statement: Statement, effect: Effect, run: Callable[[], Any]
    ) -> Any:
        if block.work.read_only and effect is Effect.QUERIES:
            effect = Effect.NONE
        unit = self._admit(block, statement, effect)
        if block.is_brief and block.must_forbid_writes and not statement.savepoints:
            self.joint.wait(block.forbid_writes())
        block.start(statement)
        try:
            with self._line.in_use:
                refusal = block.database.dialect.inspect(statement, self.branch, self._rows)
                result = None if refusal else run()
        except BaseException as error:
            block.finish(CONTINUATION, None if self._spoils_nothing(error) else error)
            unit.failure = self.branch.failure
            if self.is_block and not block.is_survivable(error):
                # The ORM rolls back at once, and the block must still end in a retryable abort.
                unit.failure = None
            raise
        block.finish(statement)
        unit.failure = None
        if refusal:
            self.refuse(refusal)
        return result

    def _unit_for(self, effect: Effect) -> Unit:
        is_new = self.unit is None
        unit = self.unit = self.unit or self._units.begin(is_block=self.is_block)
        if not unit.is_open:
            self.refuse("This session's work has been undone. Call rollback() before going on.")
        if (is_new or effect is Effect.WRITES) and not (unit.wrote_at or self.is_block):
            self.transaction._on_close.append(self._closer(unit))
        return unit

    def _admit(self, block: Block, statement: Statement, effect: Effect) -> Unit:
        block.check_branch(recovers=True)
        unit = self._unit_for(effect)
        with block.own_statement():
            if self.branch.failure is not None:
                self._units.drop_failed(self.branch.failure, unit)
            self.joint.undo_dropped(self.branch, self._units)
            if self.branch.failure is None or statement.recovers:
                run = functools.partial(self.joint.run, self._line)
                self._units.admit(unit, statement, effect, self.branch.serial, run)
        return unit

    def _closer(self, unit: Unit) -> Callable[[], None]:
        """It must not keep this connection from being collected."""
        joint, transaction, will_commit = self.joint, self.transaction, self.will_commit

        def check() -> None:
            if unit.is_open and unit.wrote_at:
                joint.note_uncommitted(transaction, lambda: unit.is_open, will_commit=will_commit)

        return check

    def _spoils_nothing(self, error: BaseException) -> bool:
        """MariaDB undoes just the statement that broke a constraint, and programs go on from it."""
        is_plain_mysql = not (self.is_block or self.joint.is_postgres)
        return is_plain_mysql and type(error).__name__ == "IntegrityError"

    def _rows(self, sql: str) -> Rows:
        return self._line.execute(sql)[1]

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """For a statement that may fail before it reaches the gate, or after it has left."""
        try:
            yield
        except BaseException as error:
            if self.is_valid and not (isinstance(error, TransactionError) or self.branch.failure):
                self.unit = self.unit or self._units.begin(is_block=self.is_block)
                self.branch.failure = self.unit.failure = error
            raise

    def cursor(self, *args: Any, **options: Any) -> GatedCursor:
        is_streaming = bool(args or options)
        with self.turn():
            cursor = self._line.pooled.cursor(*args, **options)
        if self.joint.driver == "psycopg2" and cursor.name:
            return DeclaredCursor(cursor, self, is_streaming)
        if is_streaming and not (self.joint.is_postgres or self.is_block):
            return BufferedCursor(cursor, self, is_streaming=False)
        return GatedCursor(cursor, self, is_streaming)

    def commit(self) -> None:
        """Keeps the unit's work, if the transaction commits."""
        unit = self.unit
        try:
            if self.is_block or self.has_effects:
                self.check()
                self.transaction._check_usable()
                cast(Any, self.branch.work).check()
                has_failed = self.is_block or (unit is not None and unit.failure is not None)
                self.joint.database.check(self.branch, recovers=not has_failed)
                self._look_back(unit)
            if unit is not None and not self._units.keep(unit) and unit.has_effects:
                self.refuse("This session's work has been undone, so it cannot commit.")
        except TransactionError as error:
            self.drop()
            self.unit = None
            self.refuse(error)
        self.unit, self.will_commit = None, False

    def _look_back(self, unit: Unit | None) -> None:
        """Not after each statement, where the application could observe it."""
        if unit is not None and unit.wrote_at and not (self.is_block or self.joint.is_postgres):
            with self.turn():
                self.joint.wait(self.joint.database.look_back(self.branch, self._line))

    def drop(self) -> None:
        """Leaves its work to be undone before the branch's next statement, or its prepare."""
        if self.unit is not None:
            self.unit.is_open = False

    def rollback(self) -> None:
        """Never raises. What cannot be undone dooms the transaction."""
        unit, has_effects, ambient = self.unit, self.has_effects, current_transaction()
        self.drop()
        self.unit, self.will_commit = None, False
        can_wait = self.joint.is_async or asyncio._get_running_loop() is None
        if has_effects and can_wait and ambient is self.transaction and self.is_valid:
            with contextlib.suppress(Exception), self.turn() as block, block.own_statement():
                block.check_branch(recovers=True)
                self.joint.undo_dropped(self.branch, self._units)
            with contextlib.suppress(Exception):
                self._look_back(unit)

    def close(self) -> None:
        self.rollback()
        self._is_closed = True

    def abandon(self) -> None:
        """Closes it for a session that goes on elsewhere, having only read as far as is known."""
        if self.unit is not None and self.unit.is_open:
            self.unit.is_abandoned = True
        self.close()

    def invalidate(self, error: BaseException | None = None, soft: bool = False) -> None:
        if (self.is_block or self.unit is not None) and self.is_valid:
            self.branch.is_broken = True
            failure = self.branch.failure or error or ConnectionError("It was invalidated.")
            self.branch.failure = failure
        self.drop()

    def get_autocommit(self) -> bool:
        """If SQLAlchemy heard the driver's answer, it might not pass on a rollback."""
        return False

    def _set_autocommit(self, _: bool) -> None:
        self.refuse("autocommit cannot be set in a txcoord transaction.")

    autocommit = property(get_autocommit, _set_autocommit)

    @property
    def dbapi_connection(self) -> Self:
        return self

    @property
    def driver_connection(self) -> Any:
        if self.joint.is_async and not in_greenlet():
            self._note_unseen_write()
        else:
            self.call(UNKNOWN, lambda: None)
        return self._line.pooled.driver_connection

    def _note_unseen_write(self) -> None:
        """Where nothing can be awaited, so no mark can be set. Without one, a rollback dooms."""
        self.check()
        self.transaction._check_usable()
        self.joint.database.check(self.branch)
        if scope_variable.get().read_only:
            message = "Read-only work cannot use the driver's own connection."
            self.refuse(TransactionAborted(AbortReason.READ_ONLY_VIOLATED, message))
        unit = self._unit_for(Effect.WRITES)
        self.branch.claim()
        self._units.note(unit, Effect.WRITES, self.branch.serial)
        self.branch.wrote = self.branch.may_have_written = True
        self.branch.running.release()

    def join(self) -> None:
        if not self._has_joined:
            with self.turn():
                pass

    def check_block(self) -> None:
        with self.turn() as block:
            block.check_branch()

    def note_flush(self) -> None:
        if self._block is not None:
            self.branch.savepoints.note_flush(self._block, self._block.first_serial)

    @property
    def pooled(self) -> Any:
        self.join()
        return self._line.pooled

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_TRANSACTION_CONTROL):
            self.refuse(f"{name} cannot be used on a connection in a txcoord transaction.")
        if name in ("execute", "executemany", "query"):
            return self.cursor().__getattribute__(name.replace("query", "execute"))
        if name == "run_async":
            return functools.partial(self.call, UNKNOWN, self.pooled.run_async)
        return getattr(self.pooled, name)


def ended() -> TransactionEnded:
    return TransactionEnded(
        "This session has work from a transaction that ended before commit() was called, so that "
        "work is lost. Call commit() inside the transaction, or rollback() to go on without it."
    )


@contextlib.contextmanager
def _awaited(block: Block) -> Iterator[None]:
    """`async with`, in one of SQLAlchemy's greenlets."""
    if asyncio._get_running_loop() is not block.database.loop:
        raise RuntimeError(f'Participant "{block.database.name}" runs on another event loop.')
    await_only(block.__aenter__())
    try:
        yield
    except BaseException as error:
        await_only(block.__aexit__(None, error, None))
        raise
    await_only(block.__aexit__(None, None, None))
