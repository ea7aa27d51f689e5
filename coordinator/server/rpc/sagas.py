"""The `Sagas` and `SagaOperator` services."""

from collections.abc import Callable
from typing import Any

from coordinator.core.audit import Actor
from coordinator.core.sagas import Sagas
from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import EpochEnded
from coordinator.server.rpc.admission import actor, admitted
from coordinator.server.rpc.clients import Handler, serving
from coordinator.server.rpc.operators import act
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


def saga_operator_handlers(engine: Engine) -> dict[str, Handler]:
    def handler(pick: Callable[[Sagas], Callable[[Any, Any, Actor], None]]) -> Handler:
        async def handle(request: Any, context: Context) -> Any:
            by = actor(context)
            return await act(engine, context, lambda c, done: pick(c.sagas)(request, done, by))

        return handle

    async def list_sagas(request: Any, context: Context) -> Any:
        who = admitted.get()
        return await act(engine, context, lambda c, d: c.sagas.reports.on_list(request, d, who))

    return {
        "ListSagas": list_sagas,
        "RetrySaga": handler(lambda sagas: sagas.operator.retry),
        "ResumeSagas": handler(lambda sagas: sagas.operator.resume),
        "CancelSaga": handler(lambda sagas: sagas.operator.cancel),
        "MarkStepDone": handler(lambda sagas: sagas.operator.mark_done),
    }
