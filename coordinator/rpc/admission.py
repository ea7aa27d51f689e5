"""Puts the gate in front of a gRPC handler. No handler is served in any other way."""

import inspect
import time
from contextvars import ContextVar
from typing import Any, NoReturn

from google.protobuf.descriptor import MethodDescriptor

from coordinator.core.access import RULES, Principal
from coordinator.core.audit import Actor
from coordinator.gate import Gate
from coordinator.rpc.status import Context, abort_with
from txcoord.failures import Failure, Refused
from txcoord.grpc_link import ADMITTED

# Who made the call that the running task serves.
admitted: ContextVar[Principal] = ContextVar("admitted")


def actor(context: Context) -> Actor:
    """The caller, for the audit record."""
    who = admitted.get()
    origin = context.peer().partition(":")[2].replace("%5B", "[").replace("%5D", "]")
    return Actor(who.identity, who.token_id, origin, time.time_ns() // 1_000_000)


def guarded(gate: Gate, method: MethodDescriptor, handler: Any) -> Any:
    action = f"{method.containing_service.name}.{method.name}"
    if action in RULES and RULES[action].is_public:
        return handler

    async def unary(message: Any, context: Context) -> Any:
        try:
            admitted.set(gate.admit(_token(context), action))
        except Refused as refusal:
            await refuse(context, refusal.failure, message)
        return await handler(message, context)

    async def stream(messages: Any, context: Context) -> None:
        try:
            admitted.set(who := gate.admit(_token(context), action))
            gate.check_serving()
            async with gate.while_welcome(who):
                # Tells a dialler that it is admitted, before it has sent anything.
                await context.send_initial_metadata(((ADMITTED, "1"),))
                if inspect.isasyncgenfunction(handler):
                    async for response in handler(messages, context):
                        await context.write(response)
                else:
                    await handler(messages, context)
        except Refused as refusal:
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
