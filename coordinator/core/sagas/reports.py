"""Tells callers and operators how sagas stand. A caller hears only what the log holds."""

import heapq
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.effects import Caller, Done, Unfenced
from coordinator.core.base.part import Part
from coordinator.core.base.principals import Principal, Role, denied, scoped, unscoped
from coordinator.core.base.records import Entry, Findings, Listing
from coordinator.core.base.settings import MAX_SAGA_WAIT_S, MAX_SAGA_WAITERS
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.stored import ALIAS_PREFIX, CALL, FINISHED_KINDS, decode
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.timers import Timers
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import Reply
from txcoord.wire import ids, limits
from txcoord.wire.failures import Refused, reasons

_DEFAULT_LISTED = 100
_MAX_LISTED = 1_000
# With a saga's arguments and results, a report still fits one message.
_MAX_HISTORY_BYTES = 512 << 10
_IN_TROUBLE = (wire.SAGA_STATUS_STUCK, wire.SAGA_STATUS_PAUSED)
_STATUS_OF_KIND = {kind: status for status, kind in FINISHED_KINDS.items()}


@dataclass(eq=False, slots=True)
class Question:
    caller: Caller
    # The saga's key or alias in the log.
    name: str
    brief: bool
    wait_s: float


@dataclass
class Reports(Part):
    timers: Timers
    table: Table
    lanes: Lanes
    _waiters: dict[Saga, dict[Question, None]] = field(default_factory=dict)
    _waiter_count: int = 0

    # One saga

    def on_get(self, caller: Caller, request: wire.GetSagaRequest) -> None:
        if bool(request.saga_id) == bool(request.operation_id):
            raise limits.invalid("Give either a saga id or an operation id.")
        if request.saga_id:
            limits.check_saga_id(request.saga_id)
        else:
            limits.check_name(request.operation_id, "operation id")
        self.effects.check_room_for_question()
        if request.wait_ms and self._waiter_count >= MAX_SAGA_WAITERS:
            message = f"The limit of {MAX_SAGA_WAITERS:,} callers who wait for sagas is reached."
            raise Refused(reasons.REASON_OVERLOADED, message)
        name = request.saga_id or ALIAS_PREFIX + scoped(caller.who.identity, request.operation_id)
        wait_s = min(request.wait_ms / 1000, MAX_SAGA_WAIT_S)
        question = Question(caller, name, request.brief, wait_s)
        if not self._wait(question, request.saga_id):
            self._look_up(question)

    def _wait(self, question: Question, saga_id: str) -> bool:
        saga = self.table.unfinished.get(saga_id)
        if saga is None or not question.wait_s or _is_stranger(question.caller.who, saga):
            return False
        self._waiters.setdefault(saga, {})[question] = None
        self._waiter_count += 1
        self.timers.set(question, question.wait_s, partial(self._stop_waiting, saga, question))
        return True

    def _stop_waiting(self, saga: Saga, question: Question) -> None:
        del self._waiters[saga][question]
        if not self._waiters[saga]:
            del self._waiters[saga]
        self._waiter_count -= 1
        question.wait_s = 0
        self._look_up(question)

    def tell_waiters(self, saga: Saga) -> None:
        """The saga's end is durable."""
        for question in self._waiters.pop(saga, ()):
            self._waiter_count -= 1
            self.timers.cancel(question)
            self._answer(question, saga)

    def _look_up(self, question: Question) -> None:
        self.effects.find_entry(question.name, partial(self._found, question))

    def _found(self, question: Question, entry: Entry | None) -> None:
        if entry is None or (entry.kind == CALL and entry.key not in self.table.unfinished):
            failure = unknown_saga(unscoped(question.name.removeprefix(ALIAS_PREFIX))).failure
            self.effects.fail(question.caller, failure)
        elif not self._wait(question, entry.key):
            saga = decode(entry.body) if entry.body else None
            if saga is not None and (saga.steps or saga.function):
                self._answer(question, saga)
            elif saga := self.table.unfinished.get(entry.key):
                # It is spread over many entries.
                self._answer(question, saga, is_durable=False)
            else:
                self._look_up(question)

    def _answer(self, question: Question, saga: Saga, is_durable: bool = True) -> None:
        if _is_stranger(question.caller.who, saga):
            refusal = denied(f"Saga {saga.id} belongs to another identity.")
            self.effects.fail(question.caller, refusal.failure)
            return
        reply = Reply(number=question.caller.number)
        self.describe(question.caller.who, saga, reply.get_saga.saga, question.brief)
        send = partial(self.effects.reply, question.caller, reply, Unfenced.LOGGED)
        if is_durable:
            send()
        else:
            self.effects.after_write(send)

    def describe(self, who: Principal, saga: Saga, report: wire.Saga, is_brief: bool) -> None:
        self._summarise(saga, report)
        report.results_json.extend(saga.results_json())
        if saga.function is not None:
            report.result_json = saga.function.result_json or ""
        if not is_brief:
            _add_details(saga, report)
        self._withhold(who, saga, report)

    def _summarise(self, saga: Saga, report: wire.Saga) -> None:
        report.saga_id = saga.id
        report.operation_id = saga.operation_id
        report.status = self.table.status(saga)
        report.age_ms = max(0, self.clock.elapsed_ms - saga.started_ms)
        report.enqueued, report.order_key = saga.is_enqueued, unscoped(saga.order_key)
        if (function := saga.function) is not None:
            report.function.participant = function.participant
            report.function.method = function.method
        if saga.cause is not None:
            report.cause.CopyFrom(saga.cause.to_wire())
        if not saga.is_finished:
            report.parked = saga.step.parked
            self._describe_next(saga, report.next)

    def _describe_next(self, saga: Saga, action: wire.NextAction) -> None:
        step, back, now_ms = saga.step, saga.is_compensating, self.clock.elapsed_ms
        action.step, action.compensation = saga.index, back
        action.participant, action.method = step.participant, saga.method_of(step)
        action.obstacle = self.obstacle(saga)
        if step.wait is not None:
            action.wait.signal = step.wait.signal
            if step.wait.ends_ms is not None:
                action.wait.duration_ms = max(0, step.wait.ends_ms - now_ms)
        elif step is saga.function:
            action.asks_function = True
        else:
            action.idempotency_key = saga.key_of(step.index, back)
            if step.due_ms > now_ms and not step.failures:
                action.wait.duration_ms = step.due_ms - now_ms

    def obstacle(self, saga: Saga, with_message: bool = True) -> str:
        if self.table.is_paused(saga):
            return "The log was restored, so the saga may have gone further than this."
        if (first := self.table.first_in_line(saga.order_key)) and first.id != saga.id:
            return f"It waits behind {first.id}, which has the same order key."
        step, text = saga.step, ""
        if error := step.last_error:
            words = (error.error_type or error.reason, error.message if with_message else "")
            text = ": ".join(filter(None, words))
            if step.parked:
                return f"Parked at step {error.step} until the deployed code fits it. {text}"
        return text if step.wait else self.lanes.absence(step.participant) or text

    def _withhold(self, who: Principal, saga: Saga, report: wire.Saga) -> None:
        """Leaves an operator how it stands. Only an admin reads errors, which may quote data."""
        if who.role is not Role.MONITOR and who.owns(saga.identity):
            return
        del report.results_json[:]
        report.result_json = ""
        if report.HasField("function"):
            report.function.arguments_json = ""
        for step in report.steps:
            step.arguments_json = ""
        for event in report.history:
            event.result_json = ""
        if who.role is Role.ADMIN:
            return
        for error in (report.cause, *(event.error for event in report.history)):
            if error.message:
                error.message = ""
        if report.HasField("next"):
            report.next.obstacle = self.obstacle(saga, with_message=False)

    # Many

    def on_list(self, request: wire.ListSagasRequest, done: Done, who: Principal) -> None:
        if request.limit > _MAX_LISTED:
            raise limits.invalid(f"A listing holds at most {_MAX_LISTED:,} sagas.")
        if request.before_id:
            limits.check_saga_id(request.before_id)
        self.effects.check_room_for_question()
        limit, before_id = request.limit or _DEFAULT_LISTED, request.before_id or "~"
        statuses, is_for_calls = set(request.statuses), request.enqueued

        def found(findings: Findings) -> None:
            finished = (entry for listing in listings for entry in findings.listings[listing])
            reports = {entry.key: self._outline(entry) for entry in finished}
            wanted = (
                saga_id
                for saga_id, status, is_call in self.table.outlines()
                if saga_id < before_id
                and is_call == is_for_calls
                and (not statuses or status in statuses)
            )
            for saga_id in heapq.nlargest(limit + 1, wanted):
                saga = self.table.unfinished[saga_id]
                report = reports[saga_id] = wire.Saga()
                self._summarise(saga, report)
                self._withhold(who, saga, report)
            newest = [reports[saga_id] for saga_id in sorted(reports, reverse=True)]
            done(wire.ListSagasResponse(sagas=newest[:limit], more=len(newest) > limit))

        kinds = [kind for status, kind in FINISHED_KINDS.items() if status in statuses]
        listings = [Listing(kind, before_id, limit + 1) for kind in kinds if not is_for_calls]
        self.effects.find(found, listings=listings)

    def in_brief(self, limit: int) -> list[wire.Saga]:
        """For any monitor: those in trouble, and then the oldest."""
        table, reports = self.table, []
        ranked = ((status not in _IN_TROUBLE, saga_id) for saga_id, status, _ in table.outlines())
        for _, saga_id in heapq.nsmallest(limit, ranked):
            saga = table.unfinished[saga_id]
            reports.append(report := wire.Saga())
            self._summarise(saga, report)
            self._withhold(Principal("", Role.MONITOR), saga, report)
        return reports

    def _outline(self, entry: Entry) -> wire.Saga:
        return wire.Saga(
            saga_id=entry.key,
            operation_id=unscoped((entry.alias or "").removeprefix(ALIAS_PREFIX)),
            status=_STATUS_OF_KIND[entry.kind],
            age_ms=max(0, self.clock.elapsed_ms - ids.stamp_of_saga(entry.key)),
        )


