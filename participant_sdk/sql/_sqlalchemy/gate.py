"""The gate that each statement of a SQLAlchemy connection passes on its way into a branch."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, cast

from sqlalchemy.util import await_only

from participant_sdk._base.errors import TransactionEnded, TransactionError
from participant_sdk._context import uncommitted
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk.sql._base.effects import Effect
from participant_sdk.sql._base.statements import Statement
from participant_sdk.sql._dbapi.gate import Gate
from participant_sdk.sql._dialects.mysql_session import error_code
from participant_sdk.sql._drivers.engine import EngineConnection
from participant_sdk.sql._resource.block import Block
from participant_sdk.sql._sqlalchemy.open_engine import OpenEngine
from participant_sdk.sql._sqlalchemy.units import Unit, Units

# MariaDB's errors for a name that is too long, ill-formed or absent.
_NO_SUCH_TABLE = (1059, 1103, 1146)


class UnitGate(Gate):
    """Also keeps what it runs in a unit, which can be undone by itself."""

    _target: EngineConnection
    _units: Units
    unit: Unit | None

    def __init__(
        self, open_engine: OpenEngine, transaction: LocalTransaction, block: Block | None = None
    ) -> None:
        self.open_engine = open_engine
        self.unit = None
        # A `with` of its owner will call commit().
        self.will_commit = False
        super().__init__(open_engine.database, transaction, block)

    def __del__(self) -> None:
        self.drop()

    def _join(self, block: Block) -> None:
        super()._join(block)
        self._units = self.open_engine.units(block.branch)

    def _enter(self, block: Block) -> contextlib.AbstractContextManager[object]:
        return _awaited(block) if self.open_engine.is_async else block.blocking()

    def wait(self, coroutine: Coroutine[Any, Any, None]) -> None:
        (await_only if self.open_engine.is_async else super().wait)(coroutine)

    def _ended(self) -> TransactionEnded:
        return ended()

    @property
    def has_effects(self) -> bool:
        return self.unit is not None and self.unit.has_effects

    def _run(
        self, block: Block, statement: Statement, effect: Effect, run: Callable[[], Any]
    ) -> Any:
        if block.work.read_only and effect is Effect.QUERIES:
            effect = Effect.NONE
        unit = self._admit(block, statement, effect)
        result = super()._run(block, statement, effect, run)
        unit.failure = None
        if statement.writes:
            uncommitted.note(self.transaction, unit)
        return result

    def _spoils_nothing(self, error: BaseException) -> bool:
        """On MariaDB, `has_table` finds out by an error, and pandas tries it on every query."""
        is_asking = self.branch.is_snapshot and not (self.is_block or self.open_engine.is_postgres)
        return (is_asking and error_code(error) in _NO_SUCH_TABLE) or super()._spoils_nothing(error)

    def _note_failure(self, block: Block, error: BaseException) -> None:
        # The ORM rolls back at once, and a block must still end in a retryable abort.
        is_final = self.is_block and not block.is_survivable(error)
        cast(Unit, self.unit).failure = None if is_final else self.branch.failure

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

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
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
