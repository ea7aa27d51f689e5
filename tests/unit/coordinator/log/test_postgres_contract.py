import psycopg
import pytest

from coordinator.core import Entry
from coordinator.log.postgres import PostgresLog
from tests.support.contracts.shared_log import SharedLogContract


class TestPostgresLog(SharedLogContract):
    @pytest.fixture
    def new_log(self, postgres_schema):
        return lambda: PostgresLog(postgres_schema)

    async def test_an_entry_that_only_waits_to_expire_is_stored_packed(self, log, postgres_schema):
        await log.put(Entry("key", "done", "x" * 1_000, 5))
        url, _, schema = postgres_schema.partition("?search_path=")
        with psycopg.connect(url) as connection:
            [(body,)] = connection.execute(f"select body from {schema}.txcoord_log_entries")
        assert len(body) < 100
