"""A cluster whose coordinators each reach one database through a proxy of their own."""

import asyncio
from urllib.parse import urlsplit

from tests.faults.cluster import Cluster
from tests.faults.proxy import Proxy
from tests.support.waiting import until

DAEMONS = ("first", "second", "third")


class FailoverCluster(Cluster):
    """`url` may list several hosts. The proxies are for the first."""

    def __init__(self, folder, url, *, daemons=2, lease="1s", **options):
        log_options = ("--lease", lease, "--data-dir", folder / "daemons")
        super().__init__(folder, coordinators=DAEMONS[:daemons], log_options=log_options, **options)
        self._url = url
        self._host = urlsplit(url).netloc.rpartition("@")[2].split(",")[0]
        port = int(self._host.rpartition(":")[2])
        self.database_proxies = {name: Proxy(port) for name in self.coordinators}

    async def __aenter__(self):
        for proxy in self.database_proxies.values():
            await proxy.__aenter__()
        return await super().__aenter__()

    async def __aexit__(self, *_):
        await super().__aexit__()
        await asyncio.gather(*(proxy.__aexit__() for proxy in self.database_proxies.values()))

    def start(self, name, *options):
        if proxy := self.database_proxies.get(name):
            options = (*options, "--log", self._url.replace(self._host, proxy.address, 1))
        super().start(name, *options)

    async def leader(self, besides=None):
        async def find():
            for name in self.coordinators:
                if name != besides and (await self.metrics(name)).get("ready"):
                    return name
            return None

        return await until(find)
