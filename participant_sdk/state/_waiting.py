"""Waiting for locks: wake-ups, the two lock timeouts, and reports for deadlock detection."""

import asyncio
from dataclasses import dataclass

from participant_sdk._errors import AbortReason, TransactionAborted
from participant_sdk.resource import Host, Wait, Work
from participant_sdk.state._locks import LockTable

# Most waits are shorter than this, and cost no report.
_REPORT_AFTER_S = 0.004
_MAX_CHECK_S = 0.05
_CHECK_PER_WAIT_S = 0.00005
_RELAXED_S = 3600.0


@dataclass(frozen=True)
class LockSettings:
    lock_timeout_s: float
    lock_acquire_timeout_s: float
    max_lock_group_size: int


class Locks:
    def __init__(self, settings: LockSettings, host: Host) -> None:
        self._settings = settings
        self._host = host
        self._loop = asyncio.get_running_loop()
        self.table = LockTable(settings.max_lock_group_size)
        # When each unprepared owner first asked for a lock.
        self.unprepared_s: dict[str, float] = {}
        # By owner and key: when the wait began, and what wakes it.
        self.waits: dict[str, dict[str, tuple[float, asyncio.Event]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._check_s = 0.0
        self._reported: list[Wait] = []

    def try_acquire(self, owner: str, key: str, exclusive: bool) -> bool:
        if owner not in self.unprepared_s:
            self.unprepared_s[owner] = self._loop.time()
        return self.table.acquire(owner, key, exclusive)

    async def wait(self, work: Work, key: str, exclusive: bool) -> None:
        """After `try_acquire` has failed."""
        owner, began_s = work.transaction_id, self._loop.time()
        try:
            while True:
                waits = self.waits.setdefault(owner, {})
                _, granted = waits.setdefault(key, (began_s, asyncio.Event()))
                self._check_soon()
                await granted.wait()
                work.check()
                if self.table.acquire(owner, key, exclusive):
                    return
        finally:
            self._host.metrics.lock_wait_s.observe(self._loop.time() - began_s)

    def release(self, owner: str) -> None:
        self.unprepared_s.pop(owner, None)
        if self.waits:
            for _, event in self.waits.pop(owner, {}).values():
                event.set()
        for waiter, key in self.table.release(owner):
            waits = self.waits[waiter]
            waits.pop(key)[1].set()
            if not waits:
                del self.waits[waiter]
            # Those behind it now wait for someone else, which may close a cycle.
            self._check_soon()

    def _check_soon(self) -> None:
        delay_s = _REPORT_AFTER_S + _CHECK_PER_WAIT_S * len(self.waits)
        if self._timer is None or self._check_s > self._loop.time() + delay_s:
            self._schedule(delay_s)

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
        for owner, waits in self.waits.items():
            for key, (began_s, _) in waits.items():
                contended[key] = None
                if now_s - began_s >= self._settings.lock_acquire_timeout_s + slack_s:
                    message = f"Waited {now_s - began_s:.1f} s for {self._name(key)}."
                    self._abort(owner, AbortReason.LOCK_ACQUIRE_TIMEOUT, message)
                elif now_s - began_s >= _REPORT_AFTER_S:
                    upgrade = owner in self.table.locks[key].holders
                    report.append(Wait(owner, self.table.blockers(owner, key), key, upgrade))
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
            self._schedule(_MAX_CHECK_S + _CHECK_PER_WAIT_S * len(self.waits))

    def _expire_holders(self, key: str, cutoff_s: float) -> None:
        lock = self.table.locks[key]
        for holder in lock.holders:
            # A holder whose own upgrade is the only waiter blocks nobody.
            if self.unprepared_s.get(holder, cutoff_s + 1) <= cutoff_s and any(
                waiter != holder for waiter in lock.queue or ()
            ):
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
