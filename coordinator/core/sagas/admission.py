"""StartSaga: one saga for an operation id, and none that is known not to fit its methods."""

from dataclasses import dataclass, field
from functools import partial
from itertools import count

import msgspec

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.base.principals import scoped, unscoped
from coordinator.core.base.records import Entry
from coordinator.core.base.settings import (
    MAX_SAGA_BYTES,
    MAX_STARTING_SAGA_BYTES,
    MAX_STARTING_SAGAS,
    SAGA_CHECK_WAIT_S,
)
from coordinator.core.participants import methods
from coordinator.core.participants.registry import Attachment
from coordinator.core.sagas.lanes import Lanes
from coordinator.core.sagas.runner import Runner
from coordinator.core.sagas.saga import Saga, Step
from coordinator.core.sagas.table import ALIAS_PREFIX, Table, decode
from coordinator.core.sagas.timers import Timers
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.one_shots import find_listable
from coordinator.core.transactions.operations import conflict, fingerprint
from txcoord.v1 import participant_pb2 as attach
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import MethodCall, Reply
from txcoord.wire import ids, limits
from txcoord.wire.failures import Failure, Refused, reasons


@dataclass(eq=False, slots=True)
class Start:
    """A request, from its arrival until its answer."""

    caller: Caller
    # Scoped to the caller's identity.
    operation_id: str
    fingerprint: str
    steps: list[Step]
    timeout_ms: int
    size_bytes: int
    # The numbers of the checks that participants have yet to answer.
    checks: list[int] = field(default_factory=list)


@dataclass
class Admission(TransactionPart):
    timers: Timers
    table: Table
    lanes: Lanes
    runner: Runner
    starting: int = 0
    _starting_bytes: int = 0
    # The requests with each operation id. The first holds it, and the rest wait their turn.
    _turns: dict[str, list[Start]] = field(default_factory=dict)
    _checks: dict[int, tuple[Start, Attachment]] = field(default_factory=dict)
    _numbers: "count[int]" = field(default_factory=count)

    def on_start(self, caller: Caller, request: wire.StartSagaRequest) -> None:
        start = _parse(caller, request)
        if self.transactions.draining:
            raise Refused(reasons.REASON_NOT_SERVING, "The coordinator is stopping.")
        if (
            self.starting >= MAX_STARTING_SAGAS
            or self._starting_bytes + start.size_bytes > MAX_STARTING_SAGA_BYTES
        ):
            raise Refused(
                reasons.REASON_OVERLOADED,
                f"Sagas that are starting at once are at the limit of {MAX_STARTING_SAGAS:,}, "
                f"or {MAX_STARTING_SAGA_BYTES >> 20} MiB.",
            )
        self.starting += 1
        self._starting_bytes += start.size_bytes
        if not start.operation_id:
            self._check(start)
            return
        turns = self._turns.setdefault(start.operation_id, [])
        turns.append(start)
        if len(turns) == 1:
            self._look_up(start)

    def _look_up(self, start: Start) -> None:
        self.effects.find_entry(ALIAS_PREFIX + start.operation_id, partial(self._found, start))

    def _found(self, start: Start, entry: Entry | None) -> None:
        if entry is None:
            self._check(start)
            return
        saga = decode(entry.body)
        for other in self._turns.pop(start.operation_id):
            same = other.fingerprint == saga.fingerprint
            self._answer(other, saga if same else conflict(start.operation_id), replayed=True)

    # Asking the participants

    def _check(self, start: Start) -> None:
        try:
            self._check_room(start)
            calls = self._calls_to_check(start)
        except Refused as refusal:
            self._end(start, refusal.failure)
            return
        for attachment, own in calls.items():
            number = next(self._numbers)
            self._checks[number] = (start, attachment)
            start.checks.append(number)
            check = attach.Check(number=number, calls=own)
            self.effects.send(attachment.peer, attach.ToParticipant(check=check))
        if calls:
            # A participant that does not answer is treated like one that is away.
            self.timers.set(start, SAGA_CHECK_WAIT_S, partial(self._create, start))
        else:
            self._create(start)

    def _calls_to_check(self, start: Start) -> dict[Attachment, list[attach.CheckedCall]]:
        calls: dict[Attachment, list[attach.CheckedCall]] = {}
        for step in start.steps:
            attachments = self.participants.known(step.participant).attachments
            # The newest process knows the methods of the newest release.
            attachment = next((a for a in reversed(attachments) if not a.leaving), None)
            if attachment is None:
                continue
            names = [step.method, step.compensate] if step.compensate else [step.method]
            for name in names:
                find_listable(attachment, name)
            step.external = attachment.methods[step.method].external
            if attachment.hello.checks:
                call = attach.CheckedCall(methods=names, arguments_json=step.arguments_json)
                calls.setdefault(attachment, []).append(call)
        return calls

    def on_checked(self, attachment: Attachment, checked: attach.Checked) -> None:
        start, asked = self._checks.get(checked.number, (None, None))
        if start is None or asked is not attachment:
            return
        del self._checks[checked.number]
        start.checks.remove(checked.number)
        if checked.HasField("failure"):
            self._stop_checking(start)
            self._end(start, methods.reported(checked.failure, attachment.participant.name))
        elif not start.checks:
            self._create(start)

    def _stop_checking(self, start: Start) -> None:
        self.timers.cancel(start)
        while start.checks:
            del self._checks[start.checks.pop()]

    # Creating

    def _check_room(self, start: Start) -> None:
        limit = self.settings.max_sagas
        if (
            len(self.table.unfinished) >= limit
            or self.table.size_bytes + start.size_bytes > MAX_SAGA_BYTES
        ):
            raise Refused(
                reasons.REASON_OVERLOADED,
                f"Unfinished sagas are at the limit of {limit:,} (--max-sagas), "
                f"or {MAX_SAGA_BYTES >> 20} MiB.",
            )
        for step in start.steps:
            lane = self.lanes.of(self.participants.known(step.participant).name)
            if len(lane.waiting) * 2 >= limit or lane.waiting_bytes * 2 >= MAX_SAGA_BYTES:
                raise Refused(
                    reasons.REASON_OVERLOADED,
                    f'{len(lane.waiting):,} sagas wait for participant "{lane.participant}", and '
                    "take up half of the room for unfinished sagas (--max-sagas).",
                )

    def _create(self, start: Start) -> None:
        self._stop_checking(start)
        try:
            self._check_room(start)
        except Refused as refusal:
            self._end(start, refusal.failure)
            return
        now_ms = self.clock.elapsed_ms
        saga = Saga(
            ids.new_saga_id(now_ms, self.random),
            unscoped(start.operation_id),
            start.fingerprint,
            start.steps,
            now_ms,
            start.timeout_ms,
            now_ms + start.timeout_ms,
            self.history.gaps,
            identity=start.caller.who.identity,
        )
        # Its first step may start at once: log writes are ordered, so nothing of it can last
        # unless this does.
        self.runner.changed(saga)
        self.effects.after_write(partial(self._end, start, saga))

    def _end(self, start: Start, ending: Saga | Failure) -> None:
        self._answer(start, ending)
        if turns := self._turns.get(start.operation_id):
            del turns[0]
            if turns:
                self._look_up(turns[0])
            else:
                del self._turns[start.operation_id]

    def _answer(self, start: Start, ending: Saga | Failure, replayed: bool = False) -> None:
        self.starting -= 1
        self._starting_bytes -= start.size_bytes
        if isinstance(ending, Failure):
            self.effects.fail(start.caller, ending)
            return
        reply = Reply(number=start.caller.number)
        reply.start_saga.saga_id = ending.id
        reply.start_saga.replayed = replayed
        self.effects.reply(start.caller, reply, Unfenced.LOGGED)


