"""A world whose daemons share a log, all inside the test's own event loop."""

import asyncio

import aiohttp
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.core import Settings
from coordinator.log.postgres import PostgresLog
from coordinator.runtime.engine import Engine
from coordinator.server.daemon import Daemon
from tests.support.insides import Insides
from tests.support.waiting import until
from tests.support.world import World

# No stall of a loaded machine outlasts it, and no renewal comes during a test.
LONG_LEASE_S = 600


class Site(World):
    def __init__(self, folder, url):
        super().__init__(folder)
        self.url = url
        self.daemons = []

    async def add_daemon(self, url=None, *, lease_s=LONG_LEASE_S, listen="127.0.0.1:0"):
        """Later clients and participants are given its address too."""
        engine = Engine(PostgresLog(url or self.url), Settings(lease_s=lease_s))
        daemon = Daemon(engine, listen, "127.0.0.1:0", grace_s=0, security=self.security)
        self.daemons.append(await daemon.__aenter__())
        self.address = ",".join(daemon.address for daemon in self.daemons)
        return daemon

    async def remove(self, daemon):
        self.daemons.remove(daemon)
        await daemon.__aexit__()

    async def leader(self):
        return await until(lambda: next((d for d in self.daemons if d.engine.is_ready), None))

    @property
    def core(self):
        return Insides(
            next(d for d in reversed(self.daemons) if d.engine.is_ready).engine.epoch.core
        )

    async def usurp(self):
        """Starts a daemon that takes over at once. The old leader is not told."""
        # Or the leader's first write would tell it.
        await until(lambda: self.core.history.epoch.position)
        daemon = await self.add_daemon()
        daemon.engine.standby._is_free = lambda _: True
        await until(lambda: daemon.engine.is_ready)
        del daemon.engine.standby._is_free
        return daemon

    async def close(self):
        await super().close()
        for daemon in self.daemons[::-1]:
            await self.remove(daemon)


async def command(*words, token=None):
    environment = {"TXCOORD_TOKEN": token}
    return await asyncio.to_thread(CliRunner().invoke, txcoord, words, env=environment)


async def get(daemon, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.request("GET", f"http://{daemon.http_address}{path}", headers=headers) as r:
        return r.status, await r.text()
