"""What an operator can do to a saga, or to an enqueued call."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from coordinator.core.access.audit import Actor, Audit
from coordinator.core.base.effects import Done
from coordinator.core.base.part import Part
from coordinator.core.participants.registry import Participants
from coordinator.core.sagas.runner import Runner
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import Error, Step
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.vetting import learn, newest_for
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Refused


@dataclass
class SagaOperator(Part):
    """Each action calls `done` once, with its response when the change is durable."""

    participants: Participants
    table: Table
    runner: Runner
    audit: Audit

    def retry(self, request: wire.RetrySagaRequest, done: Done, actor: Actor) -> None:
        saga = self._unfinished(request.saga_id)
        if self.table.is_paused(saga):
            raise limits.invalid(f"Saga {saga.id} is paused. Run: txcoord sagas resume {saga.id}")
        self.runner.retry(saga)
        self.audit.record(actor, "sagas retry", saga.id)
        self.effects.after_write(lambda: done(wire.RetrySagaResponse()))

    def resume(self, request: wire.ResumeSagasRequest, done: Done, actor: Actor) -> None:
        if request.all == bool(request.saga_id):
            raise limits.invalid("Name one saga, or ask for all.")
        if request.all:
            paused = [
                saga_id
                for saga_id, status, _ in self.table.outlines()
                if status == wire.SAGA_STATUS_PAUSED
            ]
        elif self.table.is_paused(named := self._unfinished(request.saga_id)):
            paused = [named.id]
        else:
            raise limits.invalid(f"Saga {request.saga_id} is not paused.")
        if request.HasField("seen_count") and request.seen_count != len(paused):
            raise limits.invalid(
                f"The number of paused sagas has changed to {len(paused):,}, so nothing was done. "
                "Look again with: txcoord sagas list --status paused"
            )
        # First, as many sagas take several writes, and a crash may come between them.
        self.audit.record(actor, "sagas resume", request.saga_id or "all", f"{len(paused)} resumed")
        for saga_id in paused:
            self.effects.in_turn(partial(self._resume, saga_id))
        answer = partial(done, wire.ResumeSagasResponse(count=len(paused)))
        self.effects.in_turn(partial(self.effects.after_write, answer))

    def _resume(self, saga_id: str) -> None:
        saga = self.table.unfinished.get(saga_id)
        if saga is not None and not saga.is_finished and self.table.is_paused(saga):
            self._unpause(saga)
            self.runner.changed(saga)

    def cancel(self, request: wire.CancelSagaRequest, done: Done, actor: Actor) -> None:
        index = self._unfinished(request.saga_id).index
        if request.HasField("seen_step") and request.seen_step != index:
            raise limits.invalid(
                f"The saga has moved on to step {index}, so nothing was done. "
                f"Look again with: txcoord sagas show {request.saga_id}"
            )

        def check(saga: Saga) -> None:
            if saga.is_compensating:
                raise limits.invalid(f"Saga {saga.id} has already turned back.")
            self.check_can_turn_back(saga)

        def change(saga: Saga) -> None:
            self.turn_back(saga, "An operator cancelled the saga.")
            self.audit.record(actor, "sagas cancel", saga.id)

        self._change(request.saga_id, check, change, done, wire.CancelSagaResponse())

    def check_can_turn_back(self, saga: Saga) -> None:
        if saga.is_enqueued:
            raise limits.invalid(
                f"That is an enqueued call. To give it up, run: txcoord sagas discard {saga.id}"
            )
        may_have_run = self._external_steps(saga) if self.table.is_paused(saga) else []
        if not saga.can_turn_back or any(step.is_irreversible for step in may_have_run):
            raise limits.invalid(
                f"Saga {saga.id} can only go forward: "
                "a step that cannot be undone has happened, or may have."
            )

    def turn_back(self, saga: Saga, message: str) -> None:
        self._unpause(saga)
        saga.turn_back(Error(saga.index, "CANCELLED", message))

    def discard(self, request: wire.DiscardCallRequest, done: Done, actor: Actor) -> None:
        def check(call: Saga) -> None:
            if not call.is_enqueued:
                raise limits.invalid(f"That is a saga. Run: txcoord sagas cancel {call.id}")

        def change(call: Saga) -> None:
            [step], call.unseen = call.steps, []
            call.turn_back(Error(0, "CANCELLED", "An operator discarded the call."))
            self.audit.record(actor, "sagas discard", call.id, f"{step.participant}.{step.method}")

        self._change(request.saga_id, check, change, done, wire.DiscardCallResponse())

    def mark_done(self, request: wire.MarkStepDoneRequest, done: Done, actor: Actor) -> None:
        result_json = request.result_json or "null"
        limits.check_size(len(result_json.encode()), "The result")
        limits.check_json(result_json, "The result")

        def step_of(saga: Saga) -> Step:
            named = (request.step, request.compensation, request.function)
            for step in saga.due:
                if named == (saga.index_of(step), saga.is_compensating, step is saga.function):
                    return step
            raise limits.invalid(f"Saga {saga.id} is not at that step. Look at it again.")

        def check(saga: Saga) -> None:
            step = step_of(saga)
            if self.table.status(saga) not in (wire.SAGA_STATUS_STUCK, wire.SAGA_STATUS_PAUSED):
                raise limits.invalid(f"Saga {saga.id} is neither stuck nor paused.")
            self._learn(step)
            if step.as_declared:
                raise limits.invalid(
                    f'Only "{step.participant}" can say how that step is undone. Start it, with '
                    f'a method "{step.method}" that declares its compensation.'
                )
            saga.check_result(result_json)

        def change(saga: Saga) -> None:
            now_ms = self.clock.elapsed_ms
            saga.advance(step_of(saga), result_json, now_ms, wire.SAGA_EVENT_KIND_MARKED_DONE)
            saga.settle(now_ms, is_at_rest=True)
            what = "the compensation of step" if request.compensation else "step"
            self.audit.record(actor, "sagas mark-done", saga.id, f"{what} {request.step}")

        self._change(request.saga_id, check, change, done, wire.MarkStepDoneResponse())

    def _change(
        self,
        saga_id: str,
        check: Callable[[Saga], None],
        change: Callable[[Saga], None],
        done: Done,
        response: object,
    ) -> None:
        """Checks before it disturbs an attempt, and again after, as that may have committed."""
        saga = self._unfinished(saga_id)
        check(saga)

        def at_rest() -> None:
            try:
                check(self._unfinished(saga_id))
            except Refused as refusal:
                done(refusal.failure)
                return
            change(saga)
            self.runner.changed(saga)
            self.effects.after_write(lambda: done(response))

        self.runner.interrupt(saga, at_rest)

    def _unfinished(self, saga_id: str) -> Saga:
        limits.check_saga_id(saga_id)
        saga = self.table.unfinished.get(saga_id)
        if saga is None or saga.is_finished:
            raise limits.invalid(f"Saga {saga_id} has finished, or does not exist.")
        return saga

    def _unpause(self, saga: Saga) -> None:
        if self.table.is_paused(saga):
            saga.gaps = self.history.gaps
            saga.restart_deadline(self.clock.elapsed_ms)
            # The lost end of the log may have held an attempt.
            for step in self._external_steps(saga):
                step.uncertain = True

    def _learn(self, step: Step) -> None:
        """How the step is undone, which the runner asks only when it starts an attempt."""
        participant = self.participants.records.get(step.participant)
        if step.as_declared and participant and (attachment := newest_for(participant, step)):
            with contextlib.suppress(Refused):
                learn(step, attachment)

    def _external_steps(self, saga: Saga) -> list[Step]:
        return [] if saga.is_compensating else list(filter(self._is_external, saga.due))

    def _is_external(self, step: Step) -> bool:
        self._learn(step)
        if step.query:
            return False
        participant = self.participants.records.get(step.participant)
        declared = (
            [a.methods.get(step.method) for a in participant.attachments] if participant else []
        )
        return step.external or any(method and method.external for method in declared)
