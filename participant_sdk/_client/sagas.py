"""Starts sagas and follows them. Each request is safe to repeat, so a lost one is sent again."""

import asyncio
import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, cast

from participant_sdk._base import calls
from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import (
    CoordinatorUnavailable,
    InvalidRequest,
    PermissionDenied,
    SagaCompensated,
    SagaFinished,
    TransactionInDoubt,
    TransactionNotAllowed,
    to_error,
)
from participant_sdk._base.options import Call, Result
from participant_sdk._base.saga_values import ListedStep, SagaReport, SagaStatus, read_report
from participant_sdk._base.values import codec
from participant_sdk._client import standing
from participant_sdk._context import tracing
from participant_sdk._context.accounting import GRACE_S, LocalTransaction
from participant_sdk._context.follow_ups import TOO_OLD
from participant_sdk._context.scope import ambient_transaction, leave_to_coordinator, refuse_inside
from txcoord.v1 import saga_pb2 as wire
from txcoord.v1.coordinator_pb2 import Reply, Request
from txcoord.wire import ids, limits
from txcoord.wire.failures import reasons

_LONG_POLL_S = 30.0
_PAUSE_S = 0.05
_BUSY_S = 1.0
# Refusals that say nothing of whether an earlier request took effect.
_SILENT_ON_EARLIER = (reasons.REASON_OVERLOADED, reasons.REASON_PERMISSION_DENIED)
_NO_CANCEL_INSIDE = (
    "cancel() cannot be part of a transaction: an abort would not take it back. Call it from "
    "on_commit(), or send the saga a signal on which it raises."
)


@dataclass(eq=False, repr=False)
class Saga(Generic[Result]):
    """A saga that the coordinator runs. It goes on whatever happens to this object."""

    _connection: Connection
    id: str
    operation_id: str | None
    # The type of each step's result, or of the function's.
    _returns: Sequence[Any] = ()
    # The transaction that started it, until the coordinator has been asked about it.
    _started_in: LocalTransaction | None = None

    def __repr__(self) -> str:
        return f"<Saga {self.id}>"

    async def result(self, *, timeout: float | None = None) -> Result:
        """Waits, also through restarts, for what the function returns, or for a list's results.

        Raises SagaCompensated, or TimeoutError, which leaves the saga running.
        """
        calls.check_timeout(timeout, is_saga=True)
        connection = self._connection
        deadline_s = connection.now_s() + (timeout or math.inf)
        while (left_s := deadline_s - connection.now_s()) > 0:
            wait_s = min(left_s, _LONG_POLL_S)
            try:
                saga = await self._get(wait_s=wait_s)
            except CoordinatorUnavailable:
                if connection.is_closed:
                    raise
                continue
            if saga.status == wire.SAGA_STATUS_COMPLETED:
                return cast(Result, self._read_result(saga))
            if saga.status == wire.SAGA_STATUS_COMPENSATED:
                cause = saga.cause
                raise SagaCompensated(
                    self.id, cause.step, cause.reason, cause.message, cause.error_type or None
                )
        raise TimeoutError(f"Saga {self.id} has not finished after {timeout:g} s. It goes on.")

    def _read_result(self, saga: wire.Saga) -> Any:
        if saga.HasField("function"):
            return codec.decode_result(saga.result_json, *self._returns or [Any])
        kinds = self._returns or [Any] * len(saga.results_json)
        return list(map(codec.decode_result, saga.results_json, kinds))

    async def status(self) -> SagaStatus:
        """How it stands at this moment."""
        return SagaStatus((await self._get()).status)

    async def report(self) -> SagaReport:
        """How it stands, with each attempt, result and error so far."""
        return read_report(await self._get(brief=False))

    async def signal(
        self, name: str, value: object = None, *, signal_id: str | None = None
    ) -> None:
        """Gives the value to a wait for that name, now or later. Returns once that is durable.

        In a transaction, it is sent if, and only if, that commits. The saga takes one signal with
        each `signal_id`. Raises SagaFinished.
        """
        if transaction := ambient_transaction():
            transaction.check_open()
            transaction.start_work()
            try:
                await self._signal_with(transaction, _signal_request(name, value, signal_id))
            except BaseException as error:
                transaction.doom_by(error)
                raise
            finally:
                transaction.end_work()
            return
        if signal_id is None:
            signal_id = self._connection.random.randbytes(16).hex()
        request = _signal_request(name, value, signal_id)
        request.saga_id = await self._true_id()
        if not await _send(self._connection, Request(signal_saga=request)):
            advice = f'Repeat signal() with signal_id="{signal_id}".'
            raise SagaInDoubt("", self.operation_id, f"got the signal. {advice}")

    async def _signal_with(
        self, transaction: LocalTransaction, request: wire.SignalSagaRequest
    ) -> None:
        # The commit decides, but the caller can answer better if it hears here.
        if self._started_in is None or self._started_in.id != transaction.id:
            saga = await self._get()
            if saga.status == wire.SAGA_STATUS_COMPLETED or saga.HasField("cause"):
                ending = "turned back" if saga.HasField("cause") else "completed"
                raise SagaFinished(f"Saga {self.id} has already {ending}.")
        request.saga_id = self.id
        leave_to_coordinator(transaction, request)

    async def cancel(self) -> None:
        """Turns it back, and returns once that is durable. `result` waits for the compensations.

        Raises SagaFinished if it has completed, and InvalidRequest if it cannot be undone.
        """
        refuse_inside(_NO_CANCEL_INSIDE)
        request = wire.CancelOwnSagaRequest(saga_id=await self._true_id())
        if not await _send(self._connection, Request(cancel_own_saga=request)):
            raise SagaInDoubt("", self.operation_id, "turned back. Repeat cancel().")

    async def _true_id(self) -> str:
        if self._started_in is not None:
            await self._get()
        return self.id

    async def _get(self, *, wait_s: float = 0, brief: bool = True) -> wire.Saga:
        query = wire.GetSagaRequest(wait_ms=math.ceil(wait_s * 1000), brief=brief)
        if self._started_in is None:
            query.saga_id = self.id
        elif self._started_in.is_closed:
            # That may have started a saga before, which keeps its own id.
            query.operation_id = self._connection.namespace.full(self.operation_id or "")
        else:
            raise TransactionNotAllowed(
                "This saga does not exist until its transaction commits. Use it after that."
            )
        saga = await _get(self._connection, query, wait_s and wait_s + GRACE_S)
        self.id, self._started_in = saga.saga_id, None
        return saga


