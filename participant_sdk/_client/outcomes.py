"""Finds out what happened when a reply was lost."""

import asyncio

from participant_sdk._base import metrics
from participant_sdk._base.connection import ASK_AGAIN_S, Connection
from participant_sdk._base.errors import (
    CoordinatorUnavailable,
    PermissionDenied,
    TransactionInDoubt,
)
from txcoord.process.backoff import Backoff
from txcoord.v1 import coordinator_pb2 as wire

_POLL = Backoff(0.005, 0.25)


async def ask_outcome(
    connection: Connection, query: wire.GetOutcomeRequest, deadline_s: float
) -> wire.GetOutcomeResponse:
    request = wire.Request(get_outcome=query)
    return (await connection.query(request, deadline_s, ASK_AGAIN_S)).get_outcome


async def may_have_run_external(
    connection: Connection, transaction_id: str, timeout_s: float
) -> bool:
    """For a transaction that has failed. Only the coordinator sees its nested calls."""
    deadline_s = connection.now_s() + timeout_s
    query = wire.GetOutcomeRequest(transaction_id=transaction_id)
    while connection.now_s() < deadline_s:
        session = await connection.wait(deadline_s, admitted=True)
        # The coordinator may not have noticed yet that the stream which began it is gone.
        session.tell(wire.Request(abort=wire.AbortRequest(transaction_id=transaction_id)))
        response = await ask_outcome(connection, query, deadline_s)
        if response.outcome != wire.OUTCOME_PENDING:
            return response.outcome != wire.OUTCOME_ABORTED or response.failure.external
    return True


async def has_committed(connection: Connection, transaction_id: str) -> bool:
    """Raises TransactionInDoubt."""
    response = await resolve(connection, transaction_id, None, connection.timeout_s)
    return response.outcome == wire.OUTCOME_COMMITTED


async def resolve(
    connection: Connection, transaction_id: str, operation_id: str | None, timeout_s: float
) -> wire.GetOutcomeResponse:
    """Returns COMMITTED or ABORTED, or raises TransactionInDoubt."""
    query = wire.GetOutcomeRequest(transaction_id=transaction_id)
    began_s = connection.now_s()
    deadline_s = began_s + timeout_s
    polls, cause = 0, "The client was closed."
    try:
        while not connection.is_closed:
            response = await ask_outcome(connection, query, deadline_s)
            if response.outcome in (wire.OUTCOME_COMMITTED, wire.OUTCOME_ABORTED):
                return response
            now_s = connection.now_s()
            if response.outcome != wire.OUTCOME_PENDING:
                cause = response.failure.message
                break
            if now_s > began_s + timeout_s + connection.prepare_timeout_s:
                cause = "The coordinator has still not decided."
                break
            # A coordinator that answers is worth waiting for: its own timeouts will decide.
            deadline_s = now_s + _POLL.max_s + timeout_s
            await asyncio.sleep(_POLL.delay_s(polls))
            polls += 1
    except CoordinatorUnavailable:
        cause = f"The reply was lost, and the coordinator at {connection.dialer} is not answering."
    except PermissionDenied as error:
        cause = f"The reply was lost, and the coordinator now refuses this caller. {error}"
    metrics.in_doubt.inc()
    raise TransactionInDoubt(transaction_id, operation_id, cause)
