"""A stand-in for a card processor. It honours Idempotency-Key, and can drop its replies."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

DECLINED_CARD = "4000-0002"


class Provider:
    def __init__(self) -> None:
        # By the charge's key.
        self.charges: dict[str, dict[str, str | int]] = {}
        self.refunded: set[str] = set()
        # This many of the next charges take effect, and then lose their connection.
        self.replies_to_drop = 0

    def kept_cents(self, order: str) -> int:
        return sum(
            int(charge["cents"])
            for key, charge in self.charges.items()
            if charge["order"] == order and key not in self.refunded
        )

    async def _charge(self, request: web.Request) -> web.Response:
        key, charge = request.headers["Idempotency-Key"], await request.json()
        if key in self.refunded:
            return web.json_response({"error": "the charge was cancelled"}, status=402)
        if charge["card"] == DECLINED_CARD:
            return web.json_response({"error": "the card was declined"}, status=402)
        self.charges.setdefault(key, charge)
        if self.replies_to_drop and request.transport:
            self.replies_to_drop -= 1
            request.transport.abort()
        return web.json_response({"charge": f"ch_{key[:8]}"}, status=201)

    async def _refund(self, request: web.Request) -> web.Response:
        # Also for a key that it has not seen: that charge may still be on its way.
        self.refunded.add((await request.json())["charge_key"])
        return web.json_response({})

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Listens on a free loopback port, and gives its URL."""
        app = web.Application()
        app.add_routes([web.post("/charges", self._charge), web.post("/refunds", self._refund)])
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()
