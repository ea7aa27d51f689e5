import pytest

from tests.faults.web.servers import SERVERS
from tests.faults.web.trial import run_trial


@pytest.mark.parametrize("name", SERVERS)
async def test_killed_workers_and_daemons_never_split_an_order(new_postgres, tmp_path, name):
    databases = new_postgres(), new_postgres()
    report = await run_trial(tmp_path, SERVERS[name], databases, 1, kills=2)
    assert report.kills == 2
    assert report.answers["placed"] >= 15
