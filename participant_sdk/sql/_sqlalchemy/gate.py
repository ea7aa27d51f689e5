"""The gate that each statement of a SQLAlchemy connection passes on its way into a branch."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

from sqlalchemy.util import await_only

from participant_sdk._base.errors import TransactionEnded, TransactionError, TransactionNotAllowed
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import Rows
from participant_sdk.sql._base.statements import Statement
from participant_sdk.sql._drivers.engine import EngineConnection
from participant_sdk.sql._resource.block import CONTINUATION, Block, check_ambient
from participant_sdk.sql._sqlalchemy import effects
from participant_sdk.sql._sqlalchemy.effects import Effect
from participant_sdk.sql._sqlalchemy.open_engine import OpenEngine
from participant_sdk.sql._sqlalchemy.units import Unit, Units


class Gate:
    """With a `block`, it is that block's. Without, it takes a turn for each statement."""

    branch: Branch
    _target: EngineConnection
    _units: Units

    def __init__(
        self, open_engine: OpenEngine, transaction: LocalTransaction, block: Block | None = None
    ) -> None:
        self.open_engine = open_engine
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
        self.branch, self._target = block.branch, cast(EngineConnection, block.connection)
        self._units = self.open_engine.units(block.branch)
        self._has_joined = True

    @property
    def has_effects(self) -> bool:
        return self.unit is not None and self.unit.has_effects

    @property
    def is_valid(self) -> bool:
        """Once this is false, no more SQL is sent to clean up."""
        if self.transaction.is_closed or self.transaction.failure or not self._has_joined:
            return False
        if self._block is not None and not self._block.is_open:
            return False
        return not (self.branch.is_broken or self.branch.is_over or self.branch.doom)

    def refuse(self, error: Exception | str) -> NoReturn:
        error = TransactionNotAllowed(error) if isinstance(error, str) else error
        self.transaction.doom_by(error)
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
        ambient = ambient_transaction()
        if ambient is not None and ambient.id == self.transaction.id and not ambient.is_closed:
            # Another call of the same transaction may go on with it.
            self.transaction = ambient
        if self.transaction.is_closed:
            self.refuse(ended())
        check_ambient(self.transaction)

    @contextlib.contextmanager
    def turn(self) -> Iterator[Block]:
        self.check()
        if self._block is not None:
            yield self._block
            return
        block = Block(self.open_engine.database, is_brief=True)
        try:
            with _awaited(block) if self.open_engine.is_async else block.blocking():
                if not self._has_joined:
                    self._join(block)
                self._block = block
                yield block
        except BaseException as error:
            if self._block is None:
                self.transaction.doom_by(error)
            raise
        finally:
            self._block = None

    def execute(self, sql: str, run: Callable[[], Any], *, is_streaming: bool) -> Any:
        with self.turn() as block:
            block.expects_busy = "nowait" in sql[-40:].lower()
            statement = block.read(sql)
            effect = Effect.WRITES if statement.writes else effects.read(sql)[0]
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
            self.open_engine.wait(block.forbid_writes())
        block.start(statement)
        try:
            with self._target.in_use:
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
            self.transaction.on_close.append(self._closer(unit))
        return unit

    def _admit(self, block: Block, statement: Statement, effect: Effect) -> Unit:
        block.check_branch(recovers=True)
        unit = self._unit_for(effect)
        with block.own_statement():
            if self.branch.failure is not None:
                self._units.drop_failed(self.branch.failure, unit)
            self.open_engine.undo_dropped(self.branch, self._units)
            if self.branch.failure is None or statement.recovers:
                run = functools.partial(self.open_engine.run, self._target)
                self._units.admit(unit, statement, effect, self.branch.serial, run)
        return unit

    def _closer(self, unit: Unit) -> Callable[[], None]:
        """It must not keep this connection from being collected."""
        open_engine, transaction, will_commit = self.open_engine, self.transaction, self.will_commit

        def check() -> None:
            if unit.is_open and unit.wrote_at:
                open_engine.note_uncommitted(
                    transaction, lambda: unit.is_open, will_commit=will_commit
                )

        return check

    def _spoils_nothing(self, error: BaseException) -> bool:
        """MariaDB undoes just the statement that broke a constraint, and programs go on from it."""
        is_plain_mysql = not (self.is_block or self.open_engine.is_postgres)
        return is_plain_mysql and type(error).__name__ == "IntegrityError"

    def _rows(self, sql: str) -> Rows:
        return self._target.execute(sql)[1]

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

    def drop(self) -> None:
        """Leaves its work to be undone before the branch's next statement, or its prepare."""
        if self.unit is not None:
            self.unit.is_open = False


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
