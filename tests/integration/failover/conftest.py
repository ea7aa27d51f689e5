import pytest

from tests.integration.failover.site import Site


@pytest.fixture
async def site(tmp_path, postgres_schema):
    site = Site(tmp_path, postgres_schema)
    yield site
    await site.close()