def _parse(caller: Caller, request: wire.StartSagaRequest) -> Start:
    if not 0 < len(request.steps) <= limits.MAX_STEPS:
        raise limits.invalid(
            f"A saga has from 1 to {limits.MAX_STEPS} steps, not {len(request.steps):,}."
        )
    size_bytes = request.ByteSize()
    limits.check_size(size_bytes, "The saga")
    if request.timeout_ms > limits.MAX_SAGA_TIMEOUT_S * 1000:
        raise limits.invalid("The saga's timeout is over the limit of 30 days.")
    steps = [_parse_step(index, step) for index, step in enumerate(request.steps)]
    digest = ""
    if request.operation_id:
        limits.check_name(request.operation_id, "operation id")
        calls = [
            MethodCall(participant=s.participant, method=s.method, arguments_json=s.arguments_json)
            for s in steps
        ]
        undoing = msgspec.json.encode([(step.compensate, step.query) for step in steps])
        digest = fingerprint(calls, undoing.decode())
    timeout_ms = request.timeout_ms or round(limits.DEFAULT_SAGA_TIMEOUT_S * 1000)
    operation_id = scoped(caller.who.identity, request.operation_id)
    return Start(caller, operation_id, digest, steps, timeout_ms, size_bytes)


def _parse_step(index: int, step: wire.SagaStep) -> Step:
    limits.check_name(step.participant, "participant name")
    limits.check_name(step.method, "method name")
    if step.compensate:
        limits.check_name(step.compensate, "compensation's name")
    elif not (step.irreversible or step.query):
        raise limits.invalid(
            f"Step {index} ({step.participant}.{step.method}) does not say how it is undone. "
            "Set compensate, irreversible or query."
        )
    arguments_json = step.arguments_json
    methods.check_arguments(arguments_json)
    if arguments_json and not arguments_json.lstrip().startswith("{"):
        raise limits.invalid(f"The arguments of step {index} must be a JSON object.")
    return Step(
        step.participant, step.method, arguments_json, step.compensate, step.query, step.timeout_ms
    )
