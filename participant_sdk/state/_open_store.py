"""A state store between `open` and `close`: its branches, locks and cache."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable, Sequence

import msgspec

from participant_sdk._base.errors import AbortReason, InvalidRequest, TransactionAborted
from participant_sdk.resource import Host, Inventory, Work
from participant_sdk.state._cache import Cache
from participant_sdk.state._chains import SEALED
from participant_sdk.state._listings import Listings, lock_of
from participant_sdk.state._waiting import Locks, LockSettings
from participant_sdk.state.storage import Journal, StateStorage, Stored

MAX_BRANCH_KEYS = 100_000
MAX_BRANCH_BYTES = 64 << 20
# How long a listing waits for commits that are on their way.
_LISTING_WAIT_S = 1.0


class Prepared(msgspec.Struct, omit_defaults=True):
    """The stored record of a prepared branch. An empty value deletes its key."""

    # Rises among the store's records. The writes to a key apply in this order (rule 18).
    sequence: int
    writes: dict[str, str]
    reads: list[str] = []
    # The transactions whose undecided writes it used.
    uses: list[str] = []
    # The bounds of the ranges that it listed.
    listed: list[str] = []


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Prepared).decode


def _in_range(branches: Iterable[dict[str, str]], start: str, end: str) -> list[tuple[str, bool]]:
    """The keys that these write, each with whether it exists afterwards."""
    return [(k, bool(v)) for writes in branches for k, v in writes.items() if start <= k < end]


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
        self.locks = Locks(lock_settings, host)
        self.listings = Listings()
        # Keys whose writers wait for a lister.
        self._held_up: list[str] = []
        self.cache = Cache(cache_bytes)
        # By transaction id. Values are JSON, or "" for a key that does not exist.
        self.writes: dict[str, dict[str, str]] = {}
        self._written_bytes: dict[str, int] = {}
        self.prepared: dict[str, dict[str, str]] = {}
        self.applied: dict[str, None] = {}
        self._uses: dict[str, list[str]] = {}
        # Told to commit, but behind an earlier write that is still unresolved.
        self._held: set[str] = set()
        self._sequence = 0
        self._recover(stored)
        self.journal = Journal(storage, stored, host)

    def _recover(self, stored: Stored) -> None:
        self.applied = {t: None for t, record in stored.branches.items() if record is None}
        records = {t: _decode(record) for t, record in stored.branches.items() if record}
        for transaction_id in sorted(records, key=lambda t: records[t].sequence):
            branch = records[transaction_id]
            self._sequence = branch.sequence
            self.prepared[transaction_id] = branch.writes
            if branch.uses:
                self._uses[transaction_id] = branch.uses
            keys = {key: key in branch.writes for key in (*branch.writes, *branch.reads)}
            if branch.listed:
                self.listings.bounds[transaction_id] = branch.listed
                keys[lock_of(transaction_id)] = True
            self.locks.chains.add(transaction_id, SEALED, keys, branch.writes)

    # Work

    def peek(self, work: Work, key: str, exclusive: bool) -> str | None:
        """Asks for the lock, and returns the value if that took no waiting and no disk."""
        owner = work.transaction_id
        if not self.locks.try_acquire(work, key, exclusive):
            return None
        if len(self.locks.table.keys[owner]) > MAX_BRANCH_KEYS:
            raise InvalidRequest(f"Over the limit of {MAX_BRANCH_KEYS:,} keys in one transaction.")
        if (writes := self.writes.get(owner)) and key in writes:
            return writes[key]
        if key in self.locks.chains.by_key and (value := self.locks.chains.value(key)) is not None:
            return value
        return self.cache.get(key)

    async def fetch(self, work: Work, key: str, exclusive: bool) -> str:
        """The slow path, after `peek`."""
        # `peek` also gives None for a key that may not be used, whose stored value may be stale.
        while not self.locks.try_acquire(work, key, exclusive):
            await self.locks.wait(work, key, exclusive)
            if (value := self.peek(work, key, exclusive)) is not None:
                return value
        try:
            committed = await self.journal.load(key)
        except Exception as error:
            raise self._unreadable(work, error) from error
        # Only while the lock is still held is the value sure to be current.
        work.check()
        self.cache.put(key, committed)
        return self.writes.get(work.transaction_id, {}).get(key, committed)

    def _unreadable(self, work: Work, error: Exception) -> TransactionAborted:
        work.check()
        message = f'"{self.host.name}" could not read its store: {error}'
        return TransactionAborted(AbortReason.RESOURCE_ERROR, message)

    def write(self, owner: str, key: str, value: str) -> None:
        writes = self.writes.setdefault(owner, {})
        size_bytes = self._written_bytes.get(owner, 0) + len(value) - len(writes.get(key, ""))
        if size_bytes > MAX_BRANCH_BYTES:
            raise InvalidRequest("Over the limit of 64 MiB written in one transaction.")
        self._written_bytes[owner] = size_bytes
        writes[key] = value

    # Listing. A range runs from `start` up to, but not including, `end`.

    async def committed_keys(self, start: str, end: str, limit: int) -> list[str]:
        # A caller hears of a commit before the participants do, and expects to see it here.
        committing = [t for t, w in self.prepared.items() if any(start <= k < end for k in w)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LISTING_WAIT_S):
                while any(t in self.prepared for t in committing):
                    await asyncio.sleep(0.002)
        return await self._stored_keys(start, end, limit)

    async def _stored_keys(self, start: str, end: str, limit: int) -> list[str]:
        await self.journal.settled()
        return [key for key in await self._storage.keys(start, limit) if key < end]

    async def keys(self, work: Work, start: str, end: str, limit: int) -> list[str]:
        """Locks no more of the range than the page covers, if it can tell how much that is."""
        if start >= end:
            return []
        if work.exclusive:
            # Two that list and then create would deadlock, so they take turns.
            await self._lock(work, f"/keys of {start.partition('/')[0]}", True)
        if work.transaction_id not in self.listings.bounds:
            # Or a stream of listers could hold a writer up for ever.
            for key in [key for key in self._held_up if start <= key < end]:
                await self._lock(work, key, False)
        likely = await self._likely_keys(work, start, end, limit)
        if len(likely) == limit:
            page = await self._locked_keys(work, start, likely[-1] + "\x01", limit)
            if len(page) == limit:
                return page
        return await self._locked_keys(work, start, end, limit)

    async def _likely_keys(self, work: Work, start: str, end: str, limit: int) -> list[str]:
        """The page if all that is prepared commits. A caller may have heard that it has."""
        own = self.writes.get(work.transaction_id, {})
        exists = dict(_in_range((*self.prepared.values(), own), start, end))
        deletions = sum(not each for each in exists.values())
        stored = await self._read_keys(work, start, end, limit + deletions)
        return sorted(key for key in {*stored, *exists} if exists.get(key, True))[:limit]

    async def _locked_keys(self, work: Work, start: str, end: str, limit: int) -> list[str]:
        await self._lock(work, lock_of(work.transaction_id), True)
        self.listings.add(work.transaction_id, start, end)
        # From here on, only these writes can add a key to the range or remove one.
        undecided = _in_range((*self.prepared.values(), *self.writes.values()), start, end)
        deletions = sum(not exists for _, exists in undecided)
        stored = set(await self._read_keys(work, start, end, limit + deletions))
        keys = set(stored)
        for key in sorted({key for key, exists in undecided if exists != (key in stored)}):
            if await self._value(work, key, False):
                keys.add(key)
            else:
                keys.discard(key)
        return sorted(keys)[:limit]

    async def _read_keys(self, work: Work, start: str, end: str, limit: int) -> list[str]:
        try:
            keys = await self._stored_keys(start, end, limit)
        except Exception as error:
            raise self._unreadable(work, error) from error
        work.check()
        return keys

    async def pass_listers(self, work: Work, key: str, value: str, *, deletes: bool) -> str:
        """Waits if the write would change another's listing. Returns the key's value by then."""
        owner, passed = work.transaction_id, None
        while bool(value) == deletes and (lister := self.listings.other_lister(owner, key)):
            if lister == passed:
                raise RuntimeError(f"The listing of {lister} has outlived its lock.")
            passed = lister
            self._held_up.append(key)
            try:
                await self._lock(work, lock_of(lister), False)
            finally:
                self._held_up.remove(key)
            value = await self._value(work, key, True)
        return value

    async def _lock(self, work: Work, key: str, exclusive: bool) -> None:
        if not self.locks.try_acquire(work, key, exclusive):
            await self.locks.wait(work, key, exclusive)

    async def _value(self, work: Work, key: str, exclusive: bool) -> str:
        value = self.peek(work, key, exclusive)
        return await self.fetch(work, key, exclusive) if value is None else value

    # Two-phase commit

    async def scan(self) -> Inventory:
        await self._storage.read(())
        applied = list(self.applied)
        await self.journal.settled()
        prepared, uses = list(self.prepared), dict(self._uses)
        return Inventory(self.journal.store_id, self.journal.log, prepared, applied, uses)

    async def bind(self) -> None:
        # A new attachment begins. What an earlier one left may stay in doubt for long (rule 18).
        self.locks.seal()
        await self.journal.flush()

    async def prepare(self, transaction_id: str) -> bool:
        """Lets others pass before the record lands, as theirs land with it or after it."""
        writes = self.writes.pop(transaction_id, None)
        if writes is None:
            self.locks.finish(transaction_id, {})
            return False
        del self._written_bytes[transaction_id]
        keys = self.locks.table.keys[transaction_id]
        reads = [key for key in keys if key not in writes] if len(keys) > len(writes) else []
        self.prepared[transaction_id] = writes
        self._sequence += 1
        record = Prepared(self._sequence, writes, reads)
        if transaction_id in self.listings.bounds:
            record.listed = self.listings.bounds[transaction_id]
        if passed := self.locks.chains.predecessors.get(transaction_id):
            record.uses = self._uses[transaction_id] = [t for t, uses in passed.items() if uses]
        self.journal.next.branches[transaction_id] = _encode(record).decode()
        self.locks.finish(transaction_id, writes)
        await self.journal.flush()
        return True

    async def commit(self, transaction_ids: Sequence[str]) -> dict[str, bool]:
        """Frees the locks before the write lands, as whatever uses its values lands after it."""
        found = dict.fromkeys(self._apply(transaction_ids), True)
        found |= {t: t in self.applied for t in transaction_ids if t not in self._held}
        await self.journal.settled()
        return found

    def _apply(self, transaction_ids: Iterable[str]) -> list[str]:
        """Decisions may come in any order. Returns those applied, with any that they held up."""
        changes, chains = self.journal.next, self.locks.chains
        queue, applied = deque(transaction_ids), []
        while queue:
            transaction_id = queue.popleft()
            if transaction_id not in self.prepared:
                continue
            if not chains.is_first_writer(transaction_id):
                self._held.add(transaction_id)
                continue
            for key, value in self._end(transaction_id).items():
                changes.values[key] = value or None
                self.cache.put(key, value)
            changes.branches[transaction_id] = self.applied[transaction_id] = None
            applied.append(transaction_id)
            keys = self.locks.release(transaction_id, committed=True)
            if self._held:
                queue += self._next_held(keys)
        return applied

    def _end(self, transaction_id: str) -> dict[str, str]:
        self._held.discard(transaction_id)
        self._uses.pop(transaction_id, None)
        self.listings.bounds.pop(transaction_id, None)
        self.journal.flush_soon()
        return self.prepared.pop(transaction_id)

    def _next_held(self, keys: Iterable[str]) -> list[str]:
        return [t for t in self.locks.chains.first_writers(keys) if t in self._held]

    def rollback(self, transaction_id: str) -> None:
        self.writes.pop(transaction_id, None)
        self._written_bytes.pop(transaction_id, None)
        self.listings.bounds.pop(transaction_id, None)
        if transaction_id in self.prepared:
            self._end(transaction_id)
            self.journal.next.ended.append(transaction_id)
        keys = self.locks.release(transaction_id)
        if self._held:
            self._apply(self._next_held(keys))

    def forget(self, transaction_ids: Sequence[str]) -> None:
        for transaction_id in transaction_ids:
            if transaction_id in self.applied:
                del self.applied[transaction_id]
                self.journal.next.ended.append(transaction_id)
                self.journal.flush_soon()

    async def close(self) -> None:
        self.locks.close()
        await self.journal.close()
