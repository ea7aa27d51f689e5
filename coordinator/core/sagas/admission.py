"""Starts sagas: one for an operation id, and none past the limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.base.settings import (
    MAX_SAGA_BYTES,
    MAX_STARTING_SAGA_BYTES,
    MAX_STARTING_SAGAS,
)
from coordinator.core.sagas import parsing
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.runner import Runner
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.table import Table
from coordinator.core.sagas.vetting import Case, Draft, Vetting
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.operations import conflict
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import Reply
from txcoord.wire import ids
from txcoord.wire.failures import Failure, Refused, reasons


@dataclass
class Admission(TransactionPart):
    table: Table
    lanes: Lanes
    vetting: Vetting
    runner: Runner
    starting: int = 0
    _starting_bytes: int = 0

    def on_start(self, caller: Caller, request: wire.StartSagaRequest) -> None:
        draft = Draft(parsing.saga(request, caller.who.identity), request.ByteSize())
        if self.transactions.draining:
            raise Refused(reasons.REASON_NOT_SERVING, "The coordinator is stopping.")
        self.stats.disk.check_new_work()
        if (
            self.starting >= MAX_STARTING_SAGAS
            or self._starting_bytes + draft.size_bytes > MAX_STARTING_SAGA_BYTES
        ):
            raise _full(
                f"Sagas that are starting at once are at the limit of {MAX_STARTING_SAGAS:,}, "
                f"or {MAX_STARTING_SAGA_BYTES >> 20} MiB."
            )
        self.starting += 1
        self._starting_bytes += draft.size_bytes
        case = Case([draft], None)
        case.done = partial(self._take_turn, caller, case)
        self.vetting.open(case)

    def _take_turn(self, caller: Caller, case: Case, failure: Failure | None) -> None:
        if self.effects.has_room_for(size_bytes := case.drafts[0].size_bytes):
            self._vetted(caller, case, failure)
        else:
            self.effects.await_room(size_bytes, partial(self._vetted, caller, case, failure))

    def _vetted(self, caller: Caller, case: Case, failure: Failure | None) -> None:
        self.vetting.close(case)
        [draft], reply = case.drafts, Reply(number=caller.number)
        try:
            if failure is None or draft.earlier is not None:
                failure = None
                self.check([draft])
                if draft.earlier is None:
                    self.stats.disk.check_write(self.effects.write_bytes + draft.size_bytes)
        except Refused as refusal:
            failure = refusal.failure
        if failure is not None:
            reply.failure.CopyFrom(failure)
        elif draft.earlier is not None:
            reply.start_saga.saga_id, reply.start_saga.replayed = draft.earlier.id, True
        else:
            self.start(draft.saga, ids.new_saga_id(self.clock.elapsed_ms, self.random))
            self.runner.changed(draft.saga)
            reply.start_saga.saga_id = draft.saga.id
        answer = partial(self._answer, caller, draft, reply)
        if (draft.earlier or draft.saga).id in self.table.unfinished:
            self.effects.after_write(answer)
        else:
            self.effects.after_fence(answer)

    def _answer(self, caller: Caller, draft: Draft, reply: Reply) -> None:
        self.starting -= 1
        self._starting_bytes -= draft.size_bytes
        self.effects.reply(caller, reply, Unfenced.LOGGED)

    def check(self, drafts: Sequence[Draft], is_from_step: bool = False) -> None:
        """Raises Refused unless all of them can start now.

        Steps get twice the room, or a full queue of calls that enqueue could never drain.
        """
        for draft in drafts:
            if draft.earlier is not None and draft.earlier.fingerprint != draft.saga.fingerprint:
                failure = conflict(draft.saga.operation_id)
                raise Refused(failure.reason, failure.message)
        new = [draft for draft in drafts if draft.earlier is None]
        table, scale = self.table, 2 if is_from_step else 1
        limit, limit_bytes = self.settings.max_sagas * scale, MAX_SAGA_BYTES * scale
        if new and table.size_bytes + sum(draft.size_bytes for draft in new) > limit_bytes:
            raise _full(f"Sagas and enqueued calls are at the limit of {limit_bytes >> 20} MiB.")
        calls = [draft.saga.steps[0].participant for draft in new if draft.saga.is_enqueued]
        if calls and table.call_count + len(calls) > limit:
            raise _full(f"Enqueued calls are at the limit of {limit:,} (--max-sagas).")
        for name in dict.fromkeys(calls):
            if (
                table.calls_to[name] + calls.count(name) > (limit + 1) // 2
                or table.call_bytes_to[name] * 2 >= limit_bytes
            ):
                raise _full(_half(table.calls_to[name], "enqueued calls", name))
        sagas = [draft.saga for draft in new if not draft.saga.is_enqueued]
        if sagas and len(table.unfinished) - table.call_count + len(sagas) > limit:
            raise _full(f"Unfinished sagas are at the limit of {limit:,} (--max-sagas).")
        for saga in sagas:
            for step in [saga.function] if saga.function else saga.steps:
                lane = self.lanes.by_participant.get(step.participant)
                if lane and (
                    len(lane.waiting) * 2 >= limit or lane.waiting_bytes * 2 >= limit_bytes
                ):
                    raise _full(_half(len(lane.waiting), "sagas", step.participant))

    def start(self, saga: Saga, saga_id: str) -> None:
        """Makes it a saga of this log. It is still to be saved."""
        now_ms = self.clock.elapsed_ms
        saga.id, saga.started_ms, saga.gaps = saga_id, now_ms, self.history.gaps
        if saga.is_enqueued:
            saga.sequence = self.table.last_sequence = self.table.last_sequence + 1
            if saga.steps[0].due_ms:
                saga.steps[0].due_ms += now_ms
        else:
            saga.restart_deadline(now_ms)
            self.vetting.on_started(saga)


def _half(number: int, what: str, participant: str) -> str:
    return (
        f'{number:,} {what} wait for participant "{participant}", which may take up only half of '
        "the room for them (--max-sagas)."
    )


def _full(message: str) -> Refused:
    return Refused(reasons.REASON_OVERLOADED, message)
