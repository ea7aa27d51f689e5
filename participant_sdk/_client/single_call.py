"""One call: in the ambient transaction if its method joins, and otherwise by itself (rule 8)."""

import math
from typing import Any

from participant_sdk._base.calls import check_timeout, fill
from participant_sdk._base.connection import Connection
from participant_sdk._base.options import Call
from participant_sdk._base.values import codec
from participant_sdk._client import one_shot, standing
from participant_sdk._context import tracing
from participant_sdk._context.accounting import lost
from participant_sdk._context.scope import scope_variable
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire.failures import reasons


async def send(connection: Connection, call: Call, timeout_s: float | None) -> Any:
    scope = scope_variable.get()
    transaction = scope.transaction
    if transaction is None:
        return await one_shot.call_outside(connection, call, timeout_s, scope)
    # A call that was made outside the transaction is not counted yet.
    transaction.start_call()
    try:
        try:
            if timeout_s is not None:
                check_timeout(timeout_s)
            request = Request()
            fill(message := request.call, call, is_bound=False)
            if standing.needs_check():
                await standing.check(connection, (message.participant,), timeout_s)
            message.transaction_id, message.join_only = transaction.id, True
            if scope.depth or scope.read_only or scope.exclusive:
                message.options.context.CopyFrom(scope.to_wire())
            if tracing.spans is not None:
                tracing.spans.stamp(message.options.context)
            deadline_s = math.inf if timeout_s is None else connection.now_s() + timeout_s
            reply = await transaction.ask(connection, request, deadline_s)
            if reply.HasField("call"):
                return codec.decode_result(reply.call.result_json, call.returns)
            if reply.failure.reason != reasons.REASON_DOES_NOT_JOIN:
                # The coordinator may have forgotten a transaction that never asked to commit.
                unknown = reply.failure.reason == reasons.REASON_OUTCOME_UNKNOWN
                transaction.doom(lost() if unknown else reply.failure)
                raise transaction.error()
        except BaseException as error:
            transaction.doom_by(error)
            raise
        return await one_shot.call_outside(connection, call, timeout_s, scope)
    finally:
        transaction.end_work()
