"""The `Coordinator`, `Sagas` and `Participants` services."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import EpochEnded
from coordinator.server.gate import admitted
from coordinator.server.rpc.admission import refuse
from coordinator.server.rpc.status import Context, abort_in_doubt, abort_with
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire.failures import Refused, reasons
from txcoord.wire.grpc_link import BeatingLink, GrpcLink

Handler = Callable[[Any, Context], Awaitable[Any]]


def client_handlers(engine: Engine, beats: Callable[[Context], bool]) -> dict[str, Handler]:
    def unary(kind: str) -> Handler:
        async def handle(message: Any, context: Context) -> Any:
            epoch = engine.serving()
            # Without the log, nothing definite can be said about an id that may have committed.
            if epoch is None:
                raise Refused(reasons.REASON_NOT_SERVING, engine.why_not_serving())
            try:
                reply = await epoch.ask(Request(**{kind: message}), admitted.get())
            except EpochEnded:
                await abort_in_doubt(context)
            except asyncio.CancelledError:
                if kind == "call" and message.transaction_id:
                    epoch.step(epoch.core.on_call_abandoned, message.transaction_id)
                raise
            if reply.HasField("failure"):
                if reply.failure.reason == reasons.REASON_PERMISSION_DENIED:
                    await refuse(context, reply.failure, message)
                await abort_with(context, reply.failure)
            return getattr(reply, kind)

        return handle

    def link(context: Context) -> GrpcLink[Any, Any]:
        return BeatingLink(context) if beats(context) else GrpcLink(context)

    async def exchange(_: object, context: Context) -> None:
        await engine.serve_client(link(context), admitted.get())

    async def attach(_: object, context: Context) -> None:
        await engine.serve_participant(link(context), admitted.get())

    # Each kind of request on the stream is also a method: get_outcome is GetOutcome.
    kinds = [field.name for field in Request.DESCRIPTOR.oneofs_by_name["kind"].fields]
    handlers = {kind.title().replace("_", ""): unary(kind) for kind in kinds}
    return handlers | {"Exchange": exchange, "Attach": attach}
