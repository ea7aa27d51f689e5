"""OpenTelemetry spans for transactions and methods. Needs the otel extra."""

from typing import TYPE_CHECKING

from participant_sdk._context import tracing

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

__all__ = ["disable", "enable"]


def enable(tracer_provider: "TracerProvider | None" = None) -> None:
    """Traces every client and participant of this process, by default with the global provider."""
    try:
        from participant_sdk._context.spans import Spans
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            'Tracing needs OpenTelemetry. In the txcoord folder, run: pip install ".[otel]"'
        ) from None
    tracing.spans = Spans(tracer_provider)


def disable() -> None:
    """Stops tracing in this process."""
    tracing.spans = None
