"""Calls whose caller brings no transaction: they get one of their own, or run without."""

from dataclasses import dataclass, field
from functools import partial

from coordinator.core import methods
from coordinator.core.clock import Clock
from coordinator.core.deciding import Transactions, reported
from coordinator.core.effects import Caller, Effects
from coordinator.core.lifecycle import Lifecycle
from coordinator.core.roster import Attachment, Member, Roster
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import participant_pb2 as attach
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused, fail, reasons


@dataclass(eq=False, slots=True)
class OutsideCall:
    caller: Caller
    member: Member
    deadline_s: float
    size_bytes: int
    # None while it waits for the participant, or for the log.
    attachment: Attachment | None
    # A transaction that waits for it.
    parent_id: str


@dataclass
class OutsideCalls:
    clock: Clock
    effects: Effects
    roster: Roster
    transactions: Transactions
    lifecycle: Lifecycle
    open: dict[int, OutsideCall] = field(default_factory=dict)

    def on_call(self, caller: Caller, request: wire.CallRequest) -> None:
        limits.check_size(request.ByteSize(), "The request")
        methods.check_arguments(request.arguments_json)
        methods.check_context(request.options.context)
        deadline_s = self.clock.now_s + self.transactions.timeout_s(request.options)
        self._route(caller, request, deadline_s)

    def _route(
        self, caller: Caller, request: wire.CallRequest, deadline_s: float, is_logged: bool = False
    ) -> None:
        member = self.roster.known(request.participant)
        call = wire.MethodCall(
            participant=member.name, method=request.method, arguments_json=request.arguments_json
        )
        if attachment := member.pick():
            method = methods.find_method(attachment, request.method)
            if method.option == attach.TRANSACTION_OPTION_JOIN:
                raise Refused(
                    reasons.REASON_TRANSACTION_REQUIRED,
                    f"{member.name}.{method.name} is JOIN, so call it inside a transaction.",
                )
            if method.option in methods.CREATING:
                options = request.options
                options.timeout_ms = max(1, round((deadline_s - self.clock.now_s) * 1000))
                self.lifecycle.run_alone(caller, request.new_transaction_id, call, options, method)
                return
        size_bytes = request.ByteSize()
        self.transactions.check_room(size_bytes, request.options)
        self.roster.check_room(member)
        number = next(self.lifecycle.invocation_numbers)
        context = request.options.context
        awaits_log = bool(attachment and method.external and context.parent_id and not is_logged)
        if awaits_log:
            again = partial(self._resume, number, request, True)
            self.lifecycle.externals.log_call(context.parent_id, context, again)
            attachment = None
        entry = self.open[number] = OutsideCall(
            caller, member, deadline_s, size_bytes, attachment, methods.awaited_by(context)
        )
        self._account(entry, 1)
        self.clock.wake_at(deadline_s)
        if awaits_log:
            return
        if attachment is None:
            member.parked[entry] = partial(self._resume, number, request)
        else:
            invoke = attach.Invoke(number=number, calls=[call], context=context)
            self.effects.messages[attachment.peer].append(attach.ToParticipant(invoke=invoke))

    def _resume(self, number: int, request: wire.CallRequest, is_logged: bool = False) -> None:
        if number not in self.open:
            return
        entry = self._remove(number)
        try:
            self._route(entry.caller, request, entry.deadline_s, is_logged)
        except Refused as refusal:
            self.effects.fail(entry.caller, refusal.failure)

    def on_result(self, attachment: Attachment, result: attach.Result) -> None:
        entry = self.open.get(result.number)
        if entry is None or entry.attachment is not attachment:
            return
        if result.HasField("failure"):
            self._fail(result.number, reported(result.failure, entry.member.name))
            return
        try:
            self.effects.replies[entry.caller.peer].append(methods.call_reply(entry.caller, result))
        except Refused as refusal:
            self.effects.fail(entry.caller, refusal.failure)
        self._remove(result.number)

    def fail_calls_on(self, attachment: Attachment) -> None:
        for number, entry in list(self.open.items()):
            if entry.attachment is attachment:
                self._cut(number, reasons.REASON_PARTICIPANT_UNAVAILABLE, "its stream ended")

    def sweep(self) -> None:
        for number, entry in list(self.open.items()):
            if not self.clock.is_due(entry.deadline_s):
                continue
            if entry.attachment is None:
                absence = entry.member.absence()
                self._fail(number, fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, absence))
            else:
                self._cut(number, reasons.REASON_TRANSACTION_TIMEOUT, "the call timed out")

    def _cut(self, number: int, reason: reasons.Reason.ValueType, cause: str) -> None:
        message = (
            f'No result from "{self.open[number].member.name}": {cause}. '
            "The method ran outside any transaction, so it may have had effects."
        )
        self._fail(number, fail(reason, message, retryable=False))

    def _fail(self, number: int, failure: Failure) -> None:
        self.effects.fail(self._remove(number).caller, failure)

    def _remove(self, number: int) -> OutsideCall:
        entry = self.open.pop(number)
        entry.member.parked.pop(entry, None)
        self._account(entry, -1)
        return entry

    def _account(self, entry: OutsideCall, sign: int) -> None:
        self.transactions.outside_calls += sign
        self.transactions.open_bytes += sign * entry.size_bytes
        if entry.attachment is not None:
            entry.member.load += sign
