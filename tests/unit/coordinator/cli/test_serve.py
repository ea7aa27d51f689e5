"""The daemon as a real process."""

import contextlib
import json
import os
import pty
import signal
import socket
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from tests.support.secured import Authority


def command(folder, *options):
    listen = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
    return [sys.executable, "-m", "coordinator", "serve", *listen, "--data-dir", folder, *options]


@contextlib.contextmanager
def serving(folder, *options):
    with subprocess.Popen(command(folder, *options), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(e for e in map(json.loads, process.stderr) if e["event"] == "ready")
        finally:
            process.kill()


def refusal(folder, *options):
    done = subprocess.run(command(folder, *options), capture_output=True, text=True, timeout=60)
    assert done.returncode > 0
    [line] = (done.stdout + done.stderr).splitlines()
    return line


def test_it_serves_http_logs_json_and_stops_cleanly(tmp_path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(tmp_path) as (process, ready):
        for path, text in (
            ("healthz", b"ok"),
            ("readyz", b"ready"),
            ("metrics", b"txcoord_ready 1"),
        ):
            with opener.open(f"http://{ready['http_address']}/{path}") as response:
                assert text in response.read()
        process.send_signal(signal.SIGTERM)
        assert [json.loads(line)["event"] for line in process.stderr] == ["stopping", "stopped"]
        assert process.wait() == 0


def test_neither_a_failed_handshake_nor_sighup_breaks_the_json_log_or_the_daemon(tmp_path):
    ca = Authority(tmp_path)
    cert, key = ca.issue("server")
    with serving(tmp_path / "log", "--tls-cert", cert, "--tls-key", key) as (process, ready):
        host, port = ready["address"].split(":")
        with socket.create_connection((host, port)) as plain, contextlib.suppress(ConnectionError):
            plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            while plain.recv(1000):
                pass
        ca.issue("server")
        process.send_signal(signal.SIGHUP)
        events = (json.loads(line)["event"] for line in process.stderr)
        assert next(events) == "certificate reloaded"
        assert "SIGHUP" in next(events)
        process.terminate()
        assert (list(events), process.wait()) == (["stopping", "stopped"], 0)


def test_it_stops_cleanly_when_its_terminal_is_closed(tmp_path):
    window, terminal = pty.openpty()
    with subprocess.Popen(command(tmp_path), stderr=terminal) as process:
        try:
            os.close(terminal)
            with open(window, "rb") as lines:
                next(line for line in lines if b"http_address" in line)
            process.send_signal(signal.SIGHUP)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_the_log_level_drops_lesser_lines_and_libraries_write_json_too():
    program = """
import logging, warnings, structlog
from coordinator.cli.output import configure
configure("json", "warning")
structlog.get_logger().info("dropped")
logging.getLogger("asyncio").info("dropped")
logging.getLogger("asyncio").error("two\\nlines")
warnings.warn("careful")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    lines = [(line["level"], line["library"]) for line in map(json.loads, done.stderr.splitlines())]
    assert lines == [("error", "asyncio"), ("warning", "py.warnings")]


def test_the_debug_level_logs_each_refusal(tmp_path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(tmp_path, "--log-level", "debug", "--auth", "required") as (process, ready):
        for _ in range(2):
            with pytest.raises(urllib.error.HTTPError, match="401") as refused:
                opener.open(f"http://{ready['http_address']}/metrics")
            refused.value.close()
        process.terminate()
        lines = map(json.loads, process.stderr)
        levels = [line["level"] for line in lines if line["event"] == "refused a caller"]
    assert levels == ["warning", "debug"]


def test_a_second_daemon_on_the_same_folder_or_port_is_refused(tmp_path):
    with serving(tmp_path / "one") as (process, ready):
        assert "already in use" in refusal(tmp_path / "one")
        for option, key in (("--listen", "address"), ("--http-listen", "http_address")):
            line = refusal(tmp_path / "two", option, ready[key])
            assert ready[key] in line
            assert "already in use" in line
        assert process.poll() is None


def test_an_unwritable_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert str(tmp_path / "file") in refusal(tmp_path / "file" / "log")


@pytest.mark.parametrize("damage", ["header", "pages", "newer"])
def test_a_corrupt_or_newer_log_is_refused_untouched(tmp_path, damage):
    with serving(tmp_path) as (process, _):
        process.terminate()
        process.wait()
    path = tmp_path / "log.sqlite"
    if damage == "newer":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("pragma user_version = 99")
    else:
        kept = path.read_bytes()[: 4096 if damage == "pages" else 0]
        path.write_bytes(kept.ljust(path.stat().st_size, b"\xee"))
    before = path.read_bytes()
    assert ("format 99" if damage == "newer" else "corrupt") in refusal(tmp_path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--prepare-timeout", "20"], "with a unit"),
        (["--retenshun", "1h"], "--retention"),
        (["--listen", "7420"], "host:port"),
    ],
)
def test_a_bad_option_is_refused_in_one_line(tmp_path, options, text):
    assert text in refusal(tmp_path / "log", *options)
    assert not (tmp_path / "log").exists()
