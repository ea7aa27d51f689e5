import pytest

from coordinator.log.postgres import PostgresLog
from tests.support.contracts.shared_log import SharedLogContract


class TestPostgresLog(SharedLogContract):
    @pytest.fixture
    def new_log(self, postgres_schema):
        return lambda: PostgresLog(postgres_schema)
