import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.databases import installed
from tests.support.waiting import until
from throwaway import PostgresServer

PREPARE = {
    "postgres": ["begin", "insert into t values (1)", "prepare transaction 'x'"],
    "mariadb": ["xa start 'x'", "insert into t values (1)", "xa end 'x'", "xa prepare 'x'"],
}
OWNER = """
import sys, throwaway
server = throwaway.PostgresServer().__enter__()
print(server.process.pid, server.folder, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("kind", PREPARE)
def test_a_prepared_branch_survives_a_kill_and_goes_with_its_database(request, kind):
    database = request.getfixturevalue(f"private_{kind}")()
    database.query("create table t (n int)", *PREPARE[kind])
    database.server.restart(max_connections=77)
    assert database.prepared() == ["x"]
    setting = "show max_connections" if kind == "postgres" else "select @@max_connections"
    assert int(database.value(setting)) == 77
    database.drop()
    assert database.prepared() == []


async def test_a_server_does_not_outlive_an_owner_that_was_killed():
    installed(PostgresServer)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], text=True, **pipes) as owner:
        pid, folder = owner.stdout.readline().split()
        server = psutil.Process(int(pid))
        owner.kill()
    await until(lambda: not Path(folder).exists())
    await until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
