"""The simulated seams keep the same contracts as the real ones."""

import asyncio
from types import SimpleNamespace

import pytest

from participant_sdk.testing.contracts import STORAGE_CHECKS
from tests.simulation.disk import Disk
from tests.simulation.log import LogData, SimulatedLog
from tests.simulation.network import Network
from tests.simulation.shared_log import Head, SimulatedSharedLog
from tests.simulation.storage import SimulatedStorage, StoreData
from tests.simulation.world import World
from tests.support.contracts.link import LinkContract
from tests.support.contracts.log import LogContract
from tests.support.contracts.shared_log import SharedLogContract


@pytest.fixture
async def simulated():
    """A world on pytest's own loop, where the suites' fixtures live."""
    world = World(0)
    world.after = asyncio.get_running_loop().call_later
    return world


class TestSimulatedLog(LogContract):
    @pytest.fixture
    def new_log(self, simulated):
        disk = Disk(simulated, "log", LogData())
        return lambda: SimulatedLog(disk)


class TestSimulatedSharedLog(SharedLogContract):
    @pytest.fixture
    def new_log(self, simulated):
        disk, head = Disk(simulated, "log", LogData()), Head()
        return lambda: SimulatedSharedLog(disk, head)


@pytest.mark.parametrize("check", STORAGE_CHECKS, ids=lambda check: check.__name__)
async def test_simulated_storage(simulated, check):
    disk = Disk(simulated, "store", StoreData())
    await check(lambda: SimulatedStorage(disk))


class TestSimulatedLink(LinkContract):
    @pytest.fixture
    async def ends(self, simulated):
        create_future = asyncio.get_running_loop().create_future
        process = SimpleNamespace(
            create_future=create_future, is_frozen=False, on_death=[], on_freeze=[]
        )
        return Network(simulated).connect(process, process, "client")
