"""Moves sagas on: starts each attempt, takes in its end, and keeps back-offs and deadlines."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.settings import FIRST_SAGA_RETRY_S
from coordinator.core.sagas.attempt import Attempt
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.reports import Reports
from coordinator.core.sagas.saga import Error, Saga
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.timers import Timers
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.one_shots import OneShots
from coordinator.core.transactions.transaction import OneShot
from txcoord.process.backoff import Backoff
from txcoord.wire.failures import Failure, Refused, fail, reasons


@dataclass
class Runner(TransactionPart):
    one_shots: OneShots
    timers: Timers
    table: Table
    lanes: Lanes
    reports: Reports
    attempts: dict[Saga, Attempt] = field(default_factory=dict)
    # Attempts whose end has yet to be taken in.
    _ended: deque[Attempt] = field(default_factory=deque)
    # Of each saga's last failed attempt, so that a retry wins its next deadlock.
    _ages: dict[Saga, int] = field(default_factory=dict)
    _newly_stuck: Counter[str] = field(default_factory=Counter)

    def flush(self) -> None:
        """Runs after each event, and not inside it, where the core may be halfway through."""
        while self._ended or self.lanes.to_recheck:
            while self._ended:
                self._take_in(self._ended.popleft())
            for saga in self.lanes.take_ready():
                self.timers.cancel(saga)
                if not self.table.is_paused(saga):
                    self._start(saga)

    # Waiting

    def proceed(self, saga: Saga, delay_s: float = 0.0) -> None:
        """Ends whatever wait the saga is in, and sets it on the way to its next attempt."""
        if saga in self.attempts or saga.is_finished:
            return
        self._stop_waiting(saga)
        if self.table.is_paused(saga):
            return
        left_s = (saga.deadline_ms - self.clock.elapsed_ms) / 1000
        can_turn_back = saga.can_turn_back
        if can_turn_back and left_s <= 0:
            message = f"The saga did not complete in {saga.timeout_ms / 1000:g} s."
            message = f"{message} {self.reports.obstacle(saga)}".strip()
            saga.turn_back(Error(saga.index, "SAGA_TIMEOUT", message))
            self.changed(saga)
            return
        again = partial(self.proceed, saga)
        if delay_s:
            self.timers.set(saga, min(delay_s, left_s) if can_turn_back else delay_s, again)
            return
        last_id = saga.last_transaction_id
        if not self.confirmations.hold_until_visible(last_id, saga, again, bounded=False):
            self.lanes.enter(saga, self.table.sizes_bytes[saga.id])
        if can_turn_back:
            self.timers.set(saga, left_s, again)
        elif not saga.stuck:
            # As long as the attempts that would have made it stuck.
            wait_s = self.settings.transaction_timeout_s * self.settings.confirmation_retry_limit
            self.timers.set(saga, wait_s, partial(self._waited_long, saga))

    def changed(self, saga: Saga, delay_s: float = 0.0) -> None:
        """Saves a change that no commit carries. Writes are ordered, so only the end must wait."""
        self.table.save(saga)
        if saga.is_finished:
            self._stop_waiting(saga)
            self.effects.after_write(partial(self._finish, saga))
        else:
            self.proceed(saga, delay_s)

    def _stop_waiting(self, saga: Saga) -> None:
        self.timers.cancel(saga)
        self.lanes.leave(saga)

    def _waited_long(self, saga: Saga) -> None:
        self._mark_stuck(saga)
        self.table.save(saga)

    def _mark_stuck(self, saga: Saga) -> None:
        saga.stuck = True
        # One line a second, however many sagas an outage stops.
        if not self._newly_stuck:
            self.timers.set("report stuck sagas", 1.0, self._report_stuck)
        self._newly_stuck[saga.step.participant] += 1

    def _report_stuck(self) -> None:
        for name, number in self._newly_stuck.items():
            event = "sagas are stuck; see txcoord sagas"
            self.effects.notice("warning", event, participant=name, count=number)
        self._newly_stuck.clear()

    def _finish(self, saga: Saga) -> None:
        self.table.remove(saga)
        self._ages.pop(saga, None)
        if saga.is_compensating:
            self.stats.sagas_compensated += 1
        else:
            self.stats.sagas_completed += 1
        self.reports.tell_waiters(saga)

    # Attempts

    def _start(self, saga: Saga) -> None:
        attempt = Attempt(saga, self.table, self._ages.pop(saga, 0), self._on_end)
        self.attempts[saga] = attempt
        self.lanes.count_running(attempt.call.participant, 1)
        # No client's request has this fingerprint, so none can pass for the step.
        one_shot = OneShot([attempt.call], attempt.operation_id, "saga", hooks=(attempt,))
        size_bytes = attempt.call.ByteSize() + attempt.step.ByteSize()
        try:
            self.one_shots.run_own(one_shot, attempt.options, saga.identity, size_bytes)
        except Refused as refusal:
            attempt.on_end(refusal.failure)

    def _on_end(self, attempt: Attempt) -> None:
        """Like any caller, it waits a while for its writes to show."""
        queue = partial(self._ended.append, attempt)
        if not self.confirmations.hold_until_visible(attempt.transaction_id, attempt, queue):
            queue()

    def _take_in(self, attempt: Attempt) -> None:
        saga, failure = attempt.saga, attempt.failure
        del self.attempts[saga]
        self.lanes.count_running(attempt.call.participant, -1)
        if failure is None and saga.is_finished:
            self._finish(saga)
        elif failure is None:
            self.proceed(saga)
        elif failure.reason == reasons.REASON_CASCADE and not (
            failure.external or attempt.options.age
        ):
            # Another transaction's failure. Unless it repeats, it earns no back-off.
            self._ages[saga] = failure.age
            self.proceed(saga)
        else:
            self._on_failure(attempt, failure)
        for interruption in attempt.interruptions:
            interruption()

    def _on_failure(self, attempt: Attempt, failure: Failure) -> None:
        saga = attempt.saga
        saga.fail(failure, self.clock.elapsed_ms, attempt.was_uncertain)
        delay_s = 0.0
        if saga.failures:
            self._ages[saga] = failure.age
            backoff = Backoff(FIRST_SAGA_RETRY_S, self.settings.confirmation_retry_delay_s)
            delay_s = backoff.delay_s(saga.failures - 1, self.random)
            if (
                not saga.stuck
                and saga.failures >= self.settings.confirmation_retry_limit
                and (failure.external or not saga.can_turn_back)
            ):
                self._mark_stuck(saga)
        self.changed(saga, delay_s)

    def interrupt(self, saga: Saga, then: Callable[[], None]) -> None:
        """Continues once no attempt is under way. One that is not yet decided is aborted."""
        attempt = self.attempts.get(saga)
        if attempt is None:
            then()
            return
        attempt.interruptions.append(then)
        if transaction := self.transactions.open.get(attempt.transaction_id):
            failure = fail(reasons.REASON_INTERRUPTED, "An operator stepped in.")
            self.transactions.abort(transaction, failure)
