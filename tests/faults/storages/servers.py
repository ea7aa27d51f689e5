"""What a trial needs of each server: an empty place, and how much that holds."""

import asyncio
import secrets

from throwaway.azurite import Azurite
from throwaway.redis import RedisServer


class InRedis:
    kind = RedisServer

    def __init__(self, server):
        server.command("FLUSHALL")
        self.server = server
        self.location = server.url()

    async def row_sizes(self):
        command = self.server.command
        hashes = [command("HGETALL", key) for key in command("KEYS", "*:values")]
        listed = [command("ZRANGE", key, 0, -1) for key in command("KEYS", "*:keys")]
        assert sorted(map(sorted, hashes)) == sorted(listed), "The index and the values differ."
        return [len(key) + len(value) for rows in hashes for key, value in rows.items()]

    async def kill(self, pause_s):
        await asyncio.to_thread(self.server.kill)
        await asyncio.sleep(pause_s)
        await asyncio.to_thread(self.server.start)


class InAzure:
    kind = Azurite
    # Azurite is not durable.
    kill = None

    def __init__(self, server):
        self.server = server
        self._table = f"t{secrets.token_hex(6)}"
        self.location = f"{self._table} {server.connection_string}"

    async def row_sizes(self):
        async with self.server.client(self._table) as table:
            return [sum(map(len, entity.values())) async for entity in table.list_entities()]


PLACES = {"redis": InRedis, "azure": InAzure}
