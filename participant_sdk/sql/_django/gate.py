"""The DB-API connection that Django is given in a branch. All that it does passes the gate."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from django.db import OperationalError

from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
)
from participant_sdk._context.follow_ups import savepoints_variable
from participant_sdk._context.scope import TOP, ambient
from participant_sdk.sql._dbapi.cursors import DeclaredCursor, GatedCursor
from participant_sdk.sql._dbapi.gate import Gate
from participant_sdk.sql._django.pool import DjangoConnection
from participant_sdk.sql._resource.block import CONTINUATION, Block

# The ways in which drivers end a transaction, or change the connection under it.
_CONTROL = (
    *("tpc_", "begin", "commit", "rollback", "transaction", "set_", "pipeline"),
    *("connect", "ping", "reset", "change_user"),
)
_OPERATIONAL = (AbortReason.DEADLOCK, AbortReason.LOCK_ACQUIRE_TIMEOUT, AbortReason.RESOURCE_ERROR)


class OperationalAbort(TransactionAborted, OperationalError):
    """A deadlock, a lock timeout or a lost connection. Its `args` and cause are the driver's."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OperationalError, self.args


class BranchConnection(Gate):
    _target: DjangoConnection

    @property
    def unit(self) -> Self:
        return self

    @property
    def is_open(self) -> bool:
        """After an error, the rollback that must follow closes the cursors."""
        return self.branch.failure is None

    def _ended(self) -> TransactionEnded:
        return TransactionEnded(
            f"Transaction {self.transaction.id} has ended, and its cursor, iterator(), thread or "
            "task is still in use. Finish with it inside the transaction."
        )

    @contextlib.contextmanager
    def turn(self) -> Iterator[Block]:
        try:
            with super().turn() as block:
                block.owns_savepoints = True
                yield block
        except TransactionAborted as abort:
            cause = abort.__cause__
            if isinstance(abort, OperationalAbort) or abort.reason not in _OPERATIONAL:
                raise
            error = OperationalAbort(abort.reason, abort.message)
            vars(error).update(vars(abort))
            error.args = (abort.message,) if cause is None else cause.args
            raise error from cause

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        try:
            # mysqlclient reads from the connection even to close a cursor.
            with self._target.in_use:
                yield
        except BaseException as error:
            if self.is_valid and not isinstance(error, TransactionError):
                self.branch.failure = self.branch.failure or error
            raise

    def _joined(self) -> DjangoConnection:
        if not self.is_valid:
            with self.turn():
                pass
        return self._target

    def django_cursor(self, name: str | None) -> GatedCursor:
        wrapper = self._joined().wrapper
        # Or the pool's own wrapper would look for a branch in turn.
        with ambient(TOP):
            return self._gated(wrapper.create_cursor(name))

    def cursor(self, *args: Any, **options: Any) -> GatedCursor:
        return self._gated(self._joined().driver.cursor(*args, **options))

    def _gated(self, cursor: Any) -> GatedCursor:
        if not getattr(cursor, "name", None):
            return GatedCursor(cursor, self, is_streaming=False)
        # The driver is in autocommit, so Django asks for WITH HOLD, which cannot be prepared.
        if self._target.wrapper.Database.__name__ == "psycopg2":
            return DeclaredCursor(cursor, self, is_streaming=True)
        cursor._withhold = False
        return GatedCursor(cursor, self, is_streaming=True)

    def may_release(self, name: str) -> bool:
        """Releasing a savepoint also ends the later ones, which may be a parallel thread's."""
        savepoints, own = self.branch.savepoints, savepoints_variable.get()
        savepoint = savepoints.get(name.upper())
        later = [s for s in list(savepoints.stack) if savepoint and s.serial > savepoint.serial]
        return savepoint is not None and all(s in own for s in later)

    def close(self) -> None:
        """The branch keeps its connection until the decision."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.startswith(_CONTROL) and name != "connection":
            self.refuse(f"{name} cannot be used on a connection in a txcoord transaction.")
        if name in ("execute", "query"):
            return self.cursor().execute
        # It counts as a statement, so that the server is asked whether the branch wrote.
        self.call(CONTINUATION, lambda: None)
        return getattr(self._target.driver, name)
