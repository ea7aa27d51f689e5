import pytest

from tests.support.databases import PooledDatabase, pooling
from tests.support.sql import ON_POSTGRES, Site
from tests.support.world import World


@pytest.fixture
def chosen_pooler(request, postgres_server):
    with pooling(postgres_server, request.config.getoption("pooler")) as pooler:
        yield pooler


@pytest.fixture
def new_database(request, driver):
    create = request.getfixturevalue("new_postgres" if driver in ON_POSTGRES else "new_mariadb")
    if driver not in ON_POSTGRES or not request.config.getoption("pooler"):
        return create
    pooler = request.getfixturevalue("chosen_pooler")

    def create_pooled():
        database = create()
        return PooledDatabase(database.server, database.name, pooler)

    return create_pooled


@pytest.fixture
def database(new_database):
    return new_database()


@pytest.fixture
async def world(new_database, tmp_path):
    """Ends before the databases do."""
    world = World(tmp_path)
    await world.start_daemon()
    yield world
    await world.close()


@pytest.fixture
def site(world, driver, database):
    return Site(world, driver, database)


@pytest.fixture(autouse=True)
def short_timers(monkeypatch):
    monkeypatch.setattr("coordinator.core.transactions.confirmations.LAZY_WRITE_S", 0.02)
    monkeypatch.setattr(
        "coordinator.core.transactions.confirmations.FIRST_CONFIRMATION_RETRY_S", 0.2
    )
    monkeypatch.setattr("participant_sdk.sql._resource.store._FORGET_EVERY_S", 0.02)
    monkeypatch.setattr("participant_sdk._participant.in_doubt._RESCAN_S", 0.1)
    monkeypatch.setattr("participant_sdk._participant.in_doubt._TICK_S", 0.05)
