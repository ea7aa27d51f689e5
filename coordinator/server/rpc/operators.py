"""The services for operators. Each request is a command for the core."""

from typing import Any

from coordinator.core import Command
from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import EpochEnded
from coordinator.runtime.leadership import leadership
from coordinator.server.rpc.admission import actor, admitted
from coordinator.server.rpc.clients import serving
from coordinator.server.rpc.status import Context, abort_in_doubt, abort_with
from txcoord.v1.monitor_pb2 import GetStatusResponse
from txcoord.wire.failures import Failure


async def command(engine: Engine, request: object, context: Context) -> Any:
    """Returns the core's answer, unless that is a failure."""
    epoch = await serving(engine, context)
    try:
        answer = await epoch.command(Command(request, admitted.get(), actor(context)))
    except EpochEnded:
        await abort_in_doubt(context)
    if isinstance(answer, Failure):
        await abort_with(context, answer)
    return answer


async def get_status(engine: Engine, request: object, context: Context) -> Any:
    report = await command(engine, request, context)
    report.MergeFrom(GetStatusResponse(leadership=leadership(engine)))
    return report
