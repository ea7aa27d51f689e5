"""The `Operator` service."""

from collections.abc import Callable
from typing import Any

from coordinator.core.core import Core
from coordinator.core.operator import Done, Operator
from coordinator.core.reconciling import Reconciling
from coordinator.runtime.engine import Engine
from coordinator.runtime.epoch import EpochEnded
from coordinator.server.rpc.admission import actor
from coordinator.server.rpc.clients import Handler, serving
from coordinator.server.rpc.status import Context, abort_in_doubt, abort_with
from txcoord.v1 import operator_pb2 as wire
from txcoord.v1.participant_pb2 import LogMark
from txcoord.wire.failures import Failure


async def act(
    engine: Engine,
    context: Context,
    action: Callable[[Core, Callable[[Any], None]], None],
    mark: LogMark | None = None,
) -> Any:
    """Runs an operator's action, and returns what it ends with, unless that is a failure."""
    epoch = await serving(engine, context)
    try:
        result = await epoch.act(action, mark)
    except EpochEnded:
        await abort_in_doubt(context)
    if isinstance(result, Failure):
        await abort_with(context, result)
    return result


def operator_handlers(engine: Engine) -> dict[str, Handler]:
    async def change(context: Context, action: Callable[[Operator, Done], None]) -> None:
        """Returns once the change is durable."""
        await act(engine, context, lambda core, done: action(core.operator, done))

    async def participants(request: wire.ListParticipantsRequest, context: Context) -> object:
        return (await serving(engine, context)).core.operator.participants(request.after_name)

    async def retire(request: wire.RetireParticipantRequest, context: Context) -> object:
        who, seen = actor(context), request.seen_version
        return await act(
            engine, context, lambda c, d: c.operator.retire(request.name, d, who, seen_version=seen)
        )

    async def abort(request: wire.AbortTransactionRequest, context: Context) -> object:
        await change(context, lambda o, d: o.abort(request.transaction_id, d, actor(context)))
        return wire.AbortTransactionResponse()

    async def accept(request: wire.AcceptParticipantRequest, context: Context) -> object:
        who, seen = actor(context), request.seen_version
        await change(context, lambda o, d: o.accept(request.name, d, who, seen_version=seen))
        return wire.AcceptParticipantResponse()

    async def resolve(request: wire.ResolveRequest, context: Context) -> object:
        await change(
            context,
            lambda o, d: o.resolve(
                request.transaction_id,
                request.commit,
                d,
                actor(context),
                force=request.force,
                seen_version=request.seen_version,
            ),
        )
        return wire.ResolveResponse()

    async def clear(request: wire.ClearHeuristicRequest, context: Context) -> object:
        await change(
            context,
            lambda o, d: o.clear_heuristic(
                request.transaction_id, d, actor(context), seen_version=request.seen_version
            ),
        )
        return wire.ClearHeuristicResponse()

    async def reconcile(request: wire.ReconcileRequest, context: Context) -> object:
        response = wire.ReconcileResponse()
        who = actor(context)

        def action(core: Core, done: Done) -> None:
            Reconciling(core.operator, who).reconcile(request, response, done)

        await act(engine, context, action, request.store.log)
        return response

    return {
        "ListParticipants": participants,
        "AcceptParticipant": accept,
        "RetireParticipant": retire,
        "AbortTransaction": abort,
        "Resolve": resolve,
        "ClearHeuristic": clear,
        "Reconcile": reconcile,
    }
