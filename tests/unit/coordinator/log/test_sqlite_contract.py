import pytest

from coordinator.log.sqlite import SqliteLog
from tests.support.contracts.log import LogContract


class TestSqliteLog(LogContract):
    @pytest.fixture
    def new_log(self, tmp_path):
        return lambda: SqliteLog(tmp_path)
