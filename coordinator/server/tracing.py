"""Exports the coordinator's spans. They are made afterwards, from the times that the core kept."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context

from coordinator.core import SagaTrace, Trace
from txcoord.wire import traceparent

_POLL_S = 0.2
# So few at a time that no commit waits long for the event loop.
_BATCH = 16
# A collector that is down must not hold up a restart.
_EXPORT_TIMEOUT_S = 2


@contextlib.asynccontextmanager
async def exporting(traces: deque[Trace | SagaTrace], endpoint: str) -> AsyncIterator[None]:
    resource = Resource.create({"service.name": "txcoord"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer = provider.get_tracer("txcoord")

    async def record_all() -> None:
        while traces:
            for _ in range(min(_BATCH, len(traces))):
                if isinstance(trace := traces.popleft(), SagaTrace):
                    _record_saga(tracer, trace)
                else:
                    _record(tracer, trace)
            await asyncio.sleep(0)

    async def poll() -> None:
        while True:
            await record_all()
            await asyncio.sleep(_POLL_S)

    task = asyncio.create_task(poll())
    try:
        yield
    finally:
        task.cancel()
        await record_all()
        await asyncio.to_thread(provider.shutdown)


def _wall_clock() -> Callable[[float], int]:
    offset_ns = time.time_ns() - time.monotonic_ns()
    return lambda time_s: round(time_s * 1e9) + offset_ns


def _record_saga(tracer: Tracer, trace: SagaTrace) -> None:
    wall_ns = _wall_clock()
    span = tracer.start_span(
        "txcoord enqueued call" if trace.is_enqueued else "txcoord saga",
        traceparent.to_context(trace.traceparent),
        SpanKind.CONSUMER,
        {"txcoord.saga.id": trace.saga_id},
        start_time=wall_ns(trace.began_s),
    )
    for signal, began_s, ended_s in trace.waits:
        tracer.start_span(
            "txcoord wait" if signal else "txcoord sleep",
            set_span_in_context(span),
            attributes={"txcoord.signal": signal} if signal else None,
            start_time=wall_ns(began_s),
        ).end(wall_ns(ended_s))
    if trace.reason:
        span.set_status(StatusCode.ERROR)
        span.set_attribute("txcoord.saga.reason", trace.reason)
    span.end(wall_ns(trace.ended_s))


def _record(tracer: Tracer, trace: Trace) -> None:
    wall_ns = _wall_clock()
    span = tracer.start_span(
        "txcoord coordinate",
        traceparent.to_context(trace.traceparent),
        SpanKind.SERVER,
        {"txcoord.transaction.id": trace.transaction_id, "txcoord.branches": trace.branches},
        start_time=wall_ns(trace.began_s),
    )
    for name, began_s, ended_s in (
        ("txcoord prepare", trace.prepare_began_s, trace.voted_s or trace.ended_s),
        ("txcoord log write", trace.voted_s, trace.ended_s),
    ):
        if began_s and ended_s > began_s:
            phase = tracer.start_span(name, set_span_in_context(span), start_time=wall_ns(began_s))
            phase.end(wall_ns(ended_s))
    if trace.abort_reason:
        span.set_status(StatusCode.ERROR)
        span.set_attribute("txcoord.abort.reason", trace.abort_reason)
    span.end(wall_ns(trace.ended_s))
