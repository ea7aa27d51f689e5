"""Serves metrics, probes and pages from the event loop, so a stalled loop fails them all."""

from typing import cast

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from coordinator.runtime.engine import Engine, Role
from coordinator.server.certificates import Certificates
from coordinator.server.gate import Gate
from coordinator.server.security import Security
from coordinator.server.web.listener import Listener
from coordinator.server.web.metrics import EngineCollector
from coordinator.server.web.pages import Pages
from coordinator.server.web.protection import protect, server_logger
from txcoord.wire.addresses import is_loopback


class WebServer:
    def __init__(self, engine: Engine, certificates: Certificates | None, address: str) -> None:
        """`address` is where participants attach."""
        self._engine = engine
        self._registry = CollectorRegistry()
        self._registry.register(EngineCollector(engine, certificates))
        ProcessCollector(registry=self._registry)
        self.app = app = web.Application()
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        Pages(engine, certificates, address, app)
        app.on_response_prepare.append(_close_after)
        self._listener: Listener | None = None
        self._runner = web.AppRunner(app, access_log=None, logger=server_logger, shutdown_timeout=1)

    async def start(self, host: str, port: int, gate: Gate, security: Security) -> int:
        """Returns the port. Raises OSError if the address cannot be bound."""
        # Elsewhere every page needs a token, which a browser never sends under another name.
        protect(self.app, gate, security.http_hosts if is_loopback(host) else None)
        await self._runner.setup()
        context = security.certificates.http_context() if security.certificates else None
        self._listener = Listener(cast(web.Server, self._runner.server), context)
        return self._listener.start(host, port)

    async def stop(self) -> None:
        if self._listener is not None:
            await self._listener.stop()
        await self._runner.cleanup()

    async def _metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": content_type})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readiness(self, _: web.Request) -> web.Response:
        if self._engine.is_ready:
            return web.Response(text="ready\n")
        is_standby = self._engine.role is Role.STANDBY
        return web.Response(status=503, text="standby\n" if is_standby else "not ready\n")


async def _close_after(_: web.Request, response: web.StreamResponse) -> None:
    response.force_close()
    # The headers are made by now.
    response.headers["Connection"] = "close"
