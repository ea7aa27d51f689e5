"""Between `CallContext.traceparent` and OpenTelemetry's contexts. Needs the otel extra."""

from opentelemetry.context import Context
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# Not the global propagator, whose baggage may hold anything.
_W3C = TraceContextTextMapPropagator()


def current() -> str:
    """Empty unless the running code is in a sampled span, so that the rest cost nobody anything."""
    carrier: dict[str, str] = {}
    if get_current_span().get_span_context().trace_flags.sampled:
        _W3C.inject(carrier)
    return carrier.get("traceparent", "")


def to_context(traceparent: str) -> Context:
    return _W3C.extract({"traceparent": traceparent}, Context())
