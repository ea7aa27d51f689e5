"""Calls whose caller brings no transaction: they get one of their own, or run without."""

from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.effects import Caller, Unfenced
from coordinator.core.participants import methods
from coordinator.core.participants.registry import Attachment, ParticipantRecord
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.lifecycle import Lifecycle
from coordinator.core.transactions.routing import Router
from coordinator.core.transactions.transaction import Routed
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused, fail, reasons


@dataclass(eq=False, slots=True)
class StandaloneCall(Routed):
    caller: Caller
    participant: ParticipantRecord
    deadline_s: float
    size_bytes: int
    # A transaction that waits for it.
    parent_id: str
    # None while it waits for the participant, or for the log.
    attachment: Attachment | None = None


@dataclass
class StandaloneCalls(TransactionPart):
    lifecycle: Lifecycle
    router: Router
    open: dict[int, StandaloneCall] = field(default_factory=dict)

    def on_call(self, caller: Caller, request: wire.CallRequest) -> None:
        limits.check_size(request.ByteSize(), "The request")
        methods.check_arguments(request.arguments_json)
        methods.check_context(request.options.context)
        deadline_s = self.clock.now_s + self.transactions.timeout_s(request.options)
        participant = self.participants.known(request.participant)
        parent_id = methods.awaited_by(request.options.context)
        entry = StandaloneCall(caller, participant, deadline_s, request.ByteSize(), parent_id)
        self._route(entry, request)

    def _route(self, entry: StandaloneCall, request: wire.CallRequest) -> None:
        participant, options, context = entry.participant, request.options, request.options.context
        call = wire.MethodCall(
            participant=participant.name,
            method=request.method,
            arguments_json=request.arguments_json,
        )
        if attachment := participant.offering([request.method]):
            method = methods.find_method(attachment, request.method)
            if method.option == attach.TRANSACTION_OPTION_JOIN:
                raise Refused(
                    reasons.REASON_TRANSACTION_REQUIRED,
                    f"{participant.name}.{method.name} is JOIN, so call it inside a transaction.",
                )
            if method.option in methods.CREATING:
                options.timeout_ms = max(1, round((entry.deadline_s - self.clock.now_s) * 1000))
                self.lifecycle.run_alone(entry.caller, request, call, method)
                return
        self.transactions.check_room(entry.size_bytes, options)
        self.participants.check_room(participant)
        if entry.size_bytes > self.settings.bytes.small:
            self.transactions.shares.check(participant.name, entry.size_bytes)
        number = next(self.router.numbers)
        if attachment is None or (method.external and context.parent_id and not entry.is_logged):
            again = partial(self._resume, number, request)
            absent = None if attachment else participant
            self.router.hold(entry, absent, context.parent_id, context, again)
        else:
            participant.pass_turn(attachment)
            entry.attachment = attachment
            invoke = self.router.send(attachment, context, None)
            invoke.number = number
            invoke.calls.append(call)
        self.open[number] = entry
        self._account(entry, 1)
        self.clock.wake_at(entry.deadline_s)

    def _resume(self, number: int, request: wire.CallRequest) -> None:
        entry = self._remove(number)
        try:
            self._route(entry, request)
        except Refused as refusal:
            self.effects.fail(entry.caller, refusal.failure, Unfenced.NOT_DONE)

    def on_result(self, attachment: Attachment, result: attach.Result) -> None:
        entry = self.open.get(result.number)
        if entry is None or entry.attachment is not attachment:
            return
        if result.HasField("failure"):
            self._fail(result.number, methods.reported(result.failure, entry.participant.name))
            return
        try:
            reply = methods.call_reply(entry.caller, result)
        except Refused as refusal:
            self._fail(result.number, refusal.failure)
        else:
            self.effects.reply(self._remove(result.number).caller, reply, Unfenced.PROVISIONAL)

    def fail_calls_on(self, attachment: Attachment) -> None:
        for number, entry in list(self.open.items()):
            if entry.attachment is attachment:
                self._cut(number, reasons.REASON_PARTICIPANT_UNAVAILABLE, "its stream ended")

    def sweep(self) -> None:
        for number, entry in list(self.open.items()):
            if not self.clock.is_due(entry.deadline_s):
                continue
            if entry.attachment is None:
                absence = entry.participant.absence()
                self._fail(number, fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, absence))
            else:
                self._cut(number, reasons.REASON_TRANSACTION_TIMEOUT, "the call timed out")

    def _cut(self, number: int, reason: reasons.Reason.ValueType, cause: str) -> None:
        message = (
            f'No result from "{self.open[number].participant.name}": {cause}. '
            "The method ran outside any transaction, so it may have had effects."
        )
        self._fail(number, fail(reason, message, retryable=False))

    def _fail(self, number: int, failure: Failure) -> None:
        entry = self._remove(number)
        entry.cancel()
        self.effects.fail(entry.caller, failure, Unfenced.PROVISIONAL)

    def _remove(self, number: int) -> StandaloneCall:
        entry = self.open.pop(number)
        self._account(entry, -1)
        return entry

    def _account(self, entry: StandaloneCall, sign: int) -> None:
        self.transactions.standalone_calls += sign
        self.transactions.open_bytes += sign * entry.size_bytes
        if entry.size_bytes > self.settings.bytes.small:
            self.transactions.shares.used_bytes[entry.participant.name] += sign * entry.size_bytes
        if entry.attachment is not None:
            entry.participant.load += sign
