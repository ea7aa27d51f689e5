"""A KeyValueStore in two Redis keys: a hash of the values, and a sorted set of their keys.

A version is the SHA-1 of the value, which a script can work out.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.state._redis.connection import RedisConnection
from participant_sdk.state._redis.url import RedisUrl
from participant_sdk.state.bridge import Item, KeyValueBridge

# A script that fails halfway keeps its earlier writes. So this one tries, to no effect, the second
# write of each of the others. A full memory refuses only a script's first write.
_OPEN = """
redis.call('ZADD', KEYS[2], 'XX', 0, '')
redis.call('ZREM', KEYS[2], '')
return redis.call('HLEN', KEYS[1]) - redis.call('ZCARD', KEYS[2])
"""
_IF_UNCHANGED = """
local old = redis.call('HGET', KEYS[1], ARGV[1])
if (old and redis.sha1hex(old) or '') ~= ARGV[2] then return 0 end
"""
_PUT = f"""{_IF_UNCHANGED}
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
if not old then redis.call('ZADD', KEYS[2], 0, ARGV[1]) end
return 1
"""
_DELETE = f"""{_IF_UNCHANGED}
redis.call('HDEL', KEYS[1], ARGV[1])
return redis.call('ZREM', KEYS[2], ARGV[1])
"""
# It stops at 1 MiB, since the server does nothing else meanwhile.
_SCAN = """
local found, size = {}, 0
for _, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[2], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])) do
    local value = redis.call('HGET', KEYS[1], key)
    found[#found + 1] = {key, value}
    size = size + #value
    if size > 1048576 then break end
end
return found
"""
_MAX_SCANNED = 1_000


def redis_storage(url: RedisUrl, name: str) -> KeyValueBridge:
    store = RedisStore(url, name)
    return KeyValueBridge(store, title=store.title)


class RedisStore:
    def __init__(self, url: RedisUrl, name: str) -> None:
        self.title = f'State store "{name}" in {url.title}'
        self.connection = RedisConnection(url, self.title)
        self._values, self._keys = (f"txcoord:{{{name}}}:{part}" for part in ("values", "keys"))

    async def open(self) -> None:
        self.connection.open()
        if await self._run(_OPEN):
            raise ResourceUnusable(
                f"{self.title} cannot be used: {self._values} and {self._keys} hold other data, or "
                "one was changed by hand. Choose another database number, or restore both."
            )

    async def get(self, key: str) -> Item | None:
        value = await self.connection.ask("HGET", self._values, key)
        return None if value is None else Item(key, value, _version_of(value))

    async def put(self, key: str, value: bytes, version: str | None) -> str | None:
        return _version_of(value) if await self._run(_PUT, key, version or "", value) else None

    async def delete(self, key: str, version: str) -> bool:
        return bool(await self._run(_DELETE, key, version))

    async def scan(self, start: str, end: str, limit: int) -> Sequence[Item]:
        found = await self._run(_SCAN, f"[{start}", f"({end}", min(limit, _MAX_SCANNED))
        return [Item(key.decode(), value, _version_of(value)) for key, value in found]

    async def close(self) -> None:
        await self.connection.close()

    async def _run(self, script: str, *arguments: str | bytes | int) -> Any:
        return await self.connection.ask("EVAL", script, 2, self._values, self._keys, *arguments)


def _version_of(value: bytes) -> str:
    return hashlib.sha1(value, usedforsecurity=False).hexdigest()
