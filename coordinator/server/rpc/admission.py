"""Puts the gate in front of a gRPC handler. No handler is served in any other way."""

import inspect
import time
from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import unquote

from google.protobuf.descriptor import MethodDescriptor

from coordinator.core import RULES, Actor, Principal
from coordinator.server.gate import Gate, admitted
from coordinator.server.local_users import Connection
from coordinator.server.rpc.status import Context, abort_with
from txcoord.wire.addresses import split_address
from txcoord.wire.failures import Failure, Refused, reasons
from txcoord.wire.grpc_link import ADMITTED, CLAIMED_NAME, HEARTBEAT


def actor(context: Context) -> Actor:
    """The caller, for the audit record."""
    who = admitted.get()
    return Actor(who.identity, who.token_id, _origin(context), time.time_ns() // 1_000_000)


def _origin(context: Context) -> str:
    return context.peer().partition(":")[2].replace("%5B", "[").replace("%5D", "]")


def _connection(context: Context, host: str, port: int) -> Connection:
    """gRPC names only the caller's end. On loopback, the other is where it listens."""
    caller = split_address(_origin(context))
    if host == "localhost":
        host = "::1" if ":" in caller[0] else "127.0.0.1"
    return Connection(caller, (host, port))


def guarded(
    gate: Gate,
    listening: Callable[[], tuple[str, int]],
    beats: Callable[[Context], bool],
    method: MethodDescriptor,
    handler: Any,
) -> Any:
    action = f"{method.containing_service.name}.{method.name}"
    if action in RULES and RULES[action].is_public:
        return handler

    def admit(context: Context) -> Principal:
        return gate.admit(_token(context), action, lambda: _connection(context, *listening()))

    async def unary(message: Any, context: Context) -> Any:
        try:
            admit(context)
            return await handler(message, context)
        except Refused as refusal:
            await refuse(context, refusal.failure, message)

    async def stream(messages: Any, context: Context) -> None:
        try:
            who = admit(context)
            gate.check_serving()
            async with gate.while_welcome(who):
                # Tells a dialler that it is admitted, before it has sent anything.
                keys = (ADMITTED, HEARTBEAT) if beats(context) else (ADMITTED,)
                await context.send_initial_metadata(tuple((key, "1") for key in keys))
                if inspect.isasyncgenfunction(handler):
                    async for response in handler(messages, context):
                        await context.write(response)
                else:
                    await handler(messages, context)
        except Refused as refusal:
            is_unknown = refusal.failure.reason == reasons.REASON_UNAUTHENTICATED
            if is_unknown and action == "Participants.Attach":
                name = dict(context.invocation_metadata() or ()).get(CLAIMED_NAME, "")
                gate.note_turned_away(_origin(context), unquote(str(name)), _token(context))
            await refuse(context, refusal.failure, None)

    return stream if method.server_streaming else unary


def _token(context: Context) -> str | None:
    for key, value in context.invocation_metadata() or ():
        if key == "authorization":
            scheme, _, token = str(value).strip().partition(" ")
            return token.strip() if scheme.lower() == "bearer" else ""
    return None


async def refuse(context: Context, failure: Failure, message: object) -> NoReturn:
    """Refusing a caller says nothing of what an earlier request did under the same id."""
    await abort_with(context, failure, in_doubt=bool(getattr(message, "transaction_id", "")))
