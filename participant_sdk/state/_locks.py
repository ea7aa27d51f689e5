"""Shared and exclusive locks, with fair queues. Pure: no clock, no tasks, no I/O.

Waiters are served in order, with three exceptions. An upgrade goes first, since everyone behind it
waits for its shared lock anyway. Readers pass a waiting writer until their group is full. A writer
passes waiters with a later turn, or the oldest transaction would meet each of them in a deadlock.
Readers do not, as those reported to wait for a writer could then be let in with them.
"""

from collections import OrderedDict
from itertools import takewhile


class _Lock:
    __slots__ = ("admitted", "exclusive", "holders", "queue", "writers")

    def __init__(self, owner: str, exclusive: bool) -> None:
        self.holders = {owner: None}
        self.exclusive = exclusive
        # Readers let in since the lock was last free.
        self.admitted = 1
        # Who waits and whether for exclusive access, and how many do.
        self.queue: OrderedDict[str, bool] | None = None
        self.writers = 0


class LockTable:
    def __init__(self, max_group_size: int) -> None:
        self._max_group_size = max_group_size
        self.locks: dict[str, _Lock] = {}
        # By owner: the keys that it holds or waits for.
        self.keys: dict[str, dict[str, None]] = {}
        # Of owners that have had to wait.
        self._turns: dict[str, int] = {}

    def acquire(self, owner: str, key: str, exclusive: bool, turn: int = 0) -> bool:
        """Whether the owner now has the lock. If not, it is queued. Asking again is harmless."""
        self.keys.setdefault(owner, {})[key] = None
        lock = self.locks.get(key)
        if lock is None:
            self.locks[key] = _Lock(owner, exclusive)
            return True
        holds = owner in lock.holders
        if holds and (lock.exclusive or not exclusive):
            return True
        if holds and len(lock.holders) == 1:
            lock.exclusive = True
            return True
        queue = lock.queue = lock.queue or OrderedDict()
        if not (exclusive or lock.exclusive or owner in queue) and self._has_room(lock):
            lock.holders[owner] = None
            lock.admitted += 1
            return True
        self._turns[owner] = turn
        passed: list[str] = []
        if exclusive and not holds and owner not in queue:
            passed += takewhile(
                lambda waiter: self._turns[waiter] > turn and waiter not in lock.holders,
                reversed(queue),
            )
        was_writer = queue.get(owner, False)
        queue[owner] = was_writer or exclusive
        lock.writers += exclusive and not was_writer
        for waiter in reversed(passed):
            queue.move_to_end(waiter)
        if holds:
            queue.move_to_end(owner, last=False)
        return False

    def _has_room(self, lock: _Lock) -> bool:
        if not lock.writers:
            return True
        # A reader that passed an upgrade would make it wait longer, or deadlock with it.
        upgrading = lock.queue and next(iter(lock.queue)) in lock.holders
        return lock.admitted < self._max_group_size and not upgrading

    def release(self, owner: str) -> list[tuple[str, str]]:
        """Frees all that the owner holds or waits for. Returns the (owner, key) pairs granted."""
        granted: list[tuple[str, str]] = []
        self._turns.pop(owner, None)
        for key in self.keys.pop(owner, ()):
            lock = self.locks[key]
            lock.holders.pop(owner, None)
            if lock.queue:
                lock.writers -= lock.queue.pop(owner, False)
                granted += [(waiter, key) for waiter in self._grant(lock, lock.queue)]
            if not lock.holders:
                del self.locks[key]
        return granted

    def _grant(self, lock: _Lock, queue: OrderedDict[str, bool]) -> list[str]:
        if not lock.holders:
            lock.exclusive, lock.admitted = False, 0
        if lock.exclusive or not queue:
            return []
        first, exclusive = next(iter(queue.items()))
        if exclusive and len(lock.holders) == (first in lock.holders):
            del queue[first]
            lock.writers -= 1
            lock.holders[first], lock.exclusive = None, True
            return [first]
        if exclusive and not self._has_room(lock):
            return []
        readers, behind_writer = [], False
        for waiter, exclusive in queue.items():
            behind_writer = behind_writer or exclusive
            if behind_writer and lock.admitted >= self._max_group_size:
                break
            if not exclusive:
                readers.append(waiter)
                lock.admitted += 1
        for reader in readers:
            del queue[reader]
            lock.holders[reader] = None
        return readers

    def blockers(self, owner: str, key: str) -> list[str]:
        """Who must end before a waiting owner can have the lock, whatever else happens.

        Waiters ahead of it are left out, as they wait for the same holders: aborting one of them
        would break no cycle. A reader that only fairness holds back waits for the first writer.
        """
        lock = self.locks[key]
        queue = lock.queue or OrderedDict()
        if lock.exclusive or queue[owner]:
            return [holder for holder in lock.holders if holder != owner]
        return [next(waiter for waiter, exclusive in queue.items() if exclusive)]