def unknown_saga(name: str) -> Refused:
    message = f'There is no saga "{name}". It never started, or its retention is over.'
    return Refused(reasons.REASON_UNKNOWN_SAGA, message)


def _is_stranger(who: Principal, saga: Saga) -> bool:
    return who.role in (Role.CLIENT, Role.PARTICIPANT) and not who.owns(saga.identity)


def _add_details(saga: Saga, report: wire.Saga) -> None:
    if saga.function is not None:
        report.function.arguments_json = saga.function.arguments_json
    report.unused_signals.extend(s.name for s in saga.signals if s.value_json is not None)
    for step in saga.steps:
        step.fill(report.steps.add())
    events = [(step.index, event) for step in saga.steps for event in step.events]
    events.sort(key=lambda p: (p[1].after_ms, p[1].compensation, -p[0] * p[1].compensation))
    history, size_bytes = [], 0
    for index, event in reversed(events):
        history.append(
            wire.SagaEvent(
                kind=wire.SagaEventKind.ValueType(event.kind),
                step=index,
                compensation=event.compensation,
                attempts=event.attempts,
                after_ms=event.after_ms,
                transaction_id=event.transaction_id,
                error=None if event.error is None else event.error.to_wire(),
                result_json=event.result_json,
            )
        )
        if (size_bytes := size_bytes + history[-1].ByteSize()) > _MAX_HISTORY_BYTES:
            break
    report.history.extend(reversed(history))
