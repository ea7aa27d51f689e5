"""The `Sagas` service."""

from typing import Any

from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import EpochEnded
from coordinator.server.rpc.admission import admitted
from coordinator.server.rpc.clients import Handler, serving
from coordinator.server.rpc.status import Context, abort_in_doubt, abort_with
from txcoord.v1.coordinator_pb2 import Request


def saga_handlers(engine: Engine) -> dict[str, Handler]:
    def unary(kind: str) -> Handler:
        async def handle(message: Any, context: Context) -> Any:
            epoch = await serving(engine, context)
            try:
                reply = await epoch.ask(Request(**{kind: message}), admitted.get())
            except EpochEnded:
                await abort_in_doubt(context)
            if reply.HasField("failure"):
                await abort_with(context, reply.failure)
            return getattr(reply, kind)

        return handle

    return {"StartSaga": unary("start_saga"), "GetSaga": unary("get_saga")}
