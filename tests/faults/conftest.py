import pytest

from tests.faults.cluster import Cluster


@pytest.fixture
async def cluster(tmp_path):
    async with Cluster(tmp_path, hooks=[("tests.faults.programs:redial_quickly",)]) as cluster:
        yield cluster
