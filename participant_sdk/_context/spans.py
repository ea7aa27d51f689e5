"""Makes the SDK's spans. They hold ids, names and reasons, and never a value or a message."""

import contextlib
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider, get_tracer, use_span

from participant_sdk._base.errors import AlreadyCommitted, TransactionAborted, to_error
from participant_sdk._context.accounting import LocalTransaction
from txcoord.v1.coordinator_pb2 import CallContext, Request
from txcoord.v1.participant_pb2 import Invoke, Replay
from txcoord.v1.saga_pb2 import EnqueuedCall, StartSagaRequest
from txcoord.wire import traceparent
from txcoord.wire.failures import Failure

T = TypeVar("T")
Begun = TypeVar("Begun", bound=LocalTransaction)

_ID = "txcoord.transaction.id"


class Spans:
    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = get_tracer("txcoord", tracer_provider=provider)

    def stamp(self, context: CallContext | EnqueuedCall | StartSagaRequest) -> None:
        """Makes the current span the parent of whatever the request leads to."""
        parent, state = traceparent.current()
        if parent:
            context.traceparent, context.tracestate = parent, state

    def block(self) -> "BlockSpan":
        return BlockSpan(self._tracer.start_span("txcoord transaction", kind=SpanKind.CLIENT))

    async def one_shot(
        self, request: Request, attempt: Awaitable[Sequence[str] | Failure]
    ) -> Sequence[str] | Failure:
        is_call = request.HasField("call")
        name = "txcoord call" if is_call else "txcoord transact"
        with _ending(self._tracer.start_span(name, kind=SpanKind.CLIENT)) as span:
            try:
                ending = await attempt
            finally:
                own_id = request.call.new_transaction_id or request.transact.transaction_id
                span.set_attribute(_ID, own_id)
            if isinstance(ending, Failure):
                _mark(span, to_error(ending))
            return ending

    async def method(self, participant: str, name: str, invoke: Invoke, run: Awaitable[T]) -> T:
        if not invoke.context.traceparent:
            return await run
        span = self._tracer.start_span(
            f"{participant}/{name}",
            traceparent.to_context(invoke.context.traceparent, invoke.context.tracestate),
            SpanKind.SERVER,
            {
                "txcoord.participant": participant,
                "txcoord.method": name,
                _ID: invoke.transaction_id,
            },
        )
        with _ending(span):
            return await run

    def replay(self, participant: str, replay: Replay) -> AbstractContextManager[Span]:
        span = self._tracer.start_span(
            f"{participant}/{replay.method}",
            traceparent.to_context(replay.traceparent, replay.tracestate),
            SpanKind.SERVER,
            {
                "txcoord.participant": participant,
                "txcoord.method": replay.method,
                "txcoord.saga.id": replay.saga_id,
                "txcoord.saga.step": len(replay.history),
            },
        )
        return _ending(span)


class BlockSpan:
    """Of a transaction whose begin, body and end may each run in a different task."""

    def __init__(self, span: Span) -> None:
        self._span = span

    def current(self) -> AbstractContextManager[Span]:
        return _current(self._span)

    async def begin(self, beginning: Awaitable[Begun]) -> Begun:
        try:
            with self.current():
                transaction = await beginning
        except BaseException as error:
            self.end_by(error)
            raise
        self._span.set_attribute(_ID, transaction.id)
        return transaction

    async def end_with(self, committing: Awaitable[None]) -> None:
        with _ending(self._span):
            await committing

    def end_by(self, error: BaseException) -> None:
        # A replayed operation is a success.
        if not isinstance(error, AlreadyCommitted):
            _mark(self._span, error)
        self._span.end()


def _current(span: Span) -> AbstractContextManager[Span]:
    # An exception's message may quote arguments.
    return use_span(span, record_exception=False, set_status_on_exception=False)


@contextlib.contextmanager
def _ending(span: Span) -> Iterator[Span]:
    try:
        with _current(span):
            yield span
    except BaseException as error:
        _mark(span, error)
        raise
    finally:
        span.end()


def _mark(span: Span, error: BaseException) -> None:
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", type(error).__name__)
    if isinstance(error, TransactionAborted):
        span.set_attribute("txcoord.abort.reason", str(error.reason))
