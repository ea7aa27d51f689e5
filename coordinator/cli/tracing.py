"""`serve --otlp-endpoint`. OpenTelemetry is imported only if it is given."""

import contextlib
from urllib.parse import urlsplit

import click

from coordinator.runtime.engine import Engine

_PATH = "/v1/traces"


def collector_url(text: str) -> str:
    with contextlib.suppress(ValueError):
        url = urlsplit(text.strip())
        if url.username is not None:
            raise click.BadParameter("Put credentials in OTEL_EXPORTER_OTLP_HEADERS instead.")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path=url.path.rstrip("/") or _PATH).geturl()
    raise click.BadParameter("Give a URL such as http://127.0.0.1:4318.")


def traced(engine: Engine, endpoint: str | None) -> contextlib.AbstractAsyncContextManager[None]:
    if endpoint is None:
        return contextlib.nullcontext()
    try:
        from coordinator.server.tracing import exporting
    except ModuleNotFoundError:
        raise click.UsageError(
            '--otlp-endpoint needs OpenTelemetry. In the txcoord folder, run: pip install ".[otel]"'
        ) from None
    return exporting(engine.stats.traces, endpoint)
