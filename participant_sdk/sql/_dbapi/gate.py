"""The gate that each statement of a DB-API connection passes on its way into a branch."""

import abc
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NoReturn, cast

from participant_sdk._base.errors import TransactionEnded, TransactionNotAllowed
from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction
from participant_sdk.sql._base import effects
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.effects import Effect
from participant_sdk.sql._base.statements import Statement
from participant_sdk.sql._drivers.dbapi import DbapiConnection
from participant_sdk.sql._resource.block import CONTINUATION, Block, check_ambient
from participant_sdk.sql._resource.open_database import OpenDatabase


class Gate(abc.ABC):
    """With a `block`, it is that block's. Without, it takes a turn for each statement."""

    branch: Branch
    _target: DbapiConnection
    # A streaming cursor is on the server for as long as its unit `is_open`.
    unit: Any

    def __init__(
        self, database: OpenDatabase, transaction: LocalTransaction, block: Block | None = None
    ) -> None:
        self.database = database
        self.transaction = transaction
        self.is_block = block is not None
        self._block = block
        self._has_joined = False
        self._is_closed = False
        if block is not None:
            self._join(block)

    @abc.abstractmethod
    def watched(self) -> contextlib.AbstractContextManager[None]:
        """For a statement that may fail before it reaches the gate, or after it has left."""

    @abc.abstractmethod
    def _ended(self) -> TransactionEnded: ...

    def _join(self, block: Block) -> None:
        self.branch, self._target = block.branch, cast(DbapiConnection, block.connection)
        self._has_joined = True

    def _enter(self, block: Block) -> contextlib.AbstractContextManager[object]:
        return block.blocking()

    def wait(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """During a turn, for one that uses only the branch's connection."""
        loop_thread.drive(coroutine, self.database.loop)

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

    def get_autocommit(self) -> bool:
        """If SQLAlchemy heard the driver's answer, it might not pass on a rollback."""
        return False

    def _set_autocommit(self, _: bool) -> None:
        self.refuse("autocommit cannot be set in a txcoord transaction.")

    autocommit = property(get_autocommit, _set_autocommit)

    def check(self) -> None:
        """Raises unless the running code may use it."""
        if self._block is not None:
            self._block.check_user()
            return
        if self._is_closed:
            self.refuse("This cursor's connection was closed, or has moved on. Make a new cursor.")
        ambient = ambient_transaction()
        if ambient is not None and ambient.id == self.transaction.id and not ambient.is_closed:
            # Another call of the same transaction may go on with it.
            self.transaction = ambient
        if self.transaction.is_closed:
            self.refuse(self._ended())
        check_ambient(self.transaction)

    def turn(self) -> contextlib.AbstractContextManager[Block]:
        self.check()
        return self._new_turn() if self._block is None else contextlib.nullcontext(self._block)

    @contextlib.contextmanager
    def _new_turn(self) -> Iterator[Block]:
        block = Block(self.database, is_brief=True)
        try:
            with self._enter(block):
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

    def join(self) -> None:
        if not self._has_joined:
            with self.turn():
                pass

    def execute(self, sql: str, run: Callable[[], Any], *, is_streaming: bool) -> Any:
        with self.turn() as block:
            block.expects_busy = "nowait" in sql[-40:].lower()
            statement = block.read(sql)
            effect = Effect.WRITES if statement.writes else effects.read(sql)[0]
            if is_streaming:
                # A rollback to an earlier savepoint would close its cursor.
                effect = max(effect, Effect.HOLDS)
            return self._run(block, statement, effect, run)

    def call(self, statement: Statement, function: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        effect = Effect.WRITES if statement.writes else Effect.QUERIES
        with self.turn() as block:
            return self._run(block, statement, effect, functools.partial(function, *a, **k))

    def _run(
        self, block: Block, statement: Statement, effect: Effect, run: Callable[[], Any]
    ) -> Any:
        if block.is_brief and block.must_forbid_writes and not statement.savepoints:
            self.wait(block.forbid_writes())
        block.start(statement)
        target = self._target
        try:
            with target.in_use:
                refusal = block.database.dialect.inspect(statement, self.branch, target.execute)
                result = None if refusal else run()
        except BaseException as error:
            block.finish(CONTINUATION, None if self._spoils_nothing(error) else error)
            self._note_failure(block, error)
            raise
        block.finish(statement)
        if refusal:
            self.refuse(refusal)
        return result

    def _note_failure(self, block: Block, error: BaseException) -> None:  # noqa: B027
        """The driver has raised this for a statement."""

    def _spoils_nothing(self, error: BaseException) -> bool:
        """MariaDB undoes just the statement that broke a constraint, and programs go on from it."""
        is_plain_mysql = not self.is_block and self.database.dialect.name == "mysql"
        return is_plain_mysql and type(error).__name__ == "IntegrityError"
