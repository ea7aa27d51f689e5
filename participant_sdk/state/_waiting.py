"""Waiting for locks: wake-ups, the two lock timeouts, and reports for deadlock detection."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk._base.places import position
from participant_sdk.resource import Host, Wait, Work
from participant_sdk.state._chains import Chains
from participant_sdk.state._locks import LockTable

# Most waits are shorter than this, and cost no report.
_REPORT_AFTER_S = 0.004
_MAX_CHECK_S = 0.05
_CHECK_PER_WAIT_S = 0.000005
_CHECK_PER_REPORTED_S = 0.00005
# While a key changes hands, only this many of its line are reported. A deadlock stops the key.
_FRONT = 16
_STOPPED_S = 0.1
_RELAXED_S = 3600.0
_MAX_CALLED_UP = 256


@dataclass(frozen=True)
class LockSettings:
    lock_timeout_s: float
    lock_acquire_timeout_s: float
    max_lock_group_size: int
    early_release: bool


class Locks:
    def __init__(self, settings: LockSettings, host: Host) -> None:
        self._settings = settings
        self._host = host
        self._loop = asyncio.get_running_loop()
        self.table = LockTable(settings.max_lock_group_size)
        self.chains = Chains()
        # When each unprepared owner first asked for a lock, and its turn if it may follow, or 0.
        self._unprepared: dict[str, tuple[float, int]] = {}
        # One-shots that have done their work, with their turns and writes. They move to the chains
        # only once someone is in conflict with them, which most never see.
        self._finished: dict[str, tuple[int, Mapping[str, str]]] = {}
        # By owner and key: when the wait began, and what wakes it.
        self.waits: dict[str, dict[str, tuple[float, asyncio.Event]]] = {}
        # When each key that is waited for last changed hands.
        self._moved_s: dict[str, float] = {}
        # How many that were called up have found the lock free, since the last were called.
        self._in_time = 0
        self._timer: asyncio.TimerHandle | None = None
        self._check_s = 0.0
        self._reported: list[Wait] = []

    def try_acquire(self, work: Work, key: str, exclusive: bool) -> bool:
        """Whether the work may now use the key. Asking again is harmless."""
        owner = work.transaction_id
        if owner not in self._unprepared:
            turn = work.turn if work.may_follow and self._settings.early_release else 0
            self._unprepared[owner] = self._loop.time(), turn
        if (lock := self.table.locks.get(key)) and (exclusive or lock.exclusive):
            for holder in [holder for holder in lock.holders if holder in self._finished]:
                self._release_early(holder)
        order = position(work.turn, work.rank) if lock else 0
        if not self.table.acquire(owner, key, exclusive, order):
            return False
        if key not in self.chains.by_key:
            return True
        predecessors = self.chains.try_pass(owner, self._unprepared[owner][1], key, exclusive)
        if predecessors:
            work.follow(predecessors)
        return predecessors is not None

    async def wait(self, work: Work, key: str, exclusive: bool) -> None:
        """After `try_acquire` has failed."""
        owner, began_s = work.transaction_id, self._loop.time()
        try:
            while True:
                waits = self.waits.setdefault(owner, {})
                _, granted = waits.setdefault(key, (began_s, asyncio.Event()))
                self._check_soon()
                await granted.wait()
                granted.clear()
                work.check()
                if self.try_acquire(work, key, exclusive):
                    return
        finally:
            self._host.metrics.lock_wait_s.observe(self._loop.time() - began_s)

    def finish(self, owner: str, writes: Mapping[str, str]) -> None:
        """The owner has done its work, and asks for no more locks."""
        _, turn = self._unprepared.pop(owner, (0, 0))
        if not turn:
            return
        self._finished[owner] = turn, writes
        if owner in self.chains.predecessors or (
            self.waits and any(self.table.locks[key].queue for key in self.table.keys[owner])
        ):
            self._release_early(owner)

    def _release_early(self, owner: str) -> None:
        turn, writes = self._finished.pop(owner)
        locks = self.table.locks
        keys = {key: locks[key].exclusive for key in self.table.keys[owner]}
        self.chains.add(owner, turn, keys, writes)
        for waiter, key in self.table.release(owner):
            wait = self.waits.get(waiter, {}).get(key)
            was_called_up = wait is not None and wait[1].is_set()
            self._wake([(waiter, key)])
            if was_called_up:
                self._in_time += 1
            else:
                self._call_up(key)

    def _call_up(self, key: str) -> None:
        """Wakes the next in line too, as each may well have finished by the time the next runs.

        A line that moved by one for each turn of the loop would make tiny batches, and never end.
        Those who come too soon wait on, so their number follows how many have come in time.
        """
        count, self._in_time = min(2 * self._in_time + 1, _MAX_CALLED_UP), 0
        for waiter in islice(self.table.locks[key].queue or (), count):
            if wait := self.waits.get(waiter, {}).get(key):
                wait[1].set()

    def seal(self) -> None:
        """Nobody passes those that have finished so far."""
        self._finished.clear()
        self.chains.seal()

    def doom(self, owner: str) -> None:
        """It has aborted, so nobody passes it any more, nor those that used its writes."""
        self._finished.pop(owner, None)
        for user in self.chains.doom(owner):
            message = f"It used the writes of {owner}, which then aborted."
            self._abort(user, AbortReason.CASCADE, message)

    def release(self, owner: str, committed: bool = False) -> Iterable[str]:
        """Returns the keys whose chains it has left."""
        self._unprepared.pop(owner, None)
        self._finished.pop(owner, None)
        if self.waits:
            for _, event in self.waits.pop(owner, {}).values():
                event.set()
        if granted := self.table.release(owner):
            self._wake(granted)
        if not (self.chains.released or self.chains.predecessors):
            return ()
        if not committed:
            self.doom(owner)
        keys = self.chains.remove(owner, committed)
        for key in keys if self.waits else ():
            if lock := self.table.locks.get(key):
                self._wake([(holder, key) for holder in lock.holders])
        return keys

    def _wake(self, waiters: Iterable[tuple[str, str]]) -> None:
        for waiter, key in waiters:
            waits = self.waits.get(waiter)
            if waits is None or key not in waits:
                continue
            waits.pop(key)[1].set()
            self._moved_s[key] = self._loop.time()
            if not waits:
                del self.waits[waiter]
            # Those behind it now wait for someone else, which may close a cycle.
            self._check_soon()

    def _check_soon(self) -> None:
        delay_s = _REPORT_AFTER_S + self._check_cost_s()
        if self._timer is None or self._check_s > self._loop.time() + delay_s:
            self._schedule(delay_s)

    def _check_cost_s(self) -> float:
        return _CHECK_PER_WAIT_S * len(self.waits) + _CHECK_PER_REPORTED_S * len(self._reported)

    def _schedule(self, delay_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._check_s = self._loop.time() + delay_s
        self._timer = self._loop.call_later(delay_s, self._check)

    def _check(self) -> None:
        self._timer = None
        now_s = self._loop.time()
        slack_s = _RELAXED_S if self._host.relaxed else 0.0
        report, has_young = [], False
        contended: dict[str, None] = {}
        far_back = self._far_back(now_s)
        for owner, waits in self.waits.items():
            for key, (began_s, _) in waits.items():
                contended[key] = None
                if now_s - began_s >= self._settings.lock_acquire_timeout_s + slack_s:
                    message = f"Waited {now_s - began_s:.1f} s for {self._name(key)}."
                    self._abort(owner, AbortReason.LOCK_ACQUIRE_TIMEOUT, message)
                elif owner in far_back.get(key, ()):
                    continue
                elif now_s - began_s >= _REPORT_AFTER_S:
                    report.append(self._describe(owner, key))
                else:
                    has_young = True
        for key in contended:
            self._expire_holders(key, now_s - self._settings.lock_timeout_s - slack_s)
        if report != self._reported:
            self._reported = report
            self._host.report_waits(report)
        if has_young:
            self._check_soon()
        elif self.waits:
            self._schedule(_MAX_CHECK_S + self._check_cost_s())

    def _far_back(self, now_s: float) -> dict[str, set[str]]:
        """By key: the waiters behind the front of a line that moves."""
        self._moved_s = {key: s for key, s in self._moved_s.items() if now_s - s < _STOPPED_S}
        return {
            key: set(islice(lock.queue, _FRONT, None))
            for key in self._moved_s
            if (lock := self.table.locks.get(key)) and lock.queue
        }

    def _describe(self, owner: str, key: str) -> Wait:
        lock = self.table.locks[key]
        if lock.queue and owner in lock.queue:
            return Wait(owner, self.table.blockers(owner, key), key, owner in lock.holders)
        return Wait(owner, self.chains.blockers(key, lock.exclusive), key)

    def _expire_holders(self, key: str, cutoff_s: float) -> None:
        lock = self.table.locks[key]
        for holder in lock.holders:
            began_s, _ = self._unprepared.get(holder, (cutoff_s + 1, 0))
            # One that waits for the key's chain is only the first in line.
            if key in self.waits.get(holder, ()) and holder not in (lock.queue or ()):
                continue
            # A holder whose own upgrade is the only waiter blocks nobody.
            if began_s <= cutoff_s and any(waiter != holder for waiter in lock.queue or ()):
                message = (
                    f"Held {self._name(key)} past the lock_timeout of "
                    f"{self._settings.lock_timeout_s:g} s, while another transaction waited."
                )
                self._abort(holder, AbortReason.LOCK_TIMEOUT, message)

    def _name(self, key: str) -> str:
        return f"{key!r} at {self._host.name}"

    def _abort(self, owner: str, reason: AbortReason, message: str) -> None:
        self._host.abort(owner, TransactionAborted(reason, message))

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for waits in self.waits.values():
            for _, event in waits.values():
                event.set()
