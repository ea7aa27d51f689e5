import os

import pytest

from tests.support.world import World

pytest_plugins = ["tests.support.databases"]

# A developer's own settings must not send a test to their deployment.
for _name in [name for name in os.environ if name.startswith("TXCOORD_")]:
    del os.environ[_name]


@pytest.fixture
async def world(tmp_path):
    world = World(tmp_path)
    await world.start_daemon()
    yield world
    await world.close()


@pytest.fixture
async def client(world):
    return await world.client()
