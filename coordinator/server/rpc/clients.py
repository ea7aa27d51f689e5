"""The `Coordinator`, `Sagas` and `Participants` services."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import Epoch, EpochEnded
from coordinator.server.rpc.admission import admitted, refuse
from coordinator.server.rpc.status import Context, abort_in_doubt, abort_with
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire.failures import fail, reasons
from txcoord.wire.grpc_link import GrpcLink

Handler = Callable[[Any, Context], Awaitable[Any]]


async def serving(engine: Engine, context: Context) -> Epoch:
    epoch = engine.serving()
    if epoch is None:
        await abort_with(context, fail(reasons.REASON_NOT_SERVING, engine.why_not_serving()))
    return epoch


def client_handlers(engine: Engine) -> dict[str, Handler]:
    def unary(kind: str) -> Handler:
        async def handle(message: Any, context: Context) -> Any:
            epoch = engine.serving()
            # Without the log, nothing definite can be said about an id that may have committed.
            if epoch is None:
                failure = fail(reasons.REASON_NOT_SERVING, engine.why_not_serving())
                await refuse(context, failure, message)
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

    async def exchange(_: object, context: Context) -> None:
        await serving(engine, context)
        await engine.serve_client(GrpcLink(context), admitted.get())

    async def attach(_: object, context: Context) -> None:
        await serving(engine, context)
        await engine.serve_participant(GrpcLink(context), admitted.get())

    return {
        "Begin": unary("begin"),
        "Call": unary("call"),
        "Commit": unary("commit"),
        "Abort": unary("abort"),
        "Transact": unary("transact"),
        "GetOutcome": unary("get_outcome"),
        "IssueTicket": unary("issue_ticket"),
        "Exchange": exchange,
        "StartSaga": unary("start_saga"),
        "GetSaga": unary("get_saga"),
        "Attach": attach,
    }
