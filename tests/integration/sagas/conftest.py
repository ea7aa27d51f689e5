import pytest

from tests.integration.sagas.desk import Desk


@pytest.fixture
async def desk(world):
    desk = Desk(world, "desk")
    await world.start(desk.participant)
    return desk
