"""Starts sagas and follows them. Each request is safe to repeat, so a lost one is sent again."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import (
    CoordinatorUnavailable,
    InvalidRequest,
    PermissionDenied,
    SagaCompensated,
    TransactionInDoubt,
    to_error,
)
from participant_sdk._base.options import Call
from participant_sdk._base.saga_values import Command, Query, SagaReport, SagaStatus, read_report
from participant_sdk._base.values import codec
from participant_sdk._client import one_shot, standing
from participant_sdk._client.interactive import check_timeout
from participant_sdk._context.accounting import GRACE_S
from participant_sdk._context.scope import refuse_inside
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire import limits
from txcoord.wire.failures import reasons

_LONG_POLL_S = 30.0
_PAUSE_S = 0.05
_BUSY_S = 1.0
# Refusals that say nothing of whether an earlier request started the saga.
_SILENT_ON_EARLIER = (reasons.REASON_OVERLOADED, reasons.REASON_PERMISSION_DENIED)


@dataclass(eq=False, repr=False)
class Saga:
    """A saga that the coordinator runs. It goes on whatever happens to this object."""

    _connection: Connection
    id: str
    operation_id: str | None
    _returns: Sequence[Any] = ()

    def __repr__(self) -> str:
        return f"<Saga {self.id}>"

    async def result(self, *, timeout: float | None = None) -> list[Any]:
        """Waits, also through restarts, and returns each step's result.

        Raises SagaCompensated, or TimeoutError, which leaves the saga running.
        """
        check_timeout(timeout, is_saga=True)
        connection = self._connection
        deadline_s = connection.now_s() + (timeout or math.inf)
        while (left_s := deadline_s - connection.now_s()) > 0:
            wait_s = min(left_s, _LONG_POLL_S)
            query = wire.GetSagaRequest(
                saga_id=self.id, wait_ms=math.ceil(wait_s * 1000), brief=True
            )
            try:
                saga = await _get(connection, query, wait_s + GRACE_S)
            except CoordinatorUnavailable:
                if connection.is_closed:
                    raise
                continue
            if saga.status == wire.SAGA_STATUS_COMPLETED:
                kinds = self._returns or [Any] * len(saga.results_json)
                return list(map(codec.decode_result, saga.results_json, kinds))
            if saga.status == wire.SAGA_STATUS_COMPENSATED:
                cause = saga.cause
                raise SagaCompensated(
                    self.id, cause.step, cause.reason, cause.message, cause.error_type or None
                )
        raise TimeoutError(f"Saga {self.id} has not finished after {timeout:g} s. It goes on.")

    async def status(self) -> SagaStatus:
        """How it stands at this moment."""
        query = wire.GetSagaRequest(saga_id=self.id, brief=True)
        return SagaStatus((await _get(self._connection, query)).status)

    async def report(self) -> SagaReport:
        """How it stands, with each attempt, result and error so far."""
        return read_report(await _get(self._connection, wire.GetSagaRequest(saga_id=self.id)))


async def start(
    connection: Connection,
    steps: Sequence[Query | Command],
    operation_id: str | None,
    timeout_s: float | None,
) -> Saga:
    refuse_inside(
        "A saga cannot be part of a transaction: an abort would not stop it. "
        "Start it after the transaction, or under TransactionOption.SUPPRESS."
    )
    if operation_id is None:
        # So that the request can be repeated.
        operation_id = connection.random.randbytes(16).hex()
    request = _start_request(steps, connection.namespace.full(operation_id), timeout_s)
    if standing.unaccepted:
        await standing.check(connection, [step.participant for step in steps], None)
    deadline_s = connection.now_s() + connection.timeout_s
    may_have_started = False
    while True:
        try:
            session = connection.ready(connection.now_s()) or await connection.wait(deadline_s)
        except (CoordinatorUnavailable, PermissionDenied):
            if not may_have_started:
                raise
            break
        # The last request may still be queued, and must keep its number.
        reply = await session.ask(Request(start_saga=request), deadline_s + GRACE_S)
        if reply is None:
            may_have_started = True
        elif reply.HasField("start_saga"):
            returns = [step.returns for step in steps]
            return Saga(connection, reply.start_saga.saga_id, operation_id, returns)
        elif reply.failure.reason != reasons.REASON_NOT_SERVING and not (
            may_have_started and reply.failure.reason in _SILENT_ON_EARLIER
        ):
            raise to_error(reply.failure)
        if may_have_started and connection.now_s() >= deadline_s:
            break
        await asyncio.sleep(_PAUSE_S)
    raise SagaInDoubt("", operation_id)


class SagaInDoubt(TransactionInDoubt):
    def __str__(self) -> str:
        return (
            f'The saga of operation "{self.operation_id}" may or may not have started: the reply '
            "was lost. Repeat start_saga() with that operation id."
        )


def _start_request(
    steps: Sequence[Query | Command], operation_id: str, timeout_s: float | None
) -> wire.StartSagaRequest:
    check_timeout(timeout_s, is_saga=True)
    if not 0 < len(steps) <= limits.MAX_STEPS:
        raise InvalidRequest(f"A saga has from 1 to {limits.MAX_STEPS} steps, not {len(steps):,}.")
    request = wire.StartSagaRequest(
        operation_id=operation_id, timeout_ms=math.ceil((timeout_s or 0) * 1000)
    )
    size_bytes = 0
    for step in steps:
        if not isinstance(step, Query | Command):
            raise InvalidRequest(f"A step is a Query or a Command, not {type(step).__name__}.")
        check_timeout(step.timeout)
        message = request.steps.add(timeout_ms=math.ceil((step.timeout or 0) * 1000))
        call = Call(step.participant, step.method, step.arguments, step.returns)
        size_bytes += one_shot.fill(message, call)
        if size_bytes > limits.MAX_VALUE_BYTES:
            raise InvalidRequest("The steps are over the limit of 1 MiB in all.")
        if isinstance(step, Query):
            message.query = True
        elif step.compensate is None:
            message.irreversible = True
        else:
            codec.check_name(step.compensate, "compensation's name")
            message.compensate = step.compensate
    return request


async def find(connection: Connection, saga_id: str | None, operation_id: str | None) -> Saga:
    if (saga_id is None) == (operation_id is None):
        raise InvalidRequest("Give either saga_id or operation_id.")
    if saga_id is not None:
        codec.check_name(saga_id, "saga id")
    if operation_id is not None:
        operation_id = connection.namespace.full(operation_id)
    query = wire.GetSagaRequest(saga_id=saga_id or "", operation_id=operation_id or "", brief=True)
    saga = await _get(connection, query)
    return Saga(connection, saga.saga_id, connection.namespace.short(saga.operation_id) or None)


async def _get(
    connection: Connection, query: wire.GetSagaRequest, timeout_s: float | None = None
) -> wire.Saga:
    deadline_s = connection.now_s() + (timeout_s or connection.timeout_s)
    return (await connection.query(Request(get_saga=query), deadline_s, _BUSY_S)).get_saga.saga
