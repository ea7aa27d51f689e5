"""The `Monitor` service."""

from typing import Any

from coordinator.core.monitor.explaining import explain
from coordinator.core.monitor.listing import list_transactions
from coordinator.core.monitor.status import status
from coordinator.runtime.engine import Engine
from coordinator.runtime.leadership import leadership
from coordinator.server.rpc.admission import admitted
from coordinator.server.rpc.clients import Handler
from coordinator.server.rpc.operators import act
from coordinator.server.rpc.status import Context
from txcoord.v1 import monitor_pb2 as wire


def monitor_handlers(engine: Engine) -> dict[str, Handler]:
    async def get_status(_: object, context: Context) -> Any:
        report = await act(engine, context, lambda core, done: done(status(core)))
        report.MergeFrom(wire.GetStatusResponse(leadership=leadership(engine)))
        return report

    async def list_(request: wire.ListTransactionsRequest, context: Context) -> Any:
        return await act(engine, context, lambda core, done: done(list_transactions(core, request)))

    async def get(request: wire.GetTransactionRequest, context: Context) -> Any:
        who = admitted.get()
        return await act(engine, context, lambda core, done: explain(core, request, who, done))

    return {"GetStatus": get_status, "ListTransactions": list_, "GetTransaction": get}
