"""The services for operators. Each request is a command for the core."""

from functools import partial
from typing import Any

from coordinator.core import Command
from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import EpochEnded
from coordinator.runtime.leadership import leadership
from coordinator.server.rpc.admission import actor, admitted
from coordinator.server.rpc.clients import Handler, serving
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


def operator_handlers(engine: Engine) -> dict[str, Handler]:
    names = ["ListParticipants", "AcceptParticipant", "RetireParticipant", "AbortTransaction"]
    names += ["Resolve", "ClearHeuristic", "Reconcile"]
    return dict.fromkeys(names, partial(command, engine))


def saga_operator_handlers(engine: Engine) -> dict[str, Handler]:
    names = ["ListSagas", "RetrySaga", "ResumeSagas", "CancelSaga", "MarkStepDone"]
    return dict.fromkeys(names, partial(command, engine))


def monitor_handlers(engine: Engine) -> dict[str, Handler]:
    ask = partial(command, engine)

    async def get_status(request: object, context: Context) -> Any:
        report = await ask(request, context)
        report.MergeFrom(GetStatusResponse(leadership=leadership(engine)))
        return report

    return {"GetStatus": get_status, "ListTransactions": ask, "GetTransaction": ask}
