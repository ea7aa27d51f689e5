"""What the application's engine gets from its pool: a connection that follows the running code.

Outside a transaction it is the pool's own connection. Inside one it is the branch's.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import PoolProxiedConnection

from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.sql._base import effects
from participant_sdk.sql._resource.block import check_ambient
from participant_sdk.sql._sqlalchemy.dbapi import GatedConnection
from participant_sdk.sql._sqlalchemy.gate import ended
from participant_sdk.sql._sqlalchemy.open_engine import OpenEngine

_MAX_STATEMENTS = 100


class Routed:
    """Its attributes are those of the connection that `route` gives."""

    plain: Any = None
    gated: GatedConnection | None = None
    # The transaction in which it, or its session, was made.
    home: LocalTransaction | None = None
    # It has met no transaction, so outside one there is nothing to check.
    is_plain = False
    # Cursors of the pool's connection whose statements go unseen.
    _raw_cursors = 0
    # A transaction whose changes were flushed through it elsewhere, and so must not commit.
    stray: LocalTransaction | None = None
    _is_closed = False

    def __init__(
        self,
        check_out: Callable[[], PoolProxiedConnection],
        join: Callable[[LocalTransaction], OpenEngine],
        is_async: bool,
    ) -> None:
        self._check_out = check_out
        self._join = join
        # What the pool's connection has run since its last commit or rollback. None if too much.
        self._statements: set[str] | None = set()
        if (transaction := scope_variable.get().transaction) is None:
            self.plain, self.is_plain = check_out(), True
            return
        self.home = transaction
        if is_async:
            # Async code reads attributes such as `info` where it could not wait to join.
            self.route().join()

    def belong_to(self, transaction: LocalTransaction) -> None:
        if self.home is None or self.home.is_closed:
            self.home, self.is_plain = transaction, False

    def route(self) -> Any:
        if self._is_closed:
            return self.plain or self.gated
        ambient, gated = ambient_transaction(), self.gated
        if gated is not None:
            if gated.has_effects or (ambient is not None and ambient.id == gated.transaction.id):
                gated.check()
                return gated
            self._check_not_lost(gated.transaction)
            gated.abandon()
            self.gated = None
        if ambient is None:
            self._check_not_lost(self.home)
            return self.checked_out()
        gated = GatedConnection(self._join(ambient), ambient)
        self._check_plain(gated)
        self.gated, self.is_plain = gated, False
        return gated

    def checked_out(self) -> Any:
        if self.plain is None:
            self.plain = self._check_out()
        return self.plain

    def _check_not_lost(self, transaction: LocalTransaction | None) -> None:
        """Code may leave a transaction on purpose, but not by running in the wrong thread."""
        scope = scope_variable.get()
        has_left = scope.transaction or scope.parent_id or scope.suppressed
        if transaction is not None and not (transaction.is_closed or has_left):
            check_ambient(transaction)

    def _check_plain(self, gated: GatedConnection) -> None:
        """What it began outside cannot move into the branch, so it may only have read there."""
        if self._statements == set() and not self._raw_cursors:
            return
        open_engine = gated.open_engine
        # Here the application counts on the database to protect what it has read.
        is_strict = (
            scope_variable.get().exclusive
            or open_engine.isolation == "SERIALIZABLE"
            or (open_engine.isolation == "REPEATABLE READ" and open_engine.is_postgres)
        )
        if (
            self._statements is None
            or self._raw_cursors
            or is_strict
            or not all(open_engine.only_reads(*effects.read(sql)) for sql in self._statements)
        ):
            gated.refuse(
                "This session or connection began its work outside the transaction, and that work "
                "cannot join. Open it inside, or call its commit() or rollback() beforehand."
            )

    def note_statement(self, sql: str, *, has_new_cursor: bool) -> None:
        if self.gated is None:
            if self._raw_cursors:
                self._raw_cursors -= has_new_cursor
            if self._statements is not None and len(self._statements) < _MAX_STATEMENTS:
                self._statements.add(sql)
            else:
                self._statements = None

    def cursor(self, *args: Any, **options: Any) -> Any:
        is_plain = self.is_plain and scope_variable.get().transaction is None
        target = self.plain if is_plain else self.route()
        self._raw_cursors += target is self.plain
        return target.cursor(*args, **options)

    def commit(self) -> None:
        try:
            self._check_commit()
            if self.gated is not None:
                self.gated.commit()
        except BaseException:
            # SQLAlchemy takes a failed commit for the end of the transaction.
            self.rollback()
            raise
        if self.plain is not None:
            self.plain.commit()
        self._statements = set()

    def _check_commit(self) -> None:
        if (stray := self.stray) is not None:
            if not stray.is_closed:
                check_ambient(stray)
            stray.refuse(ended())
        ambient = ambient_transaction()
        if ambient is not None and (self._statements != set() or self._raw_cursors):
            self._check_plain(GatedConnection(self._join(ambient), ambient))

    def rollback(self) -> None:
        self.stray = None
        if self.gated is not None:
            self.gated.rollback()
        if self.plain is not None:
            self.plain.rollback()
        self._statements = set()

    def close(self) -> None:
        self._close_special(transaction_reset=False)

    def _close_special(self, transaction_reset: bool = False) -> None:
        gated, self.gated, self._is_closed = self.gated, None, True
        try:
            if gated is not None:
                gated.close()
        finally:
            if self.plain is not None:
                self.plain._close_special(transaction_reset=transaction_reset)

    def invalidate(self, error: BaseException | None = None, soft: bool = False) -> None:
        for target in (self.gated, self.plain):
            if target is not None:
                target.invalidate(error, soft)

    @property
    def is_valid(self) -> bool:
        return not self._is_closed if self.plain is None else bool(self.plain.is_valid)

    def __getattr__(self, name: str) -> Any:
        # SQLAlchemy asks for these as it cleans up, when nothing may be refused or connected.
        if name in _PASSIVE and (self.gated or self.plain) is not None:
            return getattr(self.gated or self.plain, name)
        if name == "_connection_record":
            return getattr(self.plain, name)
        return getattr(self.route(), name)


_PASSIVE = frozenset({"info", "autocommit", "get_autocommit", "closed", "broken", "_connection"})
