"""What a saga's own identity can do to it while it runs: signal it, and cancel it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.base.part import Part
from coordinator.core.base.principals import denied
from coordinator.core.base.records import Entry
from coordinator.core.base.settings import MAX_SAGA_BYTES, MAX_STARTING_SAGA_BYTES
from coordinator.core.sagas import stored
from coordinator.core.sagas.operator import SagaOperator
from coordinator.core.sagas.reports import unknown_saga
from coordinator.core.sagas.runner import Runner
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import Signal
from coordinator.core.sagas.table import Table
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import Reply
from txcoord.wire import limits
from txcoord.wire.failures import Refused, reasons

# Gives the reply, or None if it will act again later. Raises Refused.
_Act = Callable[[Saga], Reply | None]


@dataclass
class Signals(Part):
    table: Table
    runner: Runner
    operator: SagaOperator

    def on_signal(self, caller: Caller, request: wire.SignalSagaRequest) -> None:
        act = partial(self._signal, read_signal(request))
        self._find(caller, request.saga_id, act, request.ByteSize())

    def _signal(self, signal: Signal, saga: Saga) -> Reply:
        if is_new := self.is_new(signal, saga):
            saga.signals.append(signal)
            self.runner.changed(saga)
        return Reply(signal_saga=wire.SignalSagaResponse(replayed=not is_new))

    def is_new(self, signal: Signal, saga: Saga) -> bool:
        """False for a repeat. Raises Refused if the saga cannot take it."""
        if is_repeat(signal, saga):
            return False
        if saga.is_finished or saga.is_compensating:
            raise _too_late(saga)
        waits = (step.wait for step in saga.steps[saga.settled :] if step.wait)
        if saga.function is None and all(wait.signal != signal.name for wait in waits):
            raise limits.invalid(f'Saga {saga.id} has no wait for "{signal.name}" ahead of it.')
        if len(saga.signals) >= limits.MAX_SIGNALS:
            raise limits.invalid(
                f"Saga {saga.id} is at the limit of {limits.MAX_SIGNALS:,} signals."
            )
        saga.check_result(signal.value_json or "")
        # One that is awaited lets its saga go on, and so make room.
        is_awaited = any(step.wait and step.wait.signal == signal.name for step in saga.due)
        if self.table.size_bytes > MAX_SAGA_BYTES * (3 if is_awaited else 2):
            message = f"Unfinished sagas are at the limit of {2 * MAX_SAGA_BYTES >> 20} MiB."
            raise Refused(reasons.REASON_OVERLOADED, message)
        return True

    def on_cancel(self, caller: Caller, request: wire.CancelOwnSagaRequest) -> None:
        self._find(caller, request.saga_id, partial(self._cancel, caller), 0)

    def _cancel(self, caller: Caller, saga: Saga) -> Reply | None:
        if not saga.is_compensating:
            if saga.is_finished:
                raise _too_late(saga)
            if self.table.is_paused(saga):
                raise limits.invalid(
                    f"Saga {saga.id} is paused after a restore, until an operator has looked at it."
                )
            self.operator.check_can_turn_back(saga)
            if saga in self.runner.attempts:
                again = partial(self._act, caller, partial(self._cancel, caller), saga)
                self.runner.interrupt(saga, again)
                return None
            self.operator.turn_back(saga, "The saga was cancelled.")
            self.runner.changed(saga)
        return Reply(cancel_own_saga=wire.CancelOwnSagaResponse())

    def _find(self, caller: Caller, saga_id: str, act: _Act, size_bytes: int) -> None:
        limits.check_saga_id(saga_id)
        if saga := self.table.unfinished.get(saga_id):
            if self.effects.queued_bytes > MAX_STARTING_SAGA_BYTES:
                raise Refused(reasons.REASON_OVERLOADED, "Too much awaits a write of the log.")
            size_bytes = max(size_bytes, self.settings.bytes.small)
            self.effects.in_turn(partial(self._act, caller, act, saga), size_bytes)
            return
        self.effects.check_room_for_question()
        self.effects.find_entry(saga_id, partial(self._found, caller, saga_id, act))

    def _found(self, caller: Caller, saga_id: str, act: _Act, entry: Entry | None) -> None:
        if saga := self.table.unfinished.get(saga_id):
            self._act(caller, act, saga)
        elif entry is None or entry.kind == stored.CALL:
            self.effects.fail(caller, unknown_saga(saga_id).failure)
        else:
            self._act(caller, act, stored.decode(entry.body))

    def _act(self, caller: Caller, act: _Act, saga: Saga) -> None:
        try:
            if not caller.who.owns(saga.identity):
                raise denied(f"Saga {saga.id} belongs to another identity.")
            reply = act(saga)
        except Refused as refusal:
            reply = Reply(failure=refusal.failure)
        if reply is not None:
            reply.number = caller.number
            # A repeat and a refusal rest on the saga's state too, which may not be durable yet.
            self.effects.after_write(partial(self.effects.reply, caller, reply, Unfenced.LOGGED))


def read_signal(request: wire.SignalSagaRequest) -> Signal:
    limits.check_name(request.name, "signal's name")
    if request.signal_id:
        limits.check_name(request.signal_id, "signal id")
    value_json = request.value_json or "null"
    limits.check_size(len(value_json.encode()), "The signal")
    limits.check_json(value_json, "The signal")
    digest = hashlib.sha256(f"{request.name}\n{value_json}".encode()).hexdigest()[:12]
    return Signal(request.name, value_json, request.signal_id, digest)


def is_repeat(signal: Signal, saga: Saga) -> bool:
    for earlier in saga.signals if signal.signal_id else ():
        if earlier.signal_id == signal.signal_id:
            if earlier.digest != signal.digest:
                message = f'Signal id "{signal.signal_id}" is bound to another name or value.'
                raise Refused(reasons.REASON_OPERATION_ID_CONFLICT, message)
            return True
    return False


def _too_late(saga: Saga) -> Refused:
    ending = "turned back" if saga.is_compensating else "completed"
    return Refused(reasons.REASON_SAGA_FINISHED, f"Saga {saga.id} has already {ending}.")
