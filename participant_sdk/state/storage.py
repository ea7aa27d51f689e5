"""The contract between a StateStore and the place that keeps its data, and its one writer."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from participant_sdk.resource import Host, LogMark

__all__ = ["Changes", "StateStorage", "Stored"]
# A write that no caller waits for rides along with the next prepare, or goes after this long.
_LAZY_S = 0.02
_MAX_KEYS_PER_READ = 256


@dataclass(frozen=True)
class Stored:
    """All that a store loads at start. It does not grow with the number of keys."""

    store_id: str
    position: int
    log: LogMark
    # By transaction id: the record of a prepared branch, or None for one that was applied.
    branches: Mapping[str, str | None]


@dataclass
class Changes:
    """One atomic write. Records and values are opaque text."""

    position: int = 0
    log: LogMark = field(default_factory=LogMark)
    # Set first. As in `Stored.branches`.
    branches: dict[str, str | None] = field(default_factory=dict)
    # Then removed.
    ended: list[str] = field(default_factory=list)
    # By key. None deletes.
    values: dict[str, str | None] = field(default_factory=dict)


class StateStorage(Protocol):
    """One `write` at a time, with reads beside it.

    Any call may raise, and ResourceUnusable is final. A write that raises may have landed, or may
    land later, but never after a later `open` has read the store.
    """

    async def open(self, new_store_id: str) -> Stored:
        """Becomes the one owner: refuses if there is another, or fences it so that all its calls
        raise ResourceUnusable. An empty store takes `new_store_id`.

        Leaves the position alone, or restarts would carry an older copy past its quarantine.
        """

    async def write(self, changes: Changes) -> None:
        """Makes all of it durable, or none."""

    async def read(self, keys: Sequence[str]) -> Mapping[str, str]:
        """The values of the keys that exist. With no keys, it only checks ownership."""

    async def keys(self, start: str, limit: int) -> Sequence[str]:
        """The first keys from `start` on, inclusive, in the order of their UTF-8 bytes."""

    async def close(self) -> None:
        """Never fails, also when `open` did. The storage can be opened again."""


class Journal:
    """Groups writes and reads. Writes land in order. After one fails, all do until it reopens."""

    def __init__(self, storage: StateStorage, stored: Stored, host: Host) -> None:
        self._storage = storage
        self._host = host
        self._loop = asyncio.get_running_loop()
        # Each write counts itself and stores the host's mark (rule 15).
        self.position = stored.position
        self.log = stored.log
        self.store_id = stored.store_id
        # Add to this, then call `flush` or `flush_soon`.
        self.next = Changes()
        self._writing = Changes()
        self._next_waiters: list[asyncio.Future[None]] = []
        self._waiters: list[asyncio.Future[None]] | None = None
        self._is_dirty = False
        self._due = asyncio.Event()
        self._lazy: asyncio.TimerHandle | None = None
        self._reads: dict[str, list[asyncio.Future[str]]] = {}
        self._reads_due = asyncio.Event()
        self._error: Exception | None = None
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]

    def flush(self) -> asyncio.Future[None]:
        """Done when all that was added is durable."""
        self._is_dirty = True
        self._due.set()
        return self.settled()

    def flush_soon(self) -> None:
        self._is_dirty = True
        if self._lazy is None:
            self._lazy = self._loop.call_later(_LAZY_S, self._due.set)

    def settled(self) -> asyncio.Future[None]:
        """Like `flush`, but hurries nothing and writes nothing of its own."""
        future: asyncio.Future[None] = self._loop.create_future()
        if self._error is not None:
            future.set_exception(self._error)
        elif self._is_dirty:
            self._next_waiters.append(future)
        elif self._waiters is not None:
            self._waiters.append(future)
        else:
            future.set_result(None)
        return future

    async def _write(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            if self._lazy is not None:
                self._lazy.cancel()
                self._lazy = None
            changes = self._writing = self.next
            self.next, self._is_dirty = Changes(), False
            self._waiters, self._next_waiters = self._next_waiters, []
            changes.position = self.position + 1
            changes.log = self._host.log if self._host.log.log_id else self.log
            began_s = time.perf_counter()
            try:
                await self._storage.write(changes)
            except Exception as error:
                self._break(error)
                self._host.restart(error)
                return
            self._host.metrics.storage_s.observe(time.perf_counter() - began_s)
            self.position, self.log = changes.position, changes.log
            waiters, self._waiters, self._writing = self._waiters, None, Changes()
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    def load(self, key: str) -> asyncio.Future[str]:
        """The committed value, or "" if there is none. The caller holds the key's lock."""
        future: asyncio.Future[str] = self._loop.create_future()
        if self._error is not None:
            future.set_exception(self._error)
        elif key in self.next.values:
            future.set_result(self.next.values[key] or "")
        elif key in self._writing.values:
            future.set_result(self._writing.values[key] or "")
        else:
            self._reads.setdefault(key, []).append(future)
            self._reads_due.set()
        return future

    async def _read(self) -> None:
        while True:
            await self._reads_due.wait()
            self._reads_due.clear()
            reads, self._reads = list(self._reads.items()), {}
            try:
                for start in range(0, len(reads), _MAX_KEYS_PER_READ):
                    await self._answer(dict(reads[start : start + _MAX_KEYS_PER_READ]))
            except BaseException as error:
                failure = error if isinstance(error, Exception) else _closed()
                _fail([future for _, futures in reads for future in futures], failure)
                if failure is not error:
                    raise
                self._host.restart(failure)

    async def _answer(self, reads: Mapping[str, list[asyncio.Future[str]]]) -> None:
        values = await self._storage.read(list(reads))
        for key, futures in reads.items():
            for future in futures:
                if not future.done():
                    future.set_result(values.get(key, ""))

    def _break(self, error: Exception) -> None:
        self._error = self._error or error
        _fail([*(self._waiters or ()), *self._next_waiters], error)
        _fail([future for futures in self._reads.values() for future in futures], error)

    async def close(self) -> None:
        """Gives what is queued a moment to land. Nothing is lost if it does not."""
        try:
            if self._error is None and (self._is_dirty or self._waiters is not None):
                await asyncio.wait_for(self.flush(), 1)
        except Exception:
            pass
        finally:
            self._break(_closed())
            if self._lazy is not None:
                self._lazy.cancel()
            for task in self._tasks:
                task.cancel()
        await asyncio.wait(self._tasks)


def _closed() -> Exception:
    return RuntimeError("The state store was closed.")


def _fail(futures: list[asyncio.Future[Any]], error: Exception) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error)
