"""Carries out decisions on branches whose connection is gone, or is another replica's."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from participant_sdk.sql._base.connection import Notes, Reserved
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._dialects.ledger import Ledger
from participant_sdk.sql._resource.explaining import Chore
from participant_sdk.sql._resource.store import OpenStore, is_verified

# Past this, a rescan finds whatever is prepared.
_MAX_OWED_ROLLBACKS = 10_000


@dataclass(eq=False, repr=False)
class Orphans:
    _ledger: Ledger
    _reserved: Reserved
    _store: OpenStore
    _committing: Chore
    # What could not be done yet. Each rollback has its connection's notes, if known.
    _owed_commits: set[str] = field(default_factory=set)
    _owed_rollbacks: dict[str, Notes] = field(default_factory=dict)

    async def connect(self) -> None:
        await self._settle([])

    async def commit(self, transaction_ids: Sequence[str]) -> dict[str, bool]:
        """Answers as `Resource.commit` does. After an error, the answer is empty."""
        self._owed_commits.update(transaction_ids)
        with contextlib.suppress(Exception), self._committing.attempt():
            return await self._settle(transaction_ids)
        return {}

    async def rollback(self, transaction_id: str, notes: Notes) -> None:
        if len(self._owed_rollbacks) < _MAX_OWED_ROLLBACKS:
            self._owed_rollbacks[transaction_id] = notes
        await self._settle([])

    async def retry(self) -> None:
        """Frees locks as soon as the database is back, without the coordinator's back-off."""
        if self._owed_commits or self._owed_rollbacks:
            await self.commit(sorted(self._owed_commits))

    async def _settle(self, commits: Sequence[str]) -> dict[str, bool]:
        try:
            return await self._settle_once(commits)
        except Exception:
            # The reserved connection may have died with the branch's own.
            return await self._settle_once(commits)

    async def _settle_once(self, commits: Sequence[str]) -> dict[str, bool]:
        store_id, dialect = self._store.id, self._ledger.dialect
        async with self._reserved.connection() as connection:
            if not is_verified(connection):
                await self._store.verify(connection)
            rollbacks = dict(self._owed_rollbacks)
            for transaction_id, notes in rollbacks.items():
                await dialect.interrupt(connection, Gid(store_id, transaction_id), notes)
                del self._owed_rollbacks[transaction_id]
            if not (commits or rollbacks):
                return {}
            answers = await self._ledger.settle(connection, store_id, commits, rollbacks)
        answers = {t: answers[t] for t in commits if t in answers}
        self._owed_commits.difference_update(answers)
        return answers
