import asyncio
import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from coordinator.cli.demo.cluster import free_addresses
from tests.support.paths import ROOT
from tests.support.programs import require_program
from tests.support.secured import SecuredWorld
from txcoord.process import systemd

DEPLOY = ROOT / "deploy"
UNITS = ["txcoord.service", "txcoord-participant@.service"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's.")


def installed(name):
    """The unit, with this environment in place of /opt/txcoord."""
    text = (DEPLOY / "systemd" / name).read_text()
    return text.replace("/opt/txcoord/bin", str(Path(sys.executable).parent))


def analyze(*arguments):
    program = require_program("systemd-analyze", "systemd")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", UNITS)
def test_unit_is_valid_and_scores_2_or_better(tmp_path, name):
    unit = tmp_path / name
    text = installed(name) + (installed("tls.conf") if name == "txcoord.service" else "")
    unit.write_text(text)
    # Without this option a misspelt key would pass.
    verify = ("verify", "--recursive-errors=no", "--man=no", unit)
    score = ("security", "--offline=true", "--threshold=20", unit)
    for check in (verify, score):
        done = analyze(*check)
        assert done.returncode == 0, done.stdout + done.stderr

    unit.write_text(text.replace("DynamicUser", "DynamicUsr").replace("SystemCallFilter", "#"))
    assert analyze(*verify).returncode and analyze(*score).returncode


@contextlib.contextmanager
def started(command, environment, **keywords):
    with subprocess.Popen(command, env=environment, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def hear(listener, state):
    """Skips what comes first."""
    while state not in listener.recv(4096).decode().split("\n"):
        pass


def setting(name, key):
    return re.search(rf"^{key}=(.*)", installed(name), re.MULTILINE)[1]


def test_units_own_command_reports_ready_alive_and_stopping(tmp_path, notify_socket):
    listener, environment = notify_socket
    address, http_address = free_addresses(2)
    environment |= {"TXCOORD_LISTEN": address, "TXCOORD_HTTP_LISTEN": http_address}
    environment["STATE_DIRECTORY"] = str(tmp_path)
    command = shlex.split(setting(UNITS[0], "ExecStart").replace("%d", str(DEPLOY)))
    with started(command, environment) as process:
        hear(listener, "READY=1")
        with socket.create_connection(http_address.split(":")) as probe:
            probe.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
            assert b" 200 " in probe.recv(4096)
        assert (tmp_path / "log.sqlite").exists()
        for _ in range(3):
            hear(listener, "WATCHDOG=1")
        process.send_signal(signal.SIGTERM)
        hear(listener, "STOPPING=1")
        assert process.wait() == 0


def test_daemon_that_cannot_recover_never_reports_ready(tmp_path, notify_socket):
    listener, environment = notify_socket
    (tmp_path / "log.sqlite").write_text("not a database" * 100)
    listen = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
    command = [sys.executable, "-m", "coordinator", "serve", *listen, "--data-dir", tmp_path]
    assert subprocess.run(command, env=environment).returncode == 1
    assert set(drain(listener)) <= {"WATCHDOG=1"}


def drain(listener):
    heard = []
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            heard.append(listener.recv(4096).decode())
    listener.settimeout(60)
    return heard


async def test_stalled_event_loop_starves_the_watchdog(notify_socket, monkeypatch):
    listener, environment = notify_socket
    monkeypatch.setenv("NOTIFY_SOCKET", environment["NOTIFY_SOCKET"])
    monkeypatch.setenv("WATCHDOG_USEC", "20000")
    async with systemd.watchdog():
        await asyncio.sleep(0)
        assert drain(listener) == ["WATCHDOG=1"]
        time.sleep(0.1)  # The stall, five times the limit.
        assert drain(listener) == []
        await asyncio.to_thread(hear, listener, "WATCHDOG=1")


async def test_abstract_socket_works_and_another_processes_watchdog_is_left_alone(monkeypatch):
    name = f"txcoord-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        monkeypatch.setenv("WATCHDOG_USEC", "20000")
        monkeypatch.setenv("WATCHDOG_PID", str(os.getppid()))
        async with systemd.watchdog():
            await asyncio.sleep(0)
            systemd.notify("READY=1")
        assert drain(listener) == ["READY=1"]


async def test_participant_reports_to_systemd_and_takes_its_token_from_a_credential(
    tmp_path, notify_socket
):
    listener, environment = notify_socket
    world = SecuredWorld(tmp_path)
    async with contextlib.AsyncExitStack() as stack:
        await world.start_daemon()
        stack.push_async_callback(world.close)
        (tmp_path / "token").write_text(await world.token("bank", "participant"))
        name, value = setting(UNITS[1], "Environment").replace("%d", str(tmp_path)).split("=")
        environment |= {name: value, "TXCOORD_ADDRESS": world.address}
        command = [sys.executable, "-m", "coordinator.cli.demo.bank", "bank", "data"]
        process = stack.enter_context(started(command, environment, cwd=tmp_path))

        for state in ("READY=1", "WATCHDOG=1"):
            await asyncio.to_thread(hear, listener, state)
        client = await world.client_of("ida")
        assert await client.call("bank", "balance", account="ida") == 1000
        process.send_signal(signal.SIGTERM)
        await asyncio.to_thread(hear, listener, "STOPPING=1")
        assert await asyncio.to_thread(process.wait) == 0


async def test_participant_whose_credential_is_revoked_exits_for_a_new_copy(
    tmp_path, notify_socket
):
    listener, environment = notify_socket
    async with contextlib.AsyncExitStack() as stack:
        await (world := SecuredWorld(tmp_path)).start_daemon()
        stack.push_async_callback(world.close)
        (tmp_path / "token").write_text(token := await world.token("bank", "participant"))
        environment |= {
            "CREDENTIALS_DIRECTORY": str(tmp_path),
            "TXCOORD_TOKEN_FILE": str(tmp_path / "token"),
            "TXCOORD_ADDRESS": world.address,
        }
        command = [sys.executable, "-m", "coordinator.cli.demo.bank", "bank", "data"]
        process = stack.enter_context(started(command, environment, cwd=tmp_path))
        await asyncio.to_thread(hear, listener, "READY=1")
        await world.revoke(token)
        assert await asyncio.to_thread(process.wait, 30) == 1
