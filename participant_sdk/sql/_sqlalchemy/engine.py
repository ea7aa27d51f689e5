"""Makes every connection of the application's engine, and of its copies, follow transactions.

An engine that has any listener runs each statement by a slower path, so these hooks avoid events.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, cast

from sqlalchemy import Connection, Engine, event

from participant_sdk._base.errors import TransactionNotAllowed
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.sql._drivers.engine import AUTOCOMMITS
from participant_sdk.sql._sqlalchemy.dbapi import GatedConnection
from participant_sdk.sql._sqlalchemy.open_engine import OpenEngine
from participant_sdk.sql._sqlalchemy.routing import Routed

_savepoint_numbers = itertools.count(1)


class EngineHooks:
    """One engine's tie to the resources that it was given to."""

    def __init__(self, engine: Engine) -> None:
        self.open_engines: list[OpenEngine] = []
        # Raises, to say why no resource is open.
        self.explain_closed: Callable[[], object]
        self._take_pool(engine)
        had_events = "_has_events" in vars(engine)
        event.listen(engine, "engine_disposed", lambda _: self._take_pool(engine))
        if not had_events:
            # This one event is sent regardless.
            del engine._has_events
        Connection.__new__ = staticmethod(_new_connection)  # type: ignore[assignment,method-assign]
        dialect: Any = engine.dialect
        dialect.execution_ctx_cls = _noting(dialect.execution_ctx_cls)
        dialect._set_connection_characteristics = functools.partial(
            self._set_options, dialect._set_connection_characteristics
        )
        dialect._txcoord_hooks = self

    def _take_pool(self, engine: Engine) -> None:
        pool: Any = engine.pool
        pool.connect = functools.partial(
            Routed, pool.connect, self.open_engine, engine.dialect.is_async
        )

    def open_engine(self, transaction: LocalTransaction) -> OpenEngine:
        try:
            return self._choose(transaction)
        except Exception as error:
            transaction.doom_by(error)
            raise

    def _choose(self, transaction: LocalTransaction) -> OpenEngine:
        open_engines = list(self.open_engines)
        if len(open_engines) > 1 and not transaction.is_root:
            # A method starts with the branch of its own participant.
            own = next(iter(transaction.branches))
            open_engines = [j for j in open_engines if j.database.host is own] or open_engines
        if not open_engines:
            self.explain_closed()
        if len(open_engines) > 1:
            names = " and ".join(f'"{each.database.name}"' for each in open_engines)
            raise TransactionNotAllowed(
                f"This engine serves {names}, and its session could be in the branch of either. "
                "Use that resource's session() or connection(), or give each its own engine."
            )
        return open_engines[0]

    def _set_options(self, set_plain: Any, connection: Connection, options: Any) -> None:
        """They are set on the pool's connection. In a branch, they must hold already."""
        target = connection.connection
        if isinstance(target, GatedConnection):
            _check_options(target, options)
        elif isinstance(target, Routed):
            if (transaction := ambient_transaction()) is not None:
                _check_options(GatedConnection(self.open_engine(transaction), transaction), options)
            # The connection that `set_plain` finds must be the pool's.
            connection._dbapi_connection = target.checked_out()
            try:
                set_plain(connection, options)
            finally:
                connection._dbapi_connection = target
        else:
            set_plain(connection, options)


def hook(engine: Engine) -> EngineHooks:
    while (proxied := getattr(engine, "_proxied", None)) is not None:
        engine = proxied
    return hooks_of(engine) or EngineHooks(engine)


def hooks_of(bind: Engine | Connection | None) -> EngineHooks | None:
    return getattr(getattr(bind, "dialect", None), "_txcoord_hooks", None)


def unfit_option(options: Mapping[str, Any], isolation: str | None) -> str:
    """Why these execution options cannot be honoured, or nothing."""
    unfit = [name for name in ("postgresql_readonly", "postgresql_deferrable") if options.get(name)]
    level = options.get("isolation_level")
    if level and level.replace("_", " ").upper() != isolation:
        unfit.append("isolation_level")
    if not unfit:
        return ""
    return (
        f"The execution option {min(unfit)} has no say in a txcoord transaction. Use "
        "SQLAlchemy(engine, isolation=...), or read_only=True on the transaction. For work that "
        "must commit by itself, use TransactionOption.SUPPRESS."
    )


def _check_options(gated: GatedConnection, options: Mapping[str, Any]) -> None:
    isolation = gated.open_engine.isolation
    if gated.transaction.is_snapshot:
        # Reports often ask for just what a snapshot is.
        options, isolation = {**options, "postgresql_readonly": False}, "REPEATABLE READ"
    if refusal := unfit_option(options, isolation):
        gated.refuse(refusal)


