"""The DB-API connection that SQLAlchemy is given in a block. All that it does passes the gate."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn, Self, cast

import sqlalchemy

from participant_sdk._errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionNotAllowed,
)
from participant_sdk.sql._block import CONTINUATION, Block
from participant_sdk.sql._statements import Statement
from participant_sdk.sql.engine_lines import EngineLine
from participant_sdk.sql.lines import Rows

_savepoint_numbers = itertools.count(1)
# The ways in which drivers begin or end a transaction, other than commit() and rollback().
_TRANSACTION_CONTROL = ("tpc_", "begin", "set_", "transaction", "detach")
_TRANSACTION_OPTIONS = {"isolation_level", "postgresql_readonly", "postgresql_deferrable"}
# Nothing is known of what is done on the driver's own connection, so the branch will be prepared.
_UNKNOWN = Statement(writes=True)


def check_options(options: Any) -> str:
    """Why these execution options cannot be honoured, or nothing."""
    if fixed := _TRANSACTION_OPTIONS.intersection(options):
        return (
            f"The execution option {min(fixed)} has no say in a txcoord transaction. "
            "Use SQLAlchemy(engine, isolation=...), or read_only=True on the transaction."
        )
    return ""


def doom_for_rollback(block: Block) -> None:
    block.branch.doom = block.branch.doom or TransactionAborted(
        AbortReason.REQUESTED,
        f'rollback() or close() was called at "{block.database.name}" after a write, which '
        "undoes the whole transaction. To undo a part, use begin_nested().",
    )


class _Ended(TransactionEnded, sqlalchemy.exc.DontWrapMixin):
    """SQLAlchemy wraps any other error from `cursor()` in one of its own."""


def _watched(block: Block, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    try:
        return function(*args, **options)
    except BaseException as error:
        block.note_failure(error)
        raise


class BranchConnection(sqlalchemy.Connection):
    def __init__(self, engine: sqlalchemy.Engine, block: Block) -> None:
        self.block = block
        # The pool's events, or an earlier user, may have left it in another role.
        block.branch.changed_session = True
        self._gated = GatedConnection(block)
        # A new connection in place of a lost one would be outside the transaction.
        super().__init__(engine, cast(Any, self._gated), _allow_revalidate=False)

    # A statement can also fail before it reaches a cursor, as when a parameter does not fit.

    def execute(self, *args: Any, **options: Any) -> Any:
        return _watched(self.block, super().execute, *args, **options)

    def scalar(self, *args: Any, **options: Any) -> Any:
        return _watched(self.block, super().scalar, *args, **options)

    def execution_options(self, **options: Any) -> sqlalchemy.Connection:
        if refusal := check_options(options):
            self._gated.refuse(refusal)
        return super().execution_options(**options)

    def begin_twophase(self, xid: Any = None) -> NoReturn:
        self._gated.refuse("txcoord prepares and commits by itself. Leave out twophase=True.")

    def _savepoint_impl(self, name: str | None = None) -> str:
        # Nested blocks share a database transaction, so their names must not repeat.
        return super()._savepoint_impl(name or f"txcoord_{next(_savepoint_numbers)}")


class GatedConnection:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._line = cast(EngineLine, block.line)
        self._has_uncommitted = False

    @property
    def is_valid(self) -> bool:
        """Once this is false, SQLAlchemy sends no more SQL to clean up."""
        return self._block.is_open and not self._block.branch.is_broken

    def refuse(self, message: str) -> NoReturn:
        self._block.branch.refuse(TransactionNotAllowed(message))

    def call(self, statement: Statement, function: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        block = self._block
        block.start(statement)
        self._has_uncommitted = True
        try:
            with self._line.in_use:
                refusal = block.database.dialect.inspect(statement, block.branch, self._rows)
                result = None if refusal else function(*a, **k)
        except BaseException as error:
            block.finish(statement, error)
            raise
        block.finish(statement)
        if refusal:
            self.refuse(refusal)
        return result

    def _rows(self, sql: str) -> Rows:
        return self._line.execute(sql)[1]

    def cursor(self, *args: Any, **options: Any) -> "GatedCursor":
        try:
            self._block.check_open()
        except TransactionEnded as error:
            raise _Ended(*error.args) from None
        is_streaming = bool(args or options)
        return GatedCursor(self._line.pooled.cursor(*args, **options), self, is_streaming)

    def commit(self) -> None:
        """The real commit is the transaction's."""
        self._block.check_open()
        self._block.check_branch()
        self._has_uncommitted = False

    def rollback(self) -> None:
        """Dooms the transaction, unless there is nothing to undo."""
        block, branch = self._block, self._block.branch
        if not (block.is_open and self._has_uncommitted and branch.may_have_written):
            return
        if branch.failure is not None:
            # Now not even an outer savepoint can save it, and the cause stays the statement's.
            try:
                block.check_branch()
            except Exception as error:
                branch.doom = error
        elif branch.doom is None and not branch.is_over and self._has_changed_anything():
            doom_for_rollback(block)
        self._has_uncommitted = False

    def _has_changed_anything(self) -> bool:
        if self._block.branch.wrote:
            return True
        query, shows_a_write = self._block.database.dialect.wrote(self._block.branch)
        return shows_a_write(self.call(CONTINUATION, self._rows, query))

    def close(self) -> None:
        self.rollback()

    def invalidate(self, error: BaseException | None = None, soft: bool = False) -> None:
        if self._block.is_open:
            branch = self._block.branch
            branch.is_broken = True
            branch.failure = branch.failure or error or ConnectionError("It was invalidated.")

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
        self.call(_UNKNOWN, lambda: None)
        return self._line.pooled.driver_connection

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_TRANSACTION_CONTROL):
            self.refuse(f"{name} cannot be used on a connection in a txcoord transaction.")
        if name in ("execute", "executemany", "query"):
            return self.cursor().__getattribute__(name.replace("query", "execute"))
        if name == "run_async":
            return functools.partial(self.call, _UNKNOWN, self._line.pooled.run_async)
        return getattr(self._line.pooled, name)


