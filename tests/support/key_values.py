"""Places for a journaled state store: a key-value store in memory, and tables in Azurite.

`azure_table` is a client for a table that does not exist yet. List it before `world`.
"""

import asyncio
import secrets

import pytest

from participant_sdk.state.bridge import Item
from tests.support.databases import installed
from tests.support.programs import unavailable
from throwaway.server import ServerFailed


class MemoryKeyValues:
    """As weak as the contract allows: a version is the value itself, and pages are short."""

    def __init__(self, data):
        self.data = data

    async def open(self):
        pass

    async def close(self):
        pass

    async def reading(self, action):
        await asyncio.sleep(0)
        return action()

    async def writing(self, key, action):
        await asyncio.sleep(0)
        return action()

    def _item(self, key):
        return Item(key, self.data[key], self.data[key]) if key in self.data else None

    async def get(self, key):
        return await self.reading(lambda: self._item(key))

    async def scan(self, start, end, limit):
        def look():
            keys = sorted(key for key in self.data if start <= key < end)
            return [self._item(key) for key in keys[: (limit + 1) // 2]]

        return await self.reading(look)

    async def put(self, key, value, version):
        assert key.isascii() and len(key) <= 512 and 0 < len(value) <= 64 << 10

        def swap():
            if self.data.get(key) != version:
                return None
            self.data[key] = value
            return value

        return await self.writing(key, swap)

    async def delete(self, key, version):
        return await self.writing(
            key, lambda: self.data.get(key) == version and bool(self.data.pop(key))
        )


@pytest.fixture(scope="session")
def azurite():
    # The Azure client is slow to import.
    from throwaway.azurite import Azurite

    try:
        installed(Azurite).install()
    except ServerFailed as error:
        unavailable(str(error))
    with Azurite() as server:
        yield server


@pytest.fixture
async def azure_table(azurite):
    async with azurite.client(f"t{secrets.token_hex(6)}") as client:
        yield client
        await client.delete_table()
