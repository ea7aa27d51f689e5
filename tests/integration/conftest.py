import pytest

from tests.support.secured import SecuredWorld


@pytest.fixture
async def secured(tmp_path):
    world = SecuredWorld(tmp_path)
    await world.start_daemon()
    yield world
    await world.close()
