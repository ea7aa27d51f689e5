"""A participant's row and markers: its identity, its position, and their upkeep (rules 13, 15)."""

import asyncio
import contextlib
from collections.abc import Sequence

from participant_sdk._base.threads import run_on
from participant_sdk.resource import Host, Inventory, LogMark
from participant_sdk.sql._base.connection import Reserved, SqlConnection
from participant_sdk.sql._dialects.dialect import Unfit
from participant_sdk.sql._dialects.ledger import Ledger, Store
from participant_sdk.sql._resource.explaining import Chore, Explainer

# Markers are deleted together, at most this often.
_FORGET_EVERY_S = 0.2
_MAX_FORGETS = 100_000
_VERIFIED = "is_verified"


def is_verified(connection: SqlConnection) -> bool:
    return _VERIFIED in connection.notes


class OpenStore:
    def __init__(
        self, ledger: Ledger, reserved: Reserved, host: Host, store: Store, explainer: Explainer
    ) -> None:
        self._ledger = ledger
        self._reserved = reserved
        self._host = host
        self._enrolled = store
        self.id = store.store_id
        # Rises after commits, and only to a value that is durable.
        self.position = 0
        self._forgets: list[str] = []
        self._forgets_due = asyncio.Event()
        self._forgetting = Chore("delete the rows of finished commits", explainer)
        self._replicated: set[str] = set()
        self._seen = store.log

    async def verify(self, connection: SqlConnection) -> Store:
        """A database that was swapped or restored drops its connections, so each new one asks."""
        floor = self.position
        is_same = is_verified(connection) or await self._ledger.is_same_database(connection)
        store = await self._ledger.reread(connection, self._enrolled) if is_same else None
        if store is None or store.position < floor:
            error = Unfit(
                "the database was replaced by another one, or by an older copy, or a migration "
                "dropped txcoord's tables."
            )
            run_on(self._host.loop, self._host.restart, error)
            raise error
        connection.notes[_VERIFIED] = True
        return store

    async def scan(self) -> Inventory:
        async with self._reserved.connection() as connection:
            store = await self.verify(connection)
            await self._ledger.dialect.refresh(connection)
            log = self._newest(store.log)
            # MariaDB shows a sibling's write before it is durable. A write of our own settles it.
            if store.position > self.position or log != store.log:
                await self._ledger.advance(connection, store.name, log, steps=0)
                self.position = store.position
            prepared = await self._ledger.prepared(connection, self.id)
            applied = await self._ledger.applied(connection, self.id)
            # What is listed here gets acknowledged.
            if not self._replicated.issuperset(applied):
                await self._ledger.dialect.await_standby(connection)
            self._replicated, self._seen = set(applied), log
            return Inventory(self.id, log, prepared, applied)

    def _newest(self, stored: LogMark) -> LogMark:
        heard = self._host.log
        return max(stored, heard) if stored[:2] == heard[:2] else stored

    async def bind(self, log: LogMark) -> None:
        """A replica that was frozen since its scan must not put back an older epoch."""
        seen = self._seen
        async with self._reserved.connection() as connection:
            await self.verify(connection)
            await self._ledger.bind(connection, self._host.name, log, seen)
            self._seen = (await self.verify(connection)).log
        if self._seen[:2] != log[:2]:
            raise Unfit("another replica has bound it to another epoch meanwhile.")

    def forget(self, transaction_ids: Sequence[str]) -> None:
        # What is dropped here, or fails below, is found again by a scan.
        self._forgets += transaction_ids[: _MAX_FORGETS - len(self._forgets)]
        self._forgets_due.set()

    async def keep_forgetting(self) -> None:
        while True:
            await self._forgets_due.wait()
            await self.flush()
            await asyncio.sleep(_FORGET_EVERY_S)

    async def flush(self) -> None:
        self._forgets_due.clear()
        if not self._forgets:
            return
        with contextlib.suppress(Exception), self._forgetting.attempt():
            async with self._reserved.connection() as connection:
                forgets, self._forgets = self._forgets, []
                # An older copy must not catch up with the position that gives it away.
                await self.verify(connection)
                await self._ledger.advance(connection, self._host.name, self._host.log, steps=1)
                await self._ledger.forget(connection, self.id, sorted(forgets))
                store = await self.verify(connection)
                if store.position == self.position + 1:
                    self.position = store.position
