"""Gives each branch a connection that is fit for use, and begins it at the right isolation."""

import asyncio

from participant_sdk._base.errors import AbortReason, TransactionNotAllowed
from participant_sdk._base.places import Places, position
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import Pool, SqlConnection
from participant_sdk.sql._dialects.dialect import SNAPSHOT, Dialect
from participant_sdk.sql._resource.store import OpenStore, is_verified
from participant_sdk.sql._resource.turns import Turns

_SERIALIZABLE = "SERIALIZABLE"
# In place of the size of a pool that has no limit.
_MAX_POOL_SIZE = 1_000


class BranchPool:
    def __init__(self, pool: Pool, dialect: Dialect, isolation: str) -> None:
        self.turns = Turns()
        self.places = Places(pool.size)
        # The rank of each branch that has a place.
        self.placed: dict[Branch, int] = {}
        # Snapshots may last for hours, so they leave half of the pool to other work.
        self._snapshot_places = asyncio.Semaphore(max(1, int(min(pool.size, _MAX_POOL_SIZE)) // 2))
        self._snapshots: set[Branch] = set()
        self._pool = pool
        self._dialect = dialect
        self._isolation = isolation
        # A connection of an earlier generation is replaced.
        self._generation = 0

    async def begin(self, branch: Branch, store: OpenStore, lock_timeout_s: float) -> None:
        """Sets `branch.connection`, unless the connection that it got had to be dropped."""
        branch.is_connecting = True
        try:
            if branch.is_snapshot and branch not in self._snapshots:
                await self._snapshot_places.acquire()
                self._snapshots.add(branch)
            if branch not in self.placed and (work := branch.work):
                rank = work.rank
                self.placed[branch] = await self.places.take(position(work.turn, rank), rank)
            connection = await self._pool.acquire()
        finally:
            branch.is_connecting = False
        await self._begin_on(connection, branch, store, lock_timeout_s)

    async def try_begin(self, branch: Branch, store: OpenStore, lock_timeout_s: float) -> None:
        """`begin` on a blocking thread, if there is nothing to wait for but the database."""
        if branch.is_exclusive or branch.work is None:
            return
        if branch not in self.placed:
            if (rank := self.places.try_take(branch.work.rank)) is None:
                return
            self.placed[branch] = rank
        if connection := self._pool.acquire_idle():
            await self._begin_on(connection, branch, store, lock_timeout_s)

    async def _begin_on(
        self, connection: SqlConnection, branch: Branch, store: OpenStore, lock_timeout_s: float
    ) -> None:
        if connection.notes.setdefault("generation", self._generation) != self._generation:
            connection.discard()
            return
        branch.generation = self._generation
        was_idle = is_verified(connection)
        try:
            if not was_idle:
                await store.verify(connection)
            if branch.is_exclusive:
                await self.turns.take(branch.gid.transaction_id)
            isolation = _SERIALIZABLE if branch.is_exclusive else self._isolation
            isolation = SNAPSHOT if branch.is_snapshot else isolation
            await self._dialect.begin(connection, branch, isolation, lock_timeout_s)
        except BaseException as error:
            connection.discard()
            # The server may have closed it since its last use, and nothing has run yet.
            if not (was_idle and isinstance(error, Exception)):
                raise
        else:
            branch.connection = connection

    def on_end(self, branch: Branch) -> None:
        self.turns.leave(branch.gid.transaction_id)
        if branch in self.placed:
            self.places.leave(self.placed.pop(branch))
        if branch in self._snapshots:
            self._snapshots.remove(branch)
            self._snapshot_places.release()
        if (failure := branch.failure) is None:
            return
        if branch.is_exclusive and self._dialect.is_conflict(failure):
            self.turns.note_conflict()
        is_refused_write = self._dialect.reason(failure) is AbortReason.READ_ONLY_VIOLATED
        is_own_doing = is_refused_write and branch.forbids_writes
        if self._dialect.outdates_connections(failure) and not is_own_doing:
            self._generation = max(self._generation, branch.generation + 1)

    def replace_connections(self) -> None:
        self._generation += 1

    async def close(self) -> None:
        await self._pool.close()


def make_exclusive(branch: Branch, name: str) -> None:
    branch.is_exclusive = True
    if branch.isolation not in ("", _SERIALIZABLE):
        branch.doom = branch.doom or TransactionNotAllowed(
            f'exclusive=True needs a serializable branch, but the one at "{name}" has begun as '
            f"{branch.isolation.lower()}. Pass exclusive=True to the whole transaction, or give "
            'the resource isolation="serializable".'
        )
