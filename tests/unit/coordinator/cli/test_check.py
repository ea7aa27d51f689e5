"""`serve --check` fails where a start would, and `ready` asks as a client does."""

import socket
import sys

import pytest

from tests.integration.failover.site import command
from tests.unit.coordinator.cli.test_config import check


def test_a_collector_without_its_extra_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "coordinator.server.tracing", None)
    done = check("--data-dir", tmp_path, "--otlp-endpoint", "http://127.0.0.1:4318")
    assert (done.exit_code, "needs OpenTelemetry" in done.stderr) == (2, True)


@pytest.mark.parametrize(("folder", "words"), [(".", "corrupt"), ("log.sqlite/a", "no folder")])
def test_a_log_that_could_not_be_opened_fails(tmp_path, folder, words):
    (tmp_path / "log.sqlite").write_text("not a database" * 100)
    done = check("--data-dir", tmp_path / folder)
    assert (done.exit_code, words in done.stderr) == (1, True)


def test_a_database_that_cannot_be_reached_fails(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://ida:hunter2@127.0.0.1:{closed.getsockname()[1]}/log"
        done = check("--data-dir", tmp_path, "--log", url)
    assert (done.exit_code, "hunter2" in done.output) == (1, False)


def test_it_makes_no_folder(tmp_path):
    assert check("--data-dir", tmp_path / "a/b").exit_code == 0
    assert not list(tmp_path.iterdir())


async def test_the_port_and_the_log_of_a_running_daemon_pass(world):
    words = ["--listen", world.address, "--data-dir", str(world.folder / "log")]
    assert (await command("serve", "--check", *words)).exit_code == 0


async def test_ready_asks_at_an_address(world):
    assert (await command("ready", "--address", world.address)).stdout == "ready\n"
    await world.stop_daemon()
    assert (await command("ready", "--address", world.address)).exit_code == 1
