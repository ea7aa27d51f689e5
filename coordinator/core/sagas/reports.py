"""Tells callers and operators how sagas stand. A caller hears only what the log holds."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.base.part import Part
from coordinator.core.base.principals import ANONYMOUS, Principal, Role, denied, scoped, unscoped
from coordinator.core.base.records import Entry, Findings, Listing
from coordinator.core.base.settings import MAX_SAGA_WAIT_S, MAX_SAGA_WAITERS
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.saga import Error, Saga
from coordinator.core.sagas.table import ALIAS_PREFIX, FINISHED_KINDS, Table, decode
from coordinator.core.sagas.timers import Timers
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import Reply
from txcoord.wire import ids, limits
from txcoord.wire.failures import Refused, reasons

_DEFAULT_LISTED = 100
_MAX_LISTED = 1_000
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

    def counts(self) -> Counter[int]:
        """Of the unfinished sagas, by status."""
        return Counter(map(self.table.status, self.table.unfinished.values()))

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
        if entry is None:
            failure = unknown_saga(unscoped(question.name.removeprefix(ALIAS_PREFIX))).failure
            self.effects.fail(question.caller, failure)
        elif not self._wait(question, entry.key):
            self._answer(question, decode(entry.body))

    def _answer(self, question: Question, saga: Saga) -> None:
        if _is_stranger(question.caller.who, saga):
            refusal = denied(f"Saga {saga.id} belongs to another identity.")
            self.effects.fail(question.caller, refusal.failure)
            return
        reply = Reply(number=question.caller.number)
        report = reply.get_saga.saga
        self._summarise(saga, report)
        report.results_json.extend(saga.results_json)
        if not question.brief:
            _add_details(saga, report)
        _withhold(question.caller.who, saga, report)
        self.effects.reply(question.caller, reply, Unfenced.LOGGED)

    def _summarise(self, saga: Saga, report: wire.Saga) -> None:
        report.saga_id = saga.id
        report.operation_id = saga.operation_id
        report.status = self.table.status(saga)
        report.age_ms = max(0, self.clock.elapsed_ms - saga.started_ms)
        if saga.cause is not None:
            report.cause.CopyFrom(_error(saga.cause))
        if not saga.is_finished:
            action = report.next
            action.step = saga.index
            action.compensation = saga.is_compensating
            action.participant = saga.step.participant
            action.method = saga.method
            action.idempotency_key = saga.key_of(saga.index, saga.is_compensating)
            action.obstacle = self.obstacle(saga)

    def obstacle(self, saga: Saga) -> str:
        if self.table.is_paused(saga):
            return "The log was restored, so the saga may have gone further than this."
        if absence := self.lanes.absence(saga.step.participant):
            return absence
        if saga.failures and saga.history and (error := saga.history[-1].error):
            return ": ".join(filter(None, (error.error_type or error.reason, error.message)))
        return ""

    # Many

    def on_list(
        self,
        request: wire.ListSagasRequest,
        done: Callable[[wire.ListSagasResponse], None],
        who: Principal = ANONYMOUS,
    ) -> None:
        if request.limit > _MAX_LISTED:
            raise limits.invalid(f"A listing holds at most {_MAX_LISTED:,} sagas.")
        if request.before_id:
            limits.check_saga_id(request.before_id)
        self.effects.check_room_for_question()
        limit, before_id = request.limit or _DEFAULT_LISTED, request.before_id or "~"
        statuses = set(request.statuses)

        def is_wanted(saga: Saga) -> bool:
            if saga.id >= before_id or saga.is_finished:
                return False
            return not statuses or self.table.status(saga) in statuses

        def found(findings: Findings) -> None:
            finished = (entry for listing in listings for entry in findings.listings[listing])
            reports = {entry.key: self._outline(entry) for entry in finished}
            wanted = filter(is_wanted, self.table.unfinished.values())
            for saga in heapq.nlargest(limit + 1, wanted, key=lambda saga: saga.id):
                report = reports[saga.id] = wire.Saga()
                self._summarise(saga, report)
                _withhold(who, saga, report)
            newest = [reports[saga_id] for saga_id in sorted(reports, reverse=True)]
            done(wire.ListSagasResponse(sagas=newest[:limit], more=len(newest) > limit))

        kinds = [kind for status, kind in FINISHED_KINDS.items() if status in statuses]
        listings = [Listing(kind, before_id, limit + 1) for kind in kinds]
        self.effects.find(found, listings=listings)

    def in_brief(self, limit: int) -> list[wire.Saga]:
        """For any monitor: those in trouble, and then the oldest."""
        table, reports = self.table, []
        for saga in heapq.nsmallest(
            limit,
            (saga for saga in table.unfinished.values() if not saga.is_finished),
            key=lambda saga: (not (saga.stuck or table.is_paused(saga)), saga.id),
        ):
            reports.append(report := wire.Saga())
            self._summarise(saga, report)
            _withhold(Principal("", Role.MONITOR), saga, report)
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


def _withhold(who: Principal, saga: Saga, report: wire.Saga) -> None:
    """Leaves an operator how the saga stands. Only an admin reads errors, which may quote data."""
    if who.role is not Role.MONITOR and who.owns(saga.identity):
        return
    del report.results_json[:]
    for step in report.steps:
        step.arguments_json = ""
    for event in report.history:
        event.result_json = ""
    if who.role is Role.ADMIN:
        return
    for error in (report.cause, *(event.error for event in report.history)):
        if error.message:
            error.message = ""
    if report.HasField("next") and saga.history and (last := saga.history[-1].error):
        report.next.obstacle = report.next.obstacle.removesuffix(f": {last.message}")


def _add_details(saga: Saga, report: wire.Saga) -> None:
    for step in saga.steps:
        report.steps.add(
            participant=step.participant,
            method=step.method,
            arguments_json=step.arguments_json,
            compensate=step.compensate or None,
            irreversible=step.is_irreversible or None,
            query=step.query or None,
            timeout_ms=step.timeout_ms,
        )
    for event in saga.history:
        report.history.add(
            kind=wire.SagaEventKind.ValueType(event.kind),
            step=event.step,
            compensation=event.compensation,
            attempts=event.attempts,
            after_ms=event.after_ms,
            transaction_id=event.transaction_id,
            error=None if event.error is None else _error(event.error),
            result_json=event.result_json,
        )


def _error(error: Error) -> wire.SagaError:
    return wire.SagaError(
        step=error.step, reason=error.reason, error_type=error.error_type, message=error.message
    )
