"""The switch that `tracing.enable` turns. While it is off, OpenTelemetry is not even imported."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from participant_sdk._context.spans import Spans

spans: "Spans | None" = None
