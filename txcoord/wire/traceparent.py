"""Between a `CallContext` and OpenTelemetry's contexts. Needs the otel extra."""

from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from txcoord.wire.limits import MAX_TRACESTATE_LENGTH

# Not the global propagator, whose baggage may hold anything.
_W3C = TraceContextTextMapPropagator()


def current() -> tuple[str, str]:
    """The traceparent and tracestate of the running code. Both are empty outside a span."""
    carrier: dict[str, str] = {}
    _W3C.inject(carrier)
    state = carrier.get("tracestate", "")
    if len(state) > MAX_TRACESTATE_LENGTH:
        # Whole entries go, from the end, as the standard says.
        state = state[: MAX_TRACESTATE_LENGTH + 1].rpartition(",")[0]
    return carrier.get("traceparent", ""), state


def to_context(traceparent: str, tracestate: str = "") -> Context:
    return _W3C.extract({"traceparent": traceparent, "tracestate": tracestate}, Context())
