"""An open database as SQLAlchemy's sessions share it: their units of work."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import cast

from sqlalchemy import Dialect
from sqlalchemy.util import await_only

from participant_sdk._base.errors import AbortReason, TransactionAborted, TransactionError, to_abort
from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk.resource import Inventory
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import PATIENCE_S
from participant_sdk.sql._base.effects import Effect
from participant_sdk.sql._drivers.engine import EngineConnection
from participant_sdk.sql._resource.open_database import OpenDatabase
from participant_sdk.sql._sqlalchemy.functions import Functions
from participant_sdk.sql._sqlalchemy.units import Units, left_open

# How long a vote waits for a request's clean-up to close a session that has uncommitted changes.
_CLEAN_UP_S = 1.0
_POLL_S = 0.002


class OpenEngine:
    def __init__(self, database: OpenDatabase, dialect: Dialect) -> None:
        self.database = database
        self.is_postgres = dialect.name == "postgresql"
        self.driver = dialect.driver
        self.is_async = dialect.is_async
        self.isolation = database.settings.isolation or dialect.default_isolation_level
        self._functions = Functions(database)
        # All by transaction id.
        self._units: dict[str, Units] = {}
        self._lingering: dict[str, list[tuple[LocalTransaction, Callable[[], bool]]]] = {}

    # For the application's thread or greenlet

    def only_reads(self, effect: Effect, functions: frozenset[str]) -> bool:
        """For what has run outside a branch, where writes are not counted."""
        if effect > Effect.QUERIES:
            return False
        may_write = self._functions.recall(functions)
        if may_write is None:
            asking, loop = self._functions.ask(functions), self.database.loop
            may_write = await_only(asking) if self.is_async else loop_thread.run(asking, loop)
        return not may_write

    def units(self, branch: Branch) -> Units:
        transaction_id = branch.gid.transaction_id
        if (units := self._units.get(transaction_id)) is None:
            count_writes = partial(self._count_writes, branch)
            new = Units(branch.savepoints, count_writes, is_postgres=self.is_postgres)
            units = self._units.setdefault(transaction_id, new)
            # A thread may get here after the abort.
            if self.database.branches.get(transaction_id) is not branch:
                self._units.pop(transaction_id, None)
        return units

    def _count_writes(self, branch: Branch) -> int | None:
        """None if the server cannot say. The caller has claimed the branch's connection."""
        if self.is_postgres and branch.failure is not None:
            return None
        query = self.database.dialect.write_count
        rows = cast(EngineConnection, branch.connection).execute(query)
        return sum(int(row[-1]) for row in rows)

    def run(self, connection: EngineConnection, statements: list[str]) -> None:
        """In one round trip, where the server allows that."""
        for sql in [";".join(statements)] if self.is_postgres else statements:
            if self.is_async:
                await_only(connection.run(sql))
            else:
                connection.execute(sql)

    def undo_dropped(self, branch: Branch, units: Units) -> None:
        """The caller has claimed the branch's connection."""
        if branch.failure is None or units.has_dropped(branch.failure):
            units.undo_dropped(partial(self.run, cast(EngineConnection, branch.connection)))
            branch.failure = None

    # On the event loop

    def note_uncommitted(
        self, transaction: LocalTransaction, is_open: Callable[[], bool], *, will_commit: bool
    ) -> None:
        """The transaction's code has ended, and has left a session with uncommitted changes."""
        if transaction.failure is not None or not (will_commit or transaction.serves_request):
            return
        if will_commit or transaction.is_root or self.database.host not in transaction.branches:
            transaction.doom_by(left_open())
        else:
            # Only the request's clean-up shows whether they were meant to be kept.
            self._lingering.setdefault(transaction.id, []).append((transaction, is_open))

    async def before_prepare(self, transaction_id: str) -> None:
        """Undoes what sessions have not committed."""
        deadline_s = self.database.loop.time() + _CLEAN_UP_S
        for transaction, is_open in self._lingering.pop(transaction_id, ()):
            while is_open() and self.database.loop.time() < deadline_s:
                await asyncio.sleep(_POLL_S)
            if is_open():
                raise left_open()
            if transaction.failure is not None:
                raise to_abort(transaction.failure)
        units, branch = self._units.get(transaction_id), self.database.branches.get(transaction_id)
        if units is None or branch is None or not units.drop_all() or branch.doom or branch.blocks:
            return
        branch.claim()
        try:
            undo = partial(self.undo_dropped, branch, units)
            async with asyncio.timeout(PATIENCE_S):
                await cast(EngineConnection, branch.connection).call(undo)
        except Exception as error:
            branch.is_broken = branch.is_broken or isinstance(error, TimeoutError)
            message = self.database.explainer.describe(error)
            lost = TransactionAborted(AbortReason.RESOURCE_ERROR, message)
            branch.doom = error if isinstance(error, TransactionError) else lost
        finally:
            branch.running.release()

    def released(self) -> set[str]:
        """The transactions that it keeps something for, although their connections are gone."""
        return self._units.keys() - self.database.branches.keys()

    def on_scan(self, inventory: Inventory, released_before: set[str]) -> None:
        """Another replica may finish a prepared branch, and then this one is told nothing."""
        for transaction_id in (*inventory.applied, *released_before.difference(inventory.prepared)):
            self.end(transaction_id)

    def end(self, transaction_id: str) -> None:
        self._units.pop(transaction_id, None)
        self._lingering.pop(transaction_id, None)
