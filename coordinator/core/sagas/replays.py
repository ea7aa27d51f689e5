"""Asks a saga's function what comes next, and takes in its answer. No transaction is involved."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from coordinator.core.base.part import Part
from coordinator.core.base.settings import MAX_SAGA_BYTES, SAGA_LANE_POLL_S
from coordinator.core.participants.registry import Attachment
from coordinator.core.sagas import parsing
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import Error, Step
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.timers import Timers
from txcoord.v1 import participant_pb2 as attach
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Refused, fail, reason_name, reasons


@dataclass(eq=False, slots=True)
class Replay:
    saga: Saga
    # The saga's function.
    step: Step
    attachment: Attachment
    ended: Callable[["Replay"], None]
    number: int = 0
    deadline_s: float = 0.0
    # Once it has ended: the answer, or why there is none.
    outcome: attach.Replayed | str = ""

    @property
    def is_ending(self) -> bool:
        """Whether the function has returned or raised."""
        answer = self.outcome
        return not (isinstance(answer, str) or answer.steps or answer.HasField("departure"))


@dataclass
class Replays(Part):
    timers: Timers
    table: Table
    _open: dict[int, Replay] = field(default_factory=dict)
    _numbers: "count[int]" = field(default_factory=lambda: count(1))

    def send(self, replay: Replay) -> None:
        saga, message = replay.saga, attach.ToParticipant()
        request = message.replay
        replay.number = request.number = next(self._numbers)
        request.saga_id, request.operation_id = saga.id, saga.operation_id
        request.method, request.arguments_json = replay.step.method, replay.step.arguments_json
        request.traceparent, request.tracestate = saga.traceparent, saga.tracestate
        for step in saga.steps:
            past = request.history.add()
            step.fill(past.step)
            if step.error is None:
                past.result_json = step.result_json or "null"
            else:
                past.error.CopyFrom(step.error.to_wire())
        self.effects.send(replay.attachment.peer, message)
        replay.deadline_s = self.clock.now_s + self.settings.transaction_timeout_s
        self._open[replay.number] = replay
        self._watch(replay)

    def _watch(self, replay: Replay) -> None:
        if not replay.attachment.accepted:
            self.end(replay, "Its participant's stream ended before the function had answered.")
        elif self.clock.now_s >= replay.deadline_s:
            self.end(replay, "The function did not answer in the transaction timeout.")
        else:
            self.timers.set(replay, SAGA_LANE_POLL_S, partial(self._watch, replay))

    def on_replayed(self, attachment: Attachment, answer: attach.Replayed) -> None:
        if (replay := self._open.get(answer.number)) and replay.attachment is attachment:
            self.end(replay, answer)

    def end(self, replay: Replay, outcome: attach.Replayed | str) -> None:
        if self._open.pop(replay.number, None):
            self.timers.cancel(replay)
            replay.outcome = outcome
            replay.ended(replay)

    def take_in(self, replay: Replay) -> list[Step]:
        """Changes the saga as the answer says. Returns what is to be tried again after a pause."""
        saga, function, answer = replay.saga, replay.step, replay.outcome
        if isinstance(answer, str):
            error, parks = Error(len(saga.steps), "INTERRUPTED", answer), False
        elif answer.HasField("departure"):
            error, parks = _read(saga, answer.departure, "DEPARTED"), True
        elif answer.HasField("raised"):
            error, parks = _read(saga, answer.raised, "APPLICATION_ERROR"), False
            if saga.can_turn_back:
                _clear(function)
                saga.turn_back(error)
                return []
            if failed := saga.reopen_last_group():
                _clear(function)
                return failed
        else:
            try:
                self._go_on(replay, answer)
            except Refused as refusal:
                # What has happened so far is in order, so a limit is no reason to undo it.
                failure = refusal.failure
                error = Error(len(saga.steps), reason_name(failure.reason), failure.message)
                parks = True
            else:
                _clear(function)
                saga.stuck = False
                return []
        saga.hinder(function, error, self.clock.elapsed_ms, parks)
        return [function]

    def _go_on(self, replay: Replay, answer: attach.Replayed) -> None:
        saga = replay.saga
        if not answer.steps:
            limits.check_json(answer.result_json, "The function's result")
            saga.check_result(answer.result_json)
            replay.step.result_json = answer.result_json
            return
        steps = parsing.more_steps(saga, answer.steps)
        parsing.check_reach(replay.attachment.who, steps)
        saga.check_result("")
        if self.table.size_bytes > 2 * MAX_SAGA_BYTES and answer.ByteSize() > 4 << 10:
            message = f"Unfinished sagas are at the limit of {2 * MAX_SAGA_BYTES >> 20} MiB."
            raise Refused(reasons.REASON_OVERLOADED, message)
        saga.steps += steps


def _clear(function: Step) -> None:
    function.failures, function.due_ms, function.parked, function.events = 0, 0, False, []


def _read(saga: Saga, error: wire.SagaError, default_reason: str) -> Error:
    """A participant's text, made safe to keep."""
    clipped = fail(reasons.REASON_APPLICATION_ERROR, error.message, error_type=error.error_type)
    reason = error.reason[:64] or default_reason
    return Error(min(error.step, len(saga.steps)), reason, clipped.message, clipped.error_type)
