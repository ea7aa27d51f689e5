import pytest

from participant_sdk import Call
from tests.support.waiting import until


class Pair:
    """The counters "a" and "b", which every transaction changes alike."""

    def __init__(self, world, client):
        self._world = world
        self._client = client
        self.a, self.b = world.counter("a"), world.counter("b")

    def adds(self, key="k"):
        return [Call(name, "add", {"amount": 1, "key": key}) for name in "ab"]

    async def audit(self, expected, key="k"):
        """Both sides have the value, nothing is left prepared, and the keys can be locked."""
        await until(lambda: self._world.daemon.engine.is_ready)
        await self._world.settled()
        calls = [Call(name, "get", {"key": key}) for name in "ab"]
        assert await self._client.transact(calls, exclusive=True) == [expected] * 2
        for participant in (self.a, self.b):
            assert not (await participant.resource.scan()).prepared


@pytest.fixture
async def pair(world, client):
    pair = Pair(world, client)
    await world.start(pair.a, pair.b)
    return pair