class SagaInDoubt(TransactionInDoubt):
    def __str__(self) -> str:
        saga = f'saga of operation "{self.operation_id}"' if self.operation_id else "saga"
        return f"The reply was lost, so the {saga} may or may not have {self.args[2]}"


def _signal_request(name: str, value: object, signal_id: str | None) -> wire.SignalSagaRequest:
    codec.check_name(name, "signal's name")
    if signal_id is not None:
        codec.check_name(signal_id, "signal id")
    value_json = codec.encode_bound(value, "The value")
    return wire.SignalSagaRequest(name=name, value_json=value_json, signal_id=signal_id or "")


def plan_of(steps: Call | Iterable[ListedStep]) -> Call | list[ListedStep]:
    if isinstance(steps, Call):
        return steps
    if not isinstance(steps, Iterable):
        kind = type(steps).__name__
        raise InvalidRequest(f"A saga is the Call of its function, or a list of steps, not {kind}.")
    return list(steps)


async def start(
    connection: Connection,
    plan: Call | Sequence[ListedStep],
    operation_id: str | None,
    timeout_s: float | None,
) -> Saga:
    if operation_id is None:
        # So that the request can be repeated.
        operation_id = connection.random.randbytes(16).hex()
    transaction = ambient_transaction()
    try:
        full_id = connection.namespace.full(operation_id)
        request, returns = _start_request(plan, full_id, timeout_s)
        if standing.needs_check():
            names = [request.function.participant, *(step.participant for step in request.steps)]
            await standing.check(connection, names, None)
        if transaction is not None:
            leave_to_coordinator(transaction, request)
            saga_id = ids.saga_id_in(transaction.id, full_id)
            return Saga(connection, saga_id, operation_id, returns, transaction)
    except Exception as error:
        if transaction is not None:
            transaction.doom_by(error)
        raise
    reply = await _send(connection, Request(start_saga=request))
    if reply is None:
        raise SagaInDoubt("", operation_id, "started. Repeat start_saga() with that operation id.")
    return Saga(connection, reply.start_saga.saga_id, operation_id, returns)


async def _send(connection: Connection, request: Request) -> Reply | None:
    """None if it may or may not have taken effect."""
    deadline_s = connection.now_s() + connection.timeout_s
    may_have_run = False
    while True:
        try:
            session = connection.ready(connection.now_s()) or await connection.wait(deadline_s)
        except (CoordinatorUnavailable, PermissionDenied):
            if not may_have_run:
                raise
            return None
        if not (session.latest.takes_follow_ups or may_have_run) and _is_new(request):
            raise InvalidRequest(TOO_OLD)
        reply = await session.ask(request, deadline_s + GRACE_S)
        if reply is None:
            may_have_run = True
        elif not reply.HasField("failure"):
            return reply
        elif reply.failure.reason != reasons.REASON_NOT_SERVING and not (
            may_have_run and reply.failure.reason in _SILENT_ON_EARLIER
        ):
            raise to_error(reply.failure)
        if may_have_run and connection.now_s() >= deadline_s:
            return None
        await asyncio.sleep(_PAUSE_S)
        # The last request may still be queued, and must keep its number.
        request = copy.deepcopy(request)


def _is_new(request: Request) -> bool:
    """An older coordinator would ignore it, or run a group's steps one by one."""
    steps = request.start_saga.steps
    return not steps or any(s.with_previous or s.as_declared or s.HasField("wait") for s in steps)


def _start_request(
    plan: Call | Sequence[ListedStep], operation_id: str, timeout_s: float | None
) -> tuple[wire.StartSagaRequest, list[Any]]:
    """With the types of its results."""
    calls.check_timeout(timeout_s, is_saga=True)
    request = wire.StartSagaRequest(
        operation_id=operation_id, timeout_ms=math.ceil((timeout_s or 0) * 1000)
    )
    if tracing.spans is not None:
        tracing.spans.stamp(request)
    if isinstance(plan, Call):
        calls.fill(request.function, plan)
        return request, [plan.returns]
    written = [each for step in plan for each in calls.write_step(step)]
    if not 0 < len(written) <= limits.MAX_STEPS:
        count = len(written)
        raise InvalidRequest(f"A saga has from 1 to {limits.MAX_STEPS} steps, not {count:,}.")
    calls.check_total(steps := [message for message, _ in written])
    request.steps.extend(steps)
    return request, [returns for _, returns in written]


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