class GatedCursor:
    def __init__(self, cursor: Any, connection: GatedConnection, is_streaming: bool) -> None:
        vars(self).update(_cursor=cursor, _connection=connection, _is_streaming=is_streaming)

    def execute(self, sql: Any, *args: Any, **options: Any) -> Any:
        result = self._run(self._cursor.execute, sql, args, options)
        return self if result is self._cursor else result

    def executemany(self, sql: Any, *args: Any, **options: Any) -> Any:
        return self._run(self._cursor.executemany, sql, args, options)

    def _run(self, method: Callable[..., Any], sql: Any, args: Any, options: Any) -> Any:
        if not isinstance(sql, str):
            self._connection.refuse(f"A statement must be a str, not {type(sql).__name__}.")
        statement = self._connection._block.read(sql)
        return self._connection.call(statement, method, sql, *args, **options)

    # On MariaDB and MySQL, an error that follows the first result of a procedure or of a string
    # of statements comes out of these three. SQLAlchemy only logs one from `close`.

    def nextset(self) -> Any:
        return _watched(self._connection._block, self._cursor.nextset)

    def close(self) -> None:
        # After the block, the connection may be another transaction's.
        if not self._is_streaming or self._connection._block.is_open:
            _watched(self._connection._block, self._cursor.close)

    async def _async_soft_close(self) -> None:
        try:
            await self._cursor._async_soft_close()
        except BaseException as error:
            self._connection._block.note_failure(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Any:
        return iter(self.fetchone, None)

    def __getattr__(self, name: str) -> Any:
        if name == "connection":
            return self._connection
        value = getattr(self._cursor, name)
        if name == "callproc" or (self._is_streaming and name.startswith("fetch")):
            return functools.partial(self._connection.call, CONTINUATION, value)
        if name == "stream":
            return lambda sql, *args, **options: self._run(value, sql, args, options)
        if name.startswith("copy"):
            return functools.partial(self._connection.call, Statement(writes=True), value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cursor, name, value)
