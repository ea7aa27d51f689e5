"""The DB-API connection that SQLAlchemy is given in a branch. All that it does passes the gate."""

import asyncio
import contextlib
import functools
from typing import Any, Self, cast

from sqlalchemy.util.concurrency import in_greenlet

from participant_sdk._base.errors import AbortReason, TransactionAborted, TransactionError
from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.sql._base.effects import Effect
from participant_sdk.sql._dbapi.cursors import UNKNOWN, BufferedCursor, DeclaredCursor, GatedCursor
from participant_sdk.sql._sqlalchemy.gate import UnitGate
from participant_sdk.sql._sqlalchemy.units import Unit

# The ways in which drivers begin or end a transaction, other than commit() and rollback().
_TRANSACTION_CONTROL = ("tpc_", "begin", "set_", "transaction", "detach")


class GatedConnection(UnitGate):
    def cursor(self, *args: Any, **options: Any) -> GatedCursor:
        is_streaming = bool(args or options)
        with self.turn():
            cursor = self._target.pooled.cursor(*args, **options)
        if self.open_engine.driver == "psycopg2" and cursor.name:
            return DeclaredCursor(cursor, self, is_streaming)
        if is_streaming and not (self.open_engine.is_postgres or self.is_block):
            return BufferedCursor(cursor, self, is_streaming=False)
        return GatedCursor(cursor, self, is_streaming)

    def commit(self) -> None:
        """Keeps the unit's work, if the transaction commits."""
        unit = self.unit
        try:
            if self.is_block or self.has_effects:
                self.check()
                self.transaction.check_usable()
                cast(Any, self.branch.work).check()
                has_failed = self.is_block or (unit is not None and unit.failure is not None)
                self.open_engine.database.check(self.branch, recovers=not has_failed)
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
        if (
            unit is not None
            and unit.wrote_at
            and not (self.is_block or self.open_engine.is_postgres)
        ):
            with self.turn():
                self.wait(self.open_engine.database.look_back(self.branch, self._target))

    def rollback(self) -> None:
        """Never raises. What cannot be undone dooms the transaction."""
        unit, has_effects, ambient = self.unit, self.has_effects, ambient_transaction()
        self.drop()
        self.unit, self.will_commit = None, False
        can_wait = self.open_engine.is_async or asyncio._get_running_loop() is None
        if has_effects and can_wait and ambient is self.transaction and self.is_valid:
            with contextlib.suppress(Exception), self.turn() as block, block.own_statement():
                block.check_branch(recovers=True)
                self.open_engine.undo_dropped(self.branch, self._units)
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

    @property
    def dbapi_connection(self) -> Self:
        return self

    @property
    def driver_connection(self) -> Any:
        if self.open_engine.is_async and not in_greenlet():
            self._note_unseen_write()
        else:
            self.call(UNKNOWN, lambda: None)
        return self._target.pooled.driver_connection

    def _note_unseen_write(self) -> None:
        """Where nothing can be awaited, so no mark can be set. Without one, a rollback dooms."""
        self.check()
        self.transaction.check_usable()
        self.open_engine.database.check(self.branch)
        if scope_variable.get().read_only:
            message = "Read-only work cannot use the driver's own connection."
            self.refuse(TransactionAborted(AbortReason.READ_ONLY_VIOLATED, message))
        unit = self._unit_for(Effect.WRITES)
        self.branch.claim()
        self._units.note(unit, Effect.WRITES, self.branch.serial)
        self.branch.wrote = self.branch.may_have_written = True
        self.branch.running.release()

    def check_block(self) -> None:
        with self.turn() as block:
            block.check_branch()

    def note_flush(self) -> None:
        if self._block is not None:
            self.branch.savepoints.note_flush(self._block, self._block.first_serial)

    @property
    def pooled(self) -> Any:
        self.join()
        return self._target.pooled

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_TRANSACTION_CONTROL):
            self.refuse(f"{name} cannot be used on a connection in a txcoord transaction.")
        if name in ("execute", "executemany", "query"):
            return self.cursor().__getattribute__(name.replace("query", "execute"))
        if name == "run_async":
            return functools.partial(self.call, UNKNOWN, self.pooled.run_async)
        return getattr(self.pooled, name)
