"""Moves sagas on: starts each attempt, takes in its end, and keeps back-offs, waits and deadlines.

All that a saga waits for follows from what the log holds of it, so `proceed` is safe at any time.
Any number of sagas may be due at once, so none is changed while the log's next write is full.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.settings import FIRST_SAGA_RETRY_S, SAGA_LANE_POLL_S
from coordinator.core.sagas.attempt import Attempt
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.replays import Replay, Replays
from coordinator.core.sagas.reports import Reports
from coordinator.core.sagas.saga import DEFAULT_TIMEOUT_MS, Saga
from coordinator.core.sagas.spans import trace_of
from coordinator.core.sagas.step import FUNCTION, Error, Step
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.timers import Timers
from coordinator.core.sagas.vetting import learn, newest_for
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.one_shots import OneShots
from coordinator.core.transactions.transaction import OneShot
from txcoord.process.backoff import Backoff
from txcoord.wire.failures import Failure, Refused, fail, reason_name, reasons


@dataclass
class Runner(TransactionPart):
    one_shots: OneShots
    timers: Timers
    table: Table
    lanes: Lanes
    replays: Replays
    reports: Reports
    # What is under way, for each saga that has any.
    attempts: dict[Saga, dict[Step, Attempt | Replay]] = field(default_factory=dict)
    # Sagas that are durable, and new to this runner.
    to_begin: deque[Saga] = field(default_factory=deque)
    # Attempts whose end has yet to be taken in.
    _ended: deque[Attempt | Replay] = field(default_factory=deque)
    # Changes that wait until the saga's attempts are over.
    _interruptions: dict[Saga, list[Callable[[], None]]] = field(default_factory=dict)
    # Of each step's last failed attempt, so that a retry wins its next deadlock.
    _ages: dict[tuple[str, int], int] = field(default_factory=dict)
    _newly_stuck: Counter[str] = field(default_factory=Counter)

    def flush(self) -> None:
        """Runs after each event, and not inside it, where the core may be halfway through."""
        while self._ended or self.to_begin or self.lanes.to_recheck:
            while self._ended:
                self.effects.in_turn(partial(self._take_in, self._ended.popleft()))
            while self.to_begin:
                self._go_on(self.to_begin.popleft())
            for saga in self.lanes.take_unparked():
                self.retry(saga)
            # Decisions go first, so that a step does not wait on locks that they free.
            self.confirmations.flush()
            for saga_id, index in self.lanes.take_ready():
                saga = self.table.unfinished[saga_id]
                step = saga.function if saga.function and index == FUNCTION else saga.steps[index]
                if step is saga.function or not self.table.is_paused(saga):
                    self._start(saga, step)

    # Waiting

    def changed(self, saga: Saga) -> None:
        """Saves a change that no commit carries, and goes on once that is durable."""
        self._stop_waiting(saga)
        self._save(saga)
        then = self._finish if saga.is_finished and saga not in self.attempts else self.proceed
        self.effects.after_write(partial(then, saga))

    def _save(self, saga: Saga) -> None:
        if not self.table.is_paused(saga):
            saga.settle(self.clock.elapsed_ms, is_at_rest=saga not in self.attempts)
        self.table.save(saga)

    def _go_on(self, saga: Saga) -> None:
        if not saga.is_finished:
            self.proceed(saga)
        elif saga.is_enqueued:
            self._finish(saga)
        elif saga not in self.attempts:
            # A signal may have ended it, in a write that is still to come.
            self.effects.after_write(partial(self._finish, saga))

    def retry(self, saga: Saga) -> None:
        for step in saga.due:
            step.due_ms = 0
        self.proceed(saga)

    def proceed(self, saga: Saga) -> None:
        """Ends whatever wait the saga is in, and sets it on the way to its next attempts."""
        self._stop_waiting(saga)
        # In turn even if the write has room, or a timeout would pass a signal that came before it.
        self.effects.in_turn(partial(self._set_off, saga))

    def _set_off(self, saga: Saga) -> None:
        # It may have had another turn while it waited for this one.
        self._stop_waiting(saga)
        if saga.is_finished:
            return
        if self.table.is_paused(saga):
            self._look_ahead(saga)
            return
        if saga.order_key and self.table.first_in_line(saga.order_key) is not saga:
            return
        # A commit that it must see is still being written, and the end of that brings it back.
        if not self.transactions.open.keys().isdisjoint(saga.unseen):
            return
        now_ms, running = self.clock.elapsed_ms, self.attempts.get(saga, ())
        if running:
            is_halting = saga in self._interruptions or saga.fatal_step or saga.is_overdue(now_ms)
            # The next group waits until every attempt of this one has been taken in.
            if is_halting or any(step not in saga.due for step in running):
                return
        elif saga.is_overdue(now_ms):
            timeout_s = (saga.timeout_ms or DEFAULT_TIMEOUT_MS) / 1000
            message = f"The saga did not complete in {timeout_s:g} s. {self.reports.obstacle(saga)}"
            saga.turn_back(Error(saga.index, "SAGA_TIMEOUT", message.strip()))
            self.changed(saga)
            return
        elif saga.settle(now_ms, is_at_rest=True):
            self.changed(saga)
            return
        self._wait(saga, [step for step in saga.due if step not in running], now_ms)

    def _look_ahead(self, saga: Saga) -> None:
        """An operator can mark a paused saga's step as done only once its function has named it."""
        function, now_ms = saga.function, self.clock.elapsed_ms
        if function is None or function not in saga.due or saga in self.attempts:
            return
        if function.due_ms > now_ms:
            self._wake_in(saga, function.due_ms - now_ms)
        elif function.participant in self.participants.records:
            self.lanes.enter(saga, function, self.table.kept[saga.id].size_bytes)

    def _wait(self, saga: Saga, steps: list[Step], now_ms: int) -> None:
        again, wake_ms, is_queued = partial(self.proceed, saga), math.inf, False
        for step in steps:
            if step.wait is not None:
                wake_ms = step.wait.ends_ms or math.inf
            elif step.due_ms > now_ms:
                wake_ms = min(wake_ms, step.due_ms)
                if step.parked:
                    self.lanes.park(saga, step)
            elif step.participant not in self.participants.records:
                message = self.lanes.absence(step.participant)
                self._park(saga, step, fail(reasons.REASON_UNKNOWN_PARTICIPANT, message))
                return
            else:
                is_queued = True
                if step is saga.function or not self._hold_until_visible(saga, again):
                    self.lanes.enter(saga, step, self.table.kept[saga.id].size_bytes)
        if saga not in self.attempts and self._waits_long(saga, steps):
            self.table.unfinished.pack(saga)
        else:
            self.table.unfinished.put(saga)
        if saga.can_turn_back and saga.stopped_ms is None:
            wake_ms = min(wake_ms, saga.deadline_ms)
        if wake_ms < math.inf:
            self._wake_in(saga, wake_ms - now_ms)
        elif is_queued and not saga.stuck:
            self._watch(saga)

    def _waits_long(self, saga: Saga, steps: list[Step]) -> bool:
        # To encode a large saga at every step would cost more than it saves.
        is_small = self.table.kept[saga.id].pieces is None
        return any(s.wait or (is_small and self.lanes.has_backlog(s.participant)) for s in steps)

    def _wake_in(self, saga: Saga, delay_ms: float) -> None:
        # By id, or the timer would keep a packed saga in memory.
        self.timers.set(saga.id, delay_ms / 1000, partial(self._wake, saga.id))

    def _wake(self, saga_id: str) -> None:
        self.proceed(self.table.unfinished[saga_id])

    def _hold_until_visible(self, saga: Saga, then: Callable[[], None]) -> bool:
        hold = self.confirmations.hold_until_visible
        return any(hold(unseen, saga, then, bounded=False) for unseen in saga.unseen)

    def _is_unseen(self, transaction_id: str) -> bool:
        if confirmation := self.confirmations.pending.get(transaction_id):
            return not confirmation.is_visible
        return transaction_id in self.transactions.open

    def _stop_waiting(self, saga: Saga) -> None:
        self.timers.cancel(saga.id)
        self.lanes.leave(saga)

    def _watch(self, saga: Saga) -> None:
        """For one with no deadline. It waits as long as the attempts that would make it stuck."""
        wait_s = self.settings.transaction_timeout_s * self.settings.confirmation_retry_limit
        self.timers.set(saga.id, wait_s, partial(self._on_watch_over, saga.id))

    def _on_watch_over(self, saga_id: str) -> None:
        saga = self.table.unfinished[saga_id]
        if saga.is_finished:
            return
        # A backlog that is being worked off is no trouble.
        if self.lanes.has(saga) and not self.lanes.absence(saga.step.participant):
            self._watch(saga)
        elif self.effects.is_write_full:
            self.timers.set(saga_id, SAGA_LANE_POLL_S, partial(self._on_watch_over, saga_id))
        elif saga not in self.attempts:
            self._mark_stuck(saga)
            self.table.save(saga)

    def _mark_stuck(self, saga: Saga) -> None:
        saga.stuck = True
        self._note_trouble(saga.step)

    def _note_trouble(self, step: Step) -> None:
        # One line a second, however many sagas an outage stops.
        if not self._newly_stuck:
            self.timers.set("report stuck sagas", 1.0, self._report_stuck)
        self._newly_stuck[step.participant] += 1

    def _report_stuck(self) -> None:
        for name, number in self._newly_stuck.items():
            event = "sagas or enqueued calls are stuck; see txcoord sagas"
            self.effects.notice("warning", event, participant=name, count=number)
        self._newly_stuck.clear()

    def _finish(self, saga: Saga) -> None:
        """Its end is durable."""
        if saga.id not in self.table.unfinished:
            return
        self._stop_waiting(saga)
        if saga.order_key and saga.unseen:
            if self._hold_until_visible(saga, partial(self.to_begin.append, saga)):
                return
            saga.unseen = []
            self.table.save(saga)
        self.table.remove(saga)
        for step in saga.steps if self._ages else ():
            self._ages.pop((saga.id, step.index), None)
        if saga.is_enqueued and saga.is_compensating:
            self.stats.calls_discarded += 1
        elif saga.is_enqueued:
            self.stats.calls_delivered += 1
        elif saga.is_compensating:
            self.stats.sagas_compensated += 1
        else:
            self.stats.sagas_completed += 1
        if saga.traceparent and (trace := trace_of(saga, self.clock)):
            self.stats.traces.append(trace)
        self.reports.tell_waiters(saga)
        if following := self.table.first_in_line(saga.order_key):
            self.proceed(following)

    # Attempts

    def _start(self, saga: Saga, step: Step) -> None:
        participant = self.participants.records[step.participant]
        is_function = step is saga.function
        # Replicas take turns at a function, so that one with other code does not hold it up.
        attachment = participant.pick([step.method]) if is_function else None
        try:
            if step.as_declared:
                attachment = newest_for(participant, step)
            if attachment is not None:
                learn(step, attachment)
        except Refused as refusal:
            self._park(saga, step, refusal.failure)
            return
        running = self.attempts.setdefault(saga, {})
        self.lanes.count_running(step.participant, 1)
        if is_function and attachment is not None:
            running[step] = replay = Replay(saga, step, attachment, self._ended.append)
            self.replays.send(replay)
            return
        saga.unseen = list(filter(self._is_unseen, saga.unseen))
        age = self._ages.pop((saga.id, step.index), 0)
        running[step] = attempt = Attempt(saga, step, self.table, age, self._on_end)
        # The saga advances in the commit record itself, so the step needs no operation id.
        one_shot = OneShot([attempt.call], hooks=(attempt,))
        size_bytes = attempt.call.ByteSize() + attempt.context.ByteSize()
        try:
            self.one_shots.run_own(one_shot, attempt.options, saga.identity, size_bytes)
        except Refused as refusal:
            attempt.on_end(refusal.failure)

    def _park(self, saga: Saga, step: Step, failure: Failure) -> None:
        if self.effects.is_write_full:
            self.proceed(saga)
            return
        if not step.parked:
            self._note_trouble(step)
        error = Error(saga.index_of(step), reason_name(failure.reason), failure.message)
        saga.hinder(step, error, self.clock.elapsed_ms, parks=True)
        self._back_off(saga, step, False)
        self.changed(saga)

    def _on_end(self, attempt: Attempt) -> None:
        """Like any caller, it waits a while for its writes to show."""
        queue = partial(self._ended.append, attempt)
        if not self.confirmations.hold_until_visible(attempt.transaction_id, attempt, queue):
            queue()

    def _take_in(self, attempt: Attempt | Replay) -> None:
        saga, step = attempt.saga, attempt.step
        running, was_parked = self.attempts[saga], step.parked
        del running[step]
        if not running:
            del self.attempts[saga]
        self.lanes.count_running(step.participant, -1)
        interruptions = [] if running else self._interruptions.pop(saga, [])
        if isinstance(attempt, Replay):
            self._on_replayed(attempt)
        elif (failure := attempt.failure) is None:
            if attempt.is_last and not running:
                self._finish(saga)
            else:
                self._go_on(saga)
        elif failure.reason == reasons.REASON_CASCADE and not (
            failure.external or attempt.options.age
        ):
            # Another transaction's failure. Unless it repeats, it earns no back-off.
            self._ages[saga.id, step.index] = failure.age
            self.proceed(saga)
        else:
            parks = attempt.met_other_code(failure)
            saga.fail(step, failure, self.clock.elapsed_ms, attempt.was_uncertain, parks)
            if step.error is None:
                self._ages[saga.id, step.index] = failure.age
                self._back_off(saga, step, failure.external)
            self.changed(saga)
        if step.parked and not was_parked:
            self._note_trouble(step)
        for interruption in interruptions:
            interruption()

    def _on_replayed(self, replay: Replay) -> None:
        saga = replay.saga
        if replay.is_ending and self.table.is_paused(saga):
            # The lost end of the log may have ended it in another way.
            return
        for step in self.replays.take_in(replay):
            self._back_off(saga, step, step is saga.function)
        if saga.is_finished or saga.is_compensating:
            self.changed(saga)
            return
        self._save(saga)
        # The step need not wait: writes are ordered, so nothing of it can last unless this does.
        self.proceed(saga)

    def _back_off(self, saga: Saga, step: Step, is_unknown: bool) -> None:
        backoff = Backoff(FIRST_SAGA_RETRY_S, self.settings.confirmation_retry_delay_s)
        delay_s = backoff.delay_s(step.failures - 1, self.random)
        step.due_ms = self.clock.elapsed_ms + math.ceil(delay_s * 1000)
        if (
            not (saga.stuck or step.parked)
            and step.failures >= self.settings.confirmation_retry_limit
            and (is_unknown or not saga.can_turn_back)
        ):
            self._mark_stuck(saga)

    def interrupt(self, saga: Saga, then: Callable[[], None]) -> None:
        """Continues once no attempt is under way. Those that are not yet decided are aborted."""
        if saga not in self.attempts:
            then()
            return
        self._stop_waiting(saga)
        self._interruptions.setdefault(saga, []).append(then)
        message = "It was interrupted to change the saga."
        for attempt in self.attempts[saga].values():
            if isinstance(attempt, Replay):
                self.replays.end(attempt, message)
            elif transaction := self.transactions.open.get(attempt.transaction_id):
                self.transactions.abort(transaction, fail(reasons.REASON_INTERRUPTED, message))
