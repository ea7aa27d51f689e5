"""A SQL resource between `open` and `close`: its branches, from BEGIN to the decision.

A branch keeps its connection through phase two. What has lost its connection is finished on a
reserved one. So a decision never waits for the pool.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from participant_sdk._base.errors import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
    to_abort,
    to_failure,
)
from participant_sdk._base.threads import run_on
from participant_sdk._context.loop_thread import on_loop
from participant_sdk.resource import Host, Inventory, Work
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import PATIENCE_S, Pool, Reserved, SqlConnection
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._base.timeouts import Timeouts
from participant_sdk.sql._dialects.dialect import Dialect, Unfit
from participant_sdk.sql._dialects.ledger import Ledger
from participant_sdk.sql._resource.branch_pool import BranchPool, make_exclusive
from participant_sdk.sql._resource.explaining import Chore, Explainer
from participant_sdk.sql._resource.orphans import Orphans
from participant_sdk.sql._resource.store import OpenStore
from participant_sdk.sql._resource.waits import Waits
from txcoord.wire.failures import not_undone

_RELAXED_S = 3600.0
# How long an aborted branch's code gets to leave its block, and its ROLLBACK to answer.
_VACATE_S = 0.05
_ROLLBACK_S = 1.0
# A prepared branch gives up its connection after this long without a decision.
_HOLD_S = 1.0


@dataclass(frozen=True)
class Settings:
    # It may hold a password.
    url: str = field(repr=False)
    isolation: str
    lock_timeout_s: float


class OpenDatabase:
    store: OpenStore

    def __init__(
        self, host: Host, settings: Settings, dialect: Dialect, pools: Sequence[Pool]
    ) -> None:
        self.host = host
        self.name = host.name
        self.dialect = dialect
        self.explainer = Explainer(host.name, settings.url, dialect)
        self.loop = host.loop
        # Any thread may add one, so loop over a copy.
        self.branches: dict[str, Branch] = {}
        self.settings = settings
        self._scanning = Chore("look for prepared branches", self.explainer)
        self._ledger = Ledger(dialect)
        working, finishing, upkeep = pools
        self._pool = BranchPool(working, dialect, settings.isolation)
        self.is_blocking = working.is_blocking
        self._finishing = Reserved(finishing, dialect.set_up)
        self.upkeep = Reserved(upkeep, dialect.set_up)
        reading = Chore("read lock waits", self.explainer)
        self._waits = Waits(self.branches, dialect, self.upkeep, reading)
        self._tasks: list[asyncio.Task[None]] = []
        self._timeouts = Timeouts()
        self._is_closed = False

    @property
    def lock_timeout_s(self) -> float:
        return _RELAXED_S if self.host.relaxed else self.settings.lock_timeout_s

    async def open(self) -> None:
        is_connected = False
        try:
            async with self.upkeep.connection() as connection:
                is_connected = True
                store = await self._ledger.enrol(connection, self.name)
            self.store = OpenStore(self._ledger, self.upkeep, self.host, store, self.explainer)
            await self.store.scan()
        except Exception as error:
            if is_connected and not isinstance(error, Unfit):
                raise Unfit(self.explainer.advise(error)) from None
            raise
        committing = Chore("commit prepared branches", self.explainer)
        self._orphans = Orphans(self._ledger, self._finishing, self.store, committing)
        # Now, while the server has a connection to spare.
        await self._orphans.connect()
        chores = (self.store.keep_forgetting(), self._waits.keep_reporting(self.host, self._pool))
        self._tasks = [asyncio.create_task(chore) for chore in chores]

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * _ROLLBACK_S):
                await asyncio.gather(*self._tasks, return_exceptions=True)
                unprepared = [t for t, b in self.branches.copy().items() if not b.is_preparing]
                await asyncio.gather(*map(self.rollback, unprepared), return_exceptions=True)
                if self._tasks:
                    await self.store.flush()
        while self.branches:
            self._end(self.branches.popitem()[1])
        for closing in (self._finishing, self.upkeep, self._pool):
            await closing.close()
        self._timeouts.close()

    # Work

    def occupy(self, work: Work) -> Branch:
        """From any thread. Must be followed by `vacate`."""
        branch = self.branches.get(work.transaction_id)
        if branch is None:
            branch = Branch(Gid(self.store.id, work.transaction_id), work)
            branch = self.branches.setdefault(work.transaction_id, branch)
            if not self._waits.has_work.is_set():
                run_on(self.loop, self._waits.has_work.set)
        branch.blocks += 1
        try:
            work.check()
        except TransactionEnded:
            pass
        except TransactionAborted:
            # It has aborted just now, on the loop, which may not have seen this branch.
            branch.is_over = True
        if self._is_closed:
            branch.is_over = True
        if work.exclusive and not branch.is_snapshot:
            make_exclusive(branch, self.name)
        return branch

    @contextlib.contextmanager
    def waiting(self, branch: Branch, timeout_s: float) -> Iterator[None]:
        """Bounds a wait, which also ends when the branch does."""
        try:
            with self._timeouts.after(0 if branch.is_over else timeout_s) as timer:
                branch.waiting.append(timer)
                try:
                    yield
                finally:
                    branch.waiting.remove(timer)
        except TimeoutError:
            if branch.work is not None:
                branch.work.check()
            raise

    async def connect(self, branch: Branch) -> SqlConnection:
        """On the loop, or on a thread that has none."""
        if branch.is_over and branch.work is not None:
            branch.work.check()
        self.check(branch)
        try:
            if asyncio._get_running_loop() is None:
                await self._pool.try_begin(branch, self.store, self.lock_timeout_s)
            return branch.connection or await on_loop(self._await_connection(branch), self.loop)
        except TransactionError:
            raise
        except Exception as error:
            holders = sum(other.connection is not None for other in self.branches.copy().values())
            message = self.explainer.describe(error, connecting=not holders)
            if holders:
                message += f" Transactions hold {holders} connections; a larger pool may help."
            raise TransactionAborted(AbortReason.RESOURCE_ERROR, message) from None

    async def _await_connection(self, branch: Branch) -> SqlConnection:
        with self.waiting(branch, self.lock_timeout_s + PATIENCE_S):
            while not branch.connection:
                await self._pool.begin(branch, self.store, self.lock_timeout_s)
            return branch.connection

    def check(self, branch: Branch, *, recovers: bool = False) -> None:
        """Raises if the branch can no longer commit."""
        if branch.doom is not None:
            raise branch.doom
        if branch.is_over:
            message = f'Participant "{self.name}" has closed its database.'
            raise TransactionAborted(AbortReason.PARTICIPANT_UNAVAILABLE, message)
        if (failure := branch.failure) is not None and not recovers:
            raise self.explainer.transient_abort(branch, failure, branch.forbids_writes) or (
                TransactionAborted(
                    AbortReason.APPLICATION_ERROR,
                    f'A statement at "{self.name}" failed, and the error was caught outside a '
                    f"savepoint: {self.explainer.text(failure)}",
                    error_type=type(failure).__name__,
                )
            )

    async def look_back(self, branch: Branch, connection: SqlConnection) -> None:
        """At the end of a block: aborts, and says so, if a rollback could not undo its work."""
        if branch.examined_serial == branch.serial or branch.is_broken or branch.is_over:
            return
        if not branch.running.acquire(blocking=False):
            return
        try:
            is_certain = await self.dialect.look_back(connection, branch)
            branch.examined_serial = branch.serial
        except BaseException as error:
            branch.is_broken = True
            branch.failure = branch.failure or error
            if not isinstance(error, Exception):
                raise
        else:
            if is_certain:
                report = self.host.report_heuristic
                run_on(self.loop, report, branch.gid.transaction_id, branch.left_behind)
                raise to_abort(not_undone(self.name, branch.left_behind))
        finally:
            branch.running.release()

    def vacate(self, branch: Branch) -> None:
        branch.blocks -= 1
        if branch.is_over:
            run_on(self.loop, self._on_vacated, branch)

    def _on_vacated(self, branch: Branch) -> None:
        if branch.blocks:
            return
        if branch.vacated is not None:
            branch.vacated.set()
        else:
            self._end(branch)

    # Two-phase commit

    async def prepare(self, transaction_id: str) -> bool:
        branch = self.branches.get(transaction_id)
        if branch is None:
            # Remembered, so that its end needs no search of the database.
            self.branches[transaction_id] = Branch(Gid(self.store.id, transaction_id), None)
            return False
        try:
            if branch.connection is not None and branch.may_have_written:
                await self.look_back(branch, branch.connection)
            self.check(branch)
            branch.claim()
        except TransactionError as error:
            raise to_abort(to_failure(error)) from None
        try:
            if branch.connection is not None and branch.may_have_written:
                with self._timeouts.after(self.lock_timeout_s + PATIENCE_S):
                    await self._prepare(branch.connection, branch)
            elif branch.connection is not None and branch.is_snapshot:
                with self._timeouts.after(PATIENCE_S):
                    await self.dialect.check_snapshot(branch.connection, branch)
            branch.voted_read_only = not branch.is_preparing
            return branch.is_preparing
        except TransactionAborted:
            raise
        except Exception as error:
            branch.is_broken = branch.is_broken or isinstance(error, TimeoutError)
            branch.failure = error
            if abort := self.explainer.transient_abort(branch, error, read_only=False):
                raise to_abort(to_failure(abort)) from None
            raise TransactionAborted(
                AbortReason.APPLICATION_ERROR,
                f'"{self.name}" could not prepare: {self.explainer.advise(error)}',
                error_type=type(error).__name__,
            ) from None
        finally:
            branch.running.release()

    async def _prepare(self, connection: SqlConnection, branch: Branch) -> None:
        if not (branch.wrote or await self.dialect.has_written(connection)):
            return
        branch.is_preparing = True
        began_s = self.loop.time()
        await self.dialect.prepare(connection, branch)
        branch.prepared_s = self.loop.time()
        self.host.metrics.storage_s.observe(branch.prepared_s - began_s)

    async def commit(self, transaction_ids: Sequence[str]) -> dict[str, bool]:
        held = [b for t in transaction_ids if (b := self.branches.get(t)) and b.prepared_s]
        for branch in held:
            del self.branches[branch.gid.transaction_id]
        finishing = [self._finish(branch, commit=True) for branch in held]
        results = [await finishing[0]] if len(held) == 1 else await asyncio.gather(*finishing)
        answers = {b.gid.transaction_id: True for b, ok in zip(held, results, strict=True) if ok}
        if rest := [t for t in transaction_ids if t not in answers]:
            answers |= await self._orphans.commit(rest)
        return answers

    async def rollback(self, transaction_id: str) -> None:
        branch = self.branches.pop(transaction_id, None)
        notes = dict(branch.connection.notes) if branch and branch.connection else {}
        is_undone = branch is not None and await self._undo(branch)
        if branch is not None and branch.left_behind and not branch.was_committed:
            self.host.report_heuristic(transaction_id, branch.left_behind)
        if not is_undone:
            await self._orphans.rollback(transaction_id, notes)

    async def _undo(self, branch: Branch) -> bool:
        """False if the server may still hold the branch."""
        if branch.blocks:
            self._wake(branch)
            branch.vacated = asyncio.Event()
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(branch.vacated.wait(), _VACATE_S)
            finally:
                branch.vacated = None
        if branch.blocks or branch.is_broken or branch.running.locked():
            was_connected = branch.connection is not None
            self._end(branch)
            return not was_connected
        return await self._finish(branch, commit=False)

    async def _finish(self, branch: Branch, *, commit: bool) -> bool:
        """Ends the branch on its own connection. False if that may not have worked."""
        connection, is_finished = branch.connection, False
        try:
            if connection is None:
                return True
            with self._timeouts.after(PATIENCE_S if branch.prepared_s else _ROLLBACK_S):
                if branch.prepared_s:
                    await self.dialect.conclude(connection, branch.gid, commit=commit)
                else:
                    if branch.examined_serial != branch.serial and not branch.voted_read_only:
                        await self.dialect.look_back(connection, branch)
                    await self.dialect.end(connection, branch)
                is_finished = True
                if await self.dialect.restore(connection) and branch.connection is connection:
                    branch.connection = None
                    await connection.release()
        except Exception:
            return is_finished
        finally:
            self._end(branch)
        return True

    def _wake(self, branch: Branch) -> None:
        branch.is_over = True
        for timer in branch.waiting:
            timer.end_soon()

    def _end(self, branch: Branch) -> None:
        """A connection that code still uses keeps its place until that code leaves its block."""
        if self.branches.get(branch.gid.transaction_id) is branch:
            del self.branches[branch.gid.transaction_id]
        self._wake(branch)
        self._pool.on_end(branch)
        branch.savepoints.drop()
        if branch.connection is not None and branch.blocks:
            branch.connection.sever()
        elif branch.connection is not None:
            connection, branch.connection = branch.connection, None
            connection.discard()

    async def scan(self) -> Inventory:
        overdue_s = self.loop.time() - _HOLD_S
        for branch in list(self.branches.values()):
            if branch.prepared_s and branch.prepared_s < overdue_s:
                self._end(branch)
        await self._orphans.retry()
        try:
            with self._scanning.attempt():
                return await self.store.scan()
        except Unfit:
            # New ones are checked, so work is refused until the server is fit again.
            self._pool.replace_connections()
            raise
