"""A state store between `open` and `close`: its branches, locks and cache."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec

from participant_sdk._errors import (
    AbortReason,
    InvalidRequest,
    ResourceUnusable,
    TransactionAborted,
)
from participant_sdk.resource import Host, Inventory, Work
from participant_sdk.state._cache import Cache
from participant_sdk.state._journal import Journal
from participant_sdk.state._waiting import Locks, LockSettings
from participant_sdk.state.storage import StateStorage, Stored

MAX_BRANCH_KEYS = 100_000
MAX_BRANCH_BYTES = 64 << 20
# How long a listing waits for commits that are on their way.
_LISTING_WAIT_S = 1.0


class Prepared(msgspec.Struct, omit_defaults=True):
    """The stored record of a prepared branch. An empty value deletes its key."""

    writes: dict[str, str]
    reads: list[str] = []


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Prepared).decode


class OpenStore:
    def __init__(
        self,
        storage: StateStorage,
        stored: Stored,
        host: Host,
        lock_settings: LockSettings,
        cache_bytes: int,
    ) -> None:
        self.host = host
        self._storage = storage
        self._store_id = stored.store_id
        self.locks = Locks(lock_settings, host)
        self.cache = Cache(cache_bytes)
        # By transaction id. Values are JSON, or "" for a key that does not exist.
        self.writes: dict[str, dict[str, str]] = {}
        self._written_bytes: dict[str, int] = {}
        self.prepared: dict[str, dict[str, str]] = {}
        self.applied: dict[str, None] = {}
        for transaction_id, record in stored.branches.items():
            self._recover(transaction_id, record)
        self.journal = Journal(storage, stored, host)

    def _recover(self, transaction_id: str, record: str | None) -> None:
        if record is None:
            self.applied[transaction_id] = None
            return
        branch = _decode(record)
        self.prepared[transaction_id] = branch.writes
        for key in (*branch.writes, *branch.reads):
            if not self.locks.table.acquire(transaction_id, key, key in branch.writes):
                raise ResourceUnusable(f"The store is corrupt: two branches have locked {key!r}.")

    # Work

    def peek(self, work: Work, key: str, exclusive: bool) -> str | None:
        """Asks for the lock, and returns the value if that took no waiting and no disk."""
        owner = work.transaction_id
        if not self.locks.try_acquire(owner, key, exclusive):
            return None
        if len(self.locks.table.keys[owner]) > MAX_BRANCH_KEYS:
            raise InvalidRequest(f"Over the limit of {MAX_BRANCH_KEYS:,} keys in one transaction.")
        if (writes := self.writes.get(owner)) and key in writes:
            return writes[key]
        return self.cache.get(key)

    async def fetch(self, work: Work, key: str, exclusive: bool) -> str:
        """The slow path, after `peek`."""
        if not self.locks.table.acquire(work.transaction_id, key, exclusive):
            await self.locks.wait(work, key, exclusive)
            if (value := self.peek(work, key, exclusive)) is not None:
                return value
        try:
            committed = await self.journal.load(key)
        except Exception as error:
            work.check()
            message = f'"{self.host.name}" could not read its store: {error}'
            raise TransactionAborted(AbortReason.RESOURCE_ERROR, message) from error
        # Only while the lock is still held is the value sure to be current.
        work.check()
        self.cache.put(key, committed)
        return self.writes.get(work.transaction_id, {}).get(key, committed)

    def write(self, owner: str, key: str, value: str) -> None:
        writes = self.writes.setdefault(owner, {})
        size_bytes = self._written_bytes.get(owner, 0) + len(value) - len(writes.get(key, ""))
        if size_bytes > MAX_BRANCH_BYTES:
            raise InvalidRequest("Over the limit of 64 MiB written in one transaction.")
        self._written_bytes[owner] = size_bytes
        writes[key] = value

    async def keys(self, prefix: str, start: str, limit: int) -> list[str]:
        # A caller hears of a commit before the participants do, and expects to see it here.
        committing = [t for t, w in self.prepared.items() if any(k.startswith(prefix) for k in w)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LISTING_WAIT_S):
                while any(t in self.prepared for t in committing):
                    await asyncio.sleep(0.002)
        await self.journal.settled()
        return [key for key in await self._storage.keys(start, limit) if key.startswith(prefix)]

    # Two-phase commit

    async def scan(self) -> Inventory:
        await self._storage.read(())
        applied = list(self.applied)
        await self.journal.settled()
        return Inventory(self._store_id, self.journal.log, list(self.prepared), applied)

    async def prepare(self, transaction_id: str) -> bool:
        self.locks.unprepared_s.pop(transaction_id, None)
        writes = self.writes.pop(transaction_id, None)
        if writes is None:
            return False
        del self._written_bytes[transaction_id]
        keys = self.locks.table.keys[transaction_id]
        reads = [key for key in keys if key not in writes] if len(keys) > len(writes) else []
        self.prepared[transaction_id] = writes
        self.journal.next.branches[transaction_id] = _encode(Prepared(writes, reads)).decode()
        await self.journal.flush()
        return True

    async def commit(self, transaction_ids: Sequence[str]) -> dict[str, bool]:
        """Frees the locks before the write lands, as whatever uses its values lands after it."""
        changes = self.journal.next
        for transaction_id in transaction_ids:
            writes = self.prepared.pop(transaction_id, None)
            if writes is None:
                continue
            for key, value in writes.items():
                changes.values[key] = value or None
                self.cache.put(key, value)
            changes.branches[transaction_id] = self.applied[transaction_id] = None
            self.locks.release(transaction_id)
            self.journal.flush_soon()
        found = {t: t in self.applied for t in transaction_ids}
        await self.journal.settled()
        return found

    def rollback(self, transaction_id: str) -> None:
        self.writes.pop(transaction_id, None)
        self._written_bytes.pop(transaction_id, None)
        if self.prepared.pop(transaction_id, None) is not None:
            self.journal.next.ended.append(transaction_id)
            self.journal.flush_soon()
        self.locks.release(transaction_id)

    def forget(self, transaction_ids: Sequence[str]) -> None:
        for transaction_id in transaction_ids:
            if transaction_id in self.applied:
                del self.applied[transaction_id]
                self.journal.next.ended.append(transaction_id)
                self.journal.flush_soon()

    async def close(self) -> None:
        self.locks.close()
        await self.journal.close()
