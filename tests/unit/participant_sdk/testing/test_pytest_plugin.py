import re
import select
import socket
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

PAGE = (ROOT / "docs/use/testing.md").read_text()
[SETTINGS] = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
PLUGINS = 'pytest_plugins = ["participant_sdk.testing.pytest_plugin"]\n'

APPLICATION = """
import os
from participant_sdk import Client, Participant, StateStore, TransactionOption, sync
from participant_sdk.sql import Postgres

store = StateStore("state")
visits, site = store.state("visits", list[int]), Participant("site", store)
client, async_client = sync.Client(os.environ["TXCOORD_ADDRESS"]), Client()

@site.method(TransactionOption.JOIN)
async def visit() -> int:
    await visits["all"].update(lambda seen: seen.append(1))
    return len(await visits["all"].read())

def on_sql(name):
    database = Postgres(os.environ["DATABASE"])
    participant = Participant(name, database)

    @participant.method(TransactionOption.JOIN)
    async def add() -> int:
        async with database.connection() as connection:
            await connection.execute("insert into rows values ($1)", name)
            return await connection.fetchval("select count(*) from rows where name = $1", name)

    return participant

started, idle = on_sql("started"), on_sql("idle")
for participant in (site, started):
    participant.start()
"""
TESTS = """
import asyncio, os, pytest
from application import async_client, client, idle, on_sql, started
from participant_sdk import Call, CoordinatorUnavailable, sync
from participant_sdk.testing import LocalCoordinator

USUAL = os.environ["TXCOORD_ADDRESS"]
CALLS = [Call("site", "visit"), *(Call(name, "add") for name in ("started", "idle", "own"))]

@pytest.mark.parametrize("n", [1, 2, 3])
def test_each_has_a_new_log_and_the_same_stores(coordinator, n):
    assert started.is_attached or n == 1
    with idle, on_sql("own"):
        assert client.transact(CALLS, operation_id="same") == [n] * 4

@pytest.mark.parametrize("n", [4, 5])
def test_each_has_its_own_loop(coordinator, n):
    assert asyncio.run(async_client.transact(CALLS[:1])) == [n]

def test_without_the_fixture_there_is_no_coordinator():
    for each in (client, sync.Client(), sync.Client(USUAL.replace("127.0.0.1", "localhost"))):
        with pytest.raises(CoordinatorUnavailable, match="`coordinator` fixture"):
            each.outcome(operation_id="x", timeout=0.5)

def test_a_coordinator_that_a_test_starts_is_reached(coordinator):
    client.run(list, operation_id="x", request=None)
    with LocalCoordinator() as other, sync.Client(other.address) as own:
        assert own.outcome(operation_id="x") != client.outcome(operation_id="x")
"""


def run_pytest(folder, files, **variables):
    for name, text in files.items():
        (folder / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "--basetemp", folder / "inner"],
        cwd=folder,
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables},
        capture_output=True,
        text=True,
    )
    return done.stdout + done.stderr


@pytest.fixture
def developers_daemon():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener, f"127.0.0.1:{listener.getsockname()[1]}"


def test_the_manuals_tests_pass_with_the_plugin(tmp_path):
    tests = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]
    output = run_pytest(tmp_path, {"pyproject.toml": SETTINGS, "test_shop.py": tests})
    assert "2 passed" in output, output


@pytest.mark.parametrize(
    ("settings", "plugins"), [(SETTINGS, ""), ("", PLUGINS)], ids=["p", "conftest"]
)
def test_an_application_built_at_import_uses_the_fixture_and_one_database(
    settings, plugins, tmp_path, postgres, developers_daemon
):
    listener, address = developers_daemon
    postgres.query("create table rows (name text)")
    files = {
        "pyproject.toml": settings,
        "conftest.py": f"import application\n{plugins}",
        "application.py": APPLICATION,
        "test_it.py": TESTS,
    }
    output = run_pytest(
        tmp_path, files, DATABASE=postgres.url, TXCOORD_ADDRESS=address, TXCOORD_TLS="on"
    )
    assert "7 passed" in output, output
    assert select.select([listener], [], [], 0)[0] == []


def test_a_plugin_that_is_loaded_after_a_dial_stops_the_run(tmp_path, developers_daemon):
    _, address = developers_daemon
    conftest = (
        "import contextlib\nfrom participant_sdk import sync\n"
        "with contextlib.suppress(Exception):\n"
        "    sync.Client().outcome(operation_id='x', timeout=0.5)\n"
    )
    files = {"conftest.py": conftest + PLUGINS, "test_it.py": "def test_it(): pass"}
    output = run_pytest(tmp_path, files, TXCOORD_ADDRESS=address)
    assert f"dialled the coordinator at {address}" in output
    assert "passed" not in output