def _new_connection(
    kind: type[Connection], engine: Any = None, connection: object = None, *_: Any, **__: Any
) -> Connection:
    """Copies of the engine that were made earlier know no class but SQLAlchemy's."""
    if kind is Connection and engine is not None:
        is_hooked = connection is None and hasattr(engine.dialect, "_txcoord_hooks")
        if is_hooked or isinstance(connection, Routed):
            kind = JoiningConnection
    return object.__new__(kind)


@functools.cache
def _noting(context_class: Any) -> Any:
    """The dialect's class for one execution, which then sees those of older connections too."""

    class Noting(context_class):  # type: ignore[misc]
        def pre_exec(self) -> None:
            target = self._dbapi_connection
            if type(target) is Routed:
                target.note_statement(self.statement, has_new_cursor=True)
            else:
                _check_joins(self.root_connection)
            context_class.pre_exec(self)

        def _execute_scalar(self, *args: Any, **options: Any) -> Any:
            _check_joins(self.root_connection)
            return super()._execute_scalar(*args, **options)

    return Noting


def _check_joins(connection: Connection) -> None:
    joins = isinstance(connection._dbapi_connection, Routed | GatedConnection)
    # SQLAlchemy's own, with which it gets to know the database, may not begin anything.
    if not joins and connection._allow_autobegin and (transaction := ambient_transaction()):
        error = TransactionNotAllowed(
            "This connection was opened before its engine was given to SQLAlchemy(), so it cannot "
            "join a transaction. Open a new one."
        )
        transaction.refuse(error)


class JoiningConnection(Connection):
    def _gated(self) -> GatedConnection | None:
        """Raises if it may not be used here."""
        target = self.connection if self.invalidated and not self._transaction else None
        target = target or self._dbapi_connection
        if isinstance(target, Routed):
            target = target.route()
        return target if isinstance(target, GatedConnection) else None

    def _execute_context(self, *args: Any, **options: Any) -> Any:
        routed: Any = self._dbapi_connection
        is_plain = type(routed) is Routed and routed.is_plain
        gated = None if is_plain and scope_variable.get().transaction is None else self._gated()
        if gated is None:
            return Connection._execute_context(self, *args, **options)
        with gated.turn():
            _check_options(gated, self._execution_options)
            if not gated.is_block and gated.pooled.info[AUTOCOMMITS]:
                gated.refuse(
                    "This engine is in autocommit, which a transaction cannot honour. Use the "
                    "resource's session() or connection(), or TransactionOption.SUPPRESS."
                )
            gated.will_commit = self._will_commit or self._trans_context_manager is not None
            return super()._execute_context(*args, **options)

    # Set by a session whose `begin()` will commit it.
    _will_commit = False

    def begin_twophase(self, xid: Any = None) -> Any:
        if gated := self._gated():
            gated.refuse("txcoord prepares and commits by itself. Leave out twophase=True.")
        if isinstance(routed := self._dbapi_connection, Routed):
            routed.note_statement("PREPARE", has_new_cursor=False)
        return super().begin_twophase(xid)

    def _savepoint_impl(self, name: str | None = None) -> str:
        if name is None and self._gated():
            # Connections share a database transaction, so their names must not repeat.
            name = f"txcoord_{next(_savepoint_numbers)}"
        return super()._savepoint_impl(name)

    def _rollback_to_savepoint_impl(self, name: str) -> None:
        routed = self._dbapi_connection
        gated = routed.gated if isinstance(routed, Routed) else None
        if gated is not None and gated.has_effects and not gated.is_valid:
            gated.drop()
        else:
            super()._rollback_to_savepoint_impl(name)


class BlockConnection(JoiningConnection):
    """That of a `connection()` or `session()` block."""

    def __init__(self, engine: Engine, gated: GatedConnection) -> None:
        self.gated = gated
        # A new connection in place of a lost one would be outside the block.
        super().__init__(engine, cast(Any, gated), _allow_revalidate=False)

    # A statement can also fail before it reaches a cursor, as when a parameter does not fit.

    def execute(self, *args: Any, **options: Any) -> Any:
        with self.gated.watched():
            return super().execute(*args, **options)

    def scalar(self, *args: Any, **options: Any) -> Any:
        with self.gated.watched():
            return super().scalar(*args, **options)

    def keep(self) -> None:
        """Also keeps what was run on a bare cursor, of which SQLAlchemy knows nothing."""
        self.gated.commit()
        self.commit()
