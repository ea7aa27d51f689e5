"""Checks calls, and says what a method's option means for each kind of caller."""

from coordinator.core.base.effects import Caller, ProtocolViolation
from coordinator.core.base.settings import MAX_TRACEPARENT_LENGTH
from coordinator.core.participants.registry import Attachment
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import CallContext, MethodCall, Reply
from txcoord.wire import limits
from txcoord.wire.failures import Failure, Refused, fail, reasons

JOINING = (
    wire.TRANSACTION_OPTION_JOIN,
    wire.TRANSACTION_OPTION_CREATE_OR_JOIN,
    wire.TRANSACTION_OPTION_SUPPORTED,
)
CREATING = (wire.TRANSACTION_OPTION_CREATE, wire.TRANSACTION_OPTION_CREATE_OR_JOIN)


def find_method(attachment: Attachment, name: str) -> wire.Method:
    method = attachment.methods.get(name)
    if method is None:
        limits.check_name(name, "method name")
        raise Refused(
            reasons.REASON_UNKNOWN_METHOD,
            f'Participant "{attachment.participant.name}" has no method "{name}". '
            f"It has: {', '.join(attachment.methods) or 'none'}.",
        )
    return method


def check_not_outdated(attachment: Attachment, name: str) -> None:
    """For a replica that has a branch already. New transactions then avoid such replicas."""
    participant = attachment.participant
    if name not in attachment.methods and any(name in a.methods for a in participant.attachments):
        participant.missed_method = name
        raise Refused(
            reasons.REASON_PARTICIPANT_UNAVAILABLE,
            f'The transaction is on a replica of "{participant.name}" that lacks "{name}", which '
            "another replica has. Run it again.",
        )


def not_allowed(attachment: Attachment, method: wire.Method) -> Refused:
    option = wire.TransactionOption.Name(method.option).removeprefix("TRANSACTION_OPTION_")
    name = f"{attachment.participant.name}.{method.name}"
    message = f"{name} is {option}, so it cannot run in a transaction."
    return Refused(reasons.REASON_TRANSACTION_NOT_ALLOWED, message)


def lone_write(call: MethodCall) -> Failure:
    return fail(
        reasons.REASON_TRANSACTION_REQUIRED,
        f"{call.participant}.{call.method} writes, and was called outside a transaction. A thread "
        "or a pool does not inherit one: use asyncio.to_thread(), or "
        "contextvars.copy_context().run(). To let the method commit by itself, declare it "
        "TransactionOption.CREATE_OR_JOIN.",
    )


def check_arguments(arguments_json: str) -> None:
    if arguments_json:
        limits.check_json(arguments_json, "The arguments")


def check_context(context: CallContext) -> None:
    # It is kept and passed on, and unknown fields could make it too large for another's stream.
    context.DiscardUnknownFields()
    if context.depth >= limits.MAX_CALL_DEPTH:
        raise limits.invalid(f"Calls are nested deeper than the limit of {limits.MAX_CALL_DEPTH}.")
    if len(context.traceparent) > MAX_TRACEPARENT_LENGTH:
        raise limits.invalid(f"The traceparent is over {MAX_TRACEPARENT_LENGTH} characters.")
    if len(context.tracestate) > limits.MAX_TRACESTATE_LENGTH:
        raise limits.invalid(f"The tracestate is over {limits.MAX_TRACESTATE_LENGTH} characters.")
    if context.parent_id:
        limits.check_transaction_id(context.parent_id)


def narrow(outer: CallContext | None, inner: CallContext) -> CallContext:
    """The context of a call: it can add to its transaction's restrictions, never lift them."""
    if outer is None:
        return inner
    return CallContext(
        read_only=outer.read_only or inner.read_only,
        exclusive=outer.exclusive or inner.exclusive,
        depth=max(outer.depth, inner.depth),
        parent_id=outer.parent_id or inner.parent_id,
        detached=outer.detached if outer.parent_id else inner.detached,
        traceparent=inner.traceparent or outer.traceparent,
        tracestate=(inner if inner.traceparent else outer).tracestate,
    )


def call_reply(caller: Caller, result: wire.Result) -> Reply:
    if len(result.results_json) != 1:
        raise ProtocolViolation("The wrong number of results.")
    result_json = result.results_json[0]
    limits.check_size(len(result_json.encode()), "The result")
    limits.check_json(result_json, "The result")
    reply = Reply(number=caller.number)
    reply.call.result_json = result_json
    return reply


def awaited_by(context: CallContext | None) -> str:
    """The id of the transaction that waits for this work, or nothing."""
    return "" if context is None or context.detached else context.parent_id


_REPORTABLE_REFUSALS = (
    reasons.REASON_INVALID_REQUEST,
    reasons.REASON_UNKNOWN_PARTICIPANT,
    reasons.REASON_UNKNOWN_METHOD,
    reasons.REASON_TRANSACTION_REQUIRED,
    reasons.REASON_TRANSACTION_NOT_ALLOWED,
    reasons.REASON_OVERLOADED,
)


def reported(failure: Failure, source: str) -> Failure:
    """A peer's failure, made safe to pass on: bounded, and never a claim about a decision."""
    reason = failure.reason
    if reason == reasons.REASON_NEEDS_SEPARATE_PREPARE or (
        reason >= reasons.REASON_INVALID_REQUEST and reason not in _REPORTABLE_REFUSALS
    ):
        reason = reasons.REASON_APPLICATION_ERROR
    safe = fail(
        reason,
        failure.message or f"No reason was given by {source}.",
        retryable=failure.retryable,
        error_type=failure.error_type,
    )
    safe.declined, safe.misfit = failure.declined, failure.misfit
    safe.nested = reason == reasons.REASON_OVERLOADED
    return safe
