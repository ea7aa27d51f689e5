"""The daemon as a real process."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
import urllib.request

import pytest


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
