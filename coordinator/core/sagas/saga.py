"""One saga as the log holds it, and the rules for what it does next.

Its steps form groups, most of them of one step. It works on one group at a time. Past the last one
it has completed, or else it has a function, which is asked for more.
"""

import hashlib

from msgspec import Struct

from coordinator.core.base.settings import MAX_UNDO_RESULT_BYTES
from coordinator.core.sagas.step import Error, Event, Signal, Step, Wait
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Failure, is_not_undone, reason_name, reasons

DEFAULT_TIMEOUT_MS = round(limits.DEFAULT_SAGA_TIMEOUT_S * 1000)


class Saga(Struct, array_like=True, omit_defaults=True, eq=False, weakref=True):
    """It is stored by position, so add fields only at the end. Times are the log's elapsed time."""

    id: str
    steps: list[Step]
    started_ms: int = 0
    # `History.gaps` when it was started or resumed. Any other count pauses it.
    gaps: int = 0
    # Of the token that started it. Its steps run as that identity.
    identity: str = ""
    # Commits whose writes its next step must see.
    unseen: list[str] = []
    # Above 0 for an enqueued call. It rises in commit order.
    sequence: int = 0
    # Scoped to its identity.
    order_key: str = ""
    # How many steps are behind it.
    settled: int = 0
    operation_id: str = ""
    fingerprint: str = ""
    deadline_ms: int = 0
    # 0 for the default, which does not count waits.
    timeout_ms: int = 0
    function: Step | None = None
    # Set when it turns back, along with the step to compensate next, which is -1 at the end.
    cause: Error | None = None
    undoing: int = -1
    # A step that cannot be undone has happened.
    is_bound: bool = False
    stuck: bool = False
    # Since when its deadline has stood still.
    stopped_ms: int | None = None
    signals: list[Signal] = []
    traceparent: str = ""
    tracestate: str = ""

    # What comes next

    @property
    def is_enqueued(self) -> bool:
        return self.sequence > 0

    @property
    def is_compensating(self) -> bool:
        return self.cause is not None

    @property
    def is_finished(self) -> bool:
        if self.cause is not None:
            return self.undoing < 0
        if self.function is not None:
            return self.function.result_json is not None
        return self.settled == len(self.steps)

    @property
    def group(self) -> list[Step]:
        steps, end = self.steps, self.settled + 1
        while end < len(steps) and steps[end].with_previous:
            end += 1
        return steps[self.settled : end]

    @property
    def due(self) -> list[Step]:
        """The steps to make or to undo now, or else its function."""
        if self.cause is not None:
            return [self.steps[self.undoing]] if self.undoing >= 0 else []
        if self.settled < len(self.steps):
            return [s for s in self.group if s.result_json is None and s.error is None]
        return [self.function] if self.function and self.function.result_json is None else []

    @property
    def step(self) -> Step:
        """Of those that are due, the one in most trouble. For people."""
        return max(self.due or self.group, key=lambda step: (step.parked, step.failures))

    @property
    def index(self) -> int:
        return self.index_of(self.step)

    def index_of(self, step: Step) -> int:
        """A function stands for the step that it is yet to ask for."""
        return len(self.steps) if step is self.function else step.index

    def method_of(self, step: Step) -> str:
        return step.method if self.cause is None else step.compensate

    @property
    def can_turn_back(self) -> bool:
        if self.cause is not None or self.is_bound or self.is_enqueued:
            return False
        return not [step for step in self.group if step.uncertain and step.is_irreversible]

    @property
    def fatal_step(self) -> Step | None:
        """One that has failed in a way that no function gets to catch."""
        if self.cause is not None:
            return None
        return next((step for step in self.group if step.error and self._is_fatal(step)), None)

    def _is_fatal(self, step: Step) -> bool:
        # A function that went on would leave behind an effect that nobody knows of.
        return self.function is None or step.uncertain

    def is_overdue(self, now_ms: int) -> bool:
        return self.deadline_ms <= now_ms and self.stopped_ms is None and self.can_turn_back

    def key_of(self, index: int, compensation: bool) -> str:
        """A UUID, as some providers demand. It is free for the method's own operation ids."""
        name = f"{self.id}/{index}/{'undo' if compensation else 'do'}"
        h = hashlib.sha256(name.encode()).hexdigest()
        # Version 4, spelled out, since the UUID class is slow.
        return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-{'89ab'[int(h[16], 16) % 4]}{h[17:20]}-{h[20:32]}"

    def results_json(self, before: int | None = None) -> list[str]:
        results = [step.result_json for step in self.steps[:before]]
        while results and results[-1] is None:
            results.pop()
        return [result or "null" for result in results]

    def check_result(self, result_json: str) -> None:
        """Signals count too, as they become results. So does what a function is told of errors."""
        if self.cause is None:
            texts = [s.error.message if s.error else s.result_json or "" for s in self.steps]
            texts += (signal.value_json or "" for signal in self.signals)
            size_bytes = len("".join((*texts, result_json)).encode())
            limits.check_size(size_bytes, "The results of the saga")

    # What happens to a step

    def advance(self, step: Step, result_json: str, now_ms: int, kind: int, by: str = "") -> None:
        """The step or compensation has happened: `by` this transaction, or in another way."""
        event = Event(kind, now_ms - self.started_ms, by, self.is_compensating)
        step.note(event)
        step.failures, step.due_ms, step.parked, self.stuck = 0, 0, False, False
        if self.cause is None:
            step.result_json, step.error, step.uncertain = result_json, None, False
            self.is_bound |= step.is_irreversible
        else:
            self._undo_from(step.index - 1)
            if len(result_json.encode()) <= MAX_UNDO_RESULT_BYTES:
                event.result_json = result_json

    def send_external(self, step: Step, now_ms: int, transaction_id: str) -> None:
        """What the log must say if nothing more is ever heard of this attempt."""
        error = Error(step.index, "INTERRUPTED", "The method was called, and no result is known.")
        self._note(step, wire.SAGA_EVENT_KIND_UNKNOWN, now_ms, transaction_id, error)
        step.uncertain |= self.cause is None and not step.query

    def fail(
        self, step: Step, failure: Failure, now_ms: int, was_uncertain: bool, parks: bool
    ) -> None:
        """Takes in a failed attempt, and ends the step if another one would be pointless."""
        unknown = failure.external and not failure.declined
        error = Error(step.index, reason_name(failure.reason), failure.message, failure.error_type)
        kind = wire.SAGA_EVENT_KIND_UNKNOWN if unknown else wire.SAGA_EVENT_KIND_FAILED
        self._note(step, kind, now_ms, failure.transaction_id, error)
        step.failures += 1
        step.parked = parks
        if self.cause is not None:
            return
        if failure.declined:
            # An earlier attempt may yet take effect, so it is still undone if it can be. If not,
            # only the method's own refusal settles it: a call that never ran knows nothing of it.
            has_run = failure.reason == reasons.REASON_APPLICATION_ERROR
            step.uncertain = was_uncertain and not (step.is_irreversible and has_run)
        # Another attempt settles an unknown result, but would only add to work that was not undone.
        tries_again = parks or failure.retryable or (unknown and not is_not_undone(failure))
        if not tries_again and (self.can_turn_back or not self._is_fatal(step)):
            step.error = error

    def hinder(self, step: Step, error: Error, now_ms: int, parks: bool) -> None:
        """Takes in a failure that no transaction had, and that never ends the step."""
        self._note(step, wire.SAGA_EVENT_KIND_FAILED, now_ms, "", error)
        step.failures += 1
        step.parked = parks

    def _note(self, step: Step, kind: int, now_ms: int, by: str, error: Error) -> None:
        step.note(Event(kind, now_ms - self.started_ms, by, self.is_compensating, error=error))

    # What happens to the saga

    def settle(self, now_ms: int, is_at_rest: bool) -> bool:
        """Goes as far as it can without a call, and says whether that changed anything.

        It turns back only at rest, when no attempt is under way that may yet commit.
        """
        if self.is_enqueued:
            # It has neither waits nor a deadline, and its step never fails for good.
            self.settled = int(self.steps[0].result_json is not None)
            return False
        has_changed = False
        while self.cause is None and (group := self.group):
            first = group[0]
            if first.wait is not None and not first.has_ended:
                has_changed |= self._go_on_waiting(first, first.wait, now_ms)
            if len(group) == 1 and not first.has_ended:
                break
            if (failed := self.fatal_step) and failed.error:
                if not is_at_rest:
                    break
                if self.can_turn_back:
                    self.turn_back(failed.error)
                else:
                    self._reopen(failed)
            elif all(step.has_ended for step in group):
                self.settled += len(group)
            else:
                break
            has_changed = True
        self._keep_time(now_ms)
        return has_changed

    def _go_on_waiting(self, step: Step, wait: Wait, now_ms: int) -> bool:
        is_new = wait.began_ms is None
        if is_new:
            wait.began_ms = now_ms
            wait.ends_ms = None if wait.duration_ms is None else now_ms + wait.duration_ms
        for signal in self.signals:
            if signal.name == wait.signal and signal.value_json is not None:
                self.advance(step, signal.value_json, now_ms, wire.SAGA_EVENT_KIND_WOKE)
                signal.value_json = None
                return True
        if wait.ends_ms is None or now_ms < wait.ends_ms:
            return is_new
        if wait.signal:
            message = f'No signal "{wait.signal}" came in {(wait.duration_ms or 0) / 1000:g} s.'
            step.error = Error(step.index, "WAIT_TIMEOUT", message)
            self.hinder(step, step.error, now_ms, parks=False)
        else:
            self.advance(step, "null", now_ms, wire.SAGA_EVENT_KIND_WOKE)
        return True

    def _keep_time(self, now_ms: int) -> None:
        stands_still = [s for s in self.due if s.parked or (s.wait and not self.timeout_ms)]
        if stands_still and self.stopped_ms is None:
            self.stopped_ms = now_ms
        elif not stands_still and self.stopped_ms is not None:
            self.deadline_ms += now_ms - self.stopped_ms
            self.stopped_ms = None

    def restart_deadline(self, now_ms: int) -> None:
        self.deadline_ms, self.stopped_ms = now_ms + (self.timeout_ms or DEFAULT_TIMEOUT_MS), None

    def reopen_last_group(self) -> list[Step]:
        """For a function that gives up where it cannot turn back. Returns the failed steps."""
        start = len(self.steps) - 1
        while start > 0 and self.steps[start].with_previous:
            start -= 1
        failed = [step for step in self.steps[start:] if step.error]
        for step in failed:
            self.settled = start
            self._reopen(step)
        return failed

    def _reopen(self, step: Step) -> None:
        step.error = None
        if step.wait is not None:
            step.wait.ends_ms, self.stuck = None, True

    def turn_back(self, cause: Error) -> None:
        for step in self.group:
            step.failures, step.due_ms, step.parked = 0, 0, False
        self._undo_from(len(self.steps) - 1)
        self.cause, self.stuck = cause, False

    def _undo_from(self, index: int) -> None:
        self.undoing = next((i for i in range(index, -1, -1) if self.steps[i].needs_undoing), -1)
        if self.undoing >= 0:
            self.steps[self.undoing].failures = self.steps[self.undoing].due_ms = 0
