import json
import subprocess
import sys

import msgspec
import pytest
from click.testing import CliRunner

from bench import command, delays
from bench.repeats import Spread
from bench.targets.figures import Figure, Row
from bench.targets.table import table
from tests.support.databases import installed
from tests.support.programs import require_program
from throwaway import PostgresServer

BRIEFLY = ("--seconds=0.05", "--repeats=1", "--accounts=100")


def bench(*arguments):
    return subprocess.check_output([sys.executable, "-m", "bench", *arguments], text=True)


def test_every_sql_contender_moves_exactly_what_it_counts():
    installed(PostgresServer)
    report = json.loads(bench("sql", *BRIEFLY, "--concurrency=2", "--json"))
    assert report["audit_passed"]
    assert [row["repeats"][0]["per_second"] > 0 for row in report["results"]] == [True] * 5


def test_takeovers_are_timed_on_both_sizes_of_log():
    installed(PostgresServer)
    report = json.loads(bench("takeover", "--records=100", "--repeats=1", "--json"))
    assert [(row["records"], row["low_ms"] > 0) for row in report["results"]] == [
        (10, True),
        (100, True),
    ]


def test_a_row_of_the_targets_leaves_its_figures_and_its_plot(tmp_path):
    output = bench("targets", str(tmp_path), "--row=overload", *BRIEFLY)
    assert "| Commits at twice the peak load" in output
    assert json.loads((tmp_path / "overload.json").read_text())["audit_faults"] == []
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


def test_the_rows_of_enqueued_calls_and_sagas_pass_their_audits(tmp_path):
    rows = ("--row=enqueue", "--row=functions", "--row=waiting")
    output = bench("targets", str(tmp_path), *rows, *BRIEFLY)
    targets = [line.split("|")[5].strip() for line in output.splitlines()[2:7]]
    assert targets == [*(f"at least {n}%" for n in (40, 40, 50, 95)), "at most 200 MiB"]


SMALL_BOUNDS = """
import runpy
from bench.targets import bounds
bounds._ONE_SHOTS, bounds._AT_ONCE, bounds.PRUNE_INTERVAL_S = 10, 10, 0
runpy.run_module("bench", run_name="__main__")
"""


@pytest.mark.parametrize(("row", "figures"), [("backlog", 6), ("disk", 8)])
def test_the_rows_about_bytes_run_on_both_logs(tmp_path, row, figures):
    installed(PostgresServer)
    arguments = ("targets", tmp_path, f"--row={row}", *BRIEFLY)
    subprocess.run([sys.executable, "-c", SMALL_BOUNDS, *arguments], check=True)
    report = json.loads((tmp_path / f"{row}.json").read_text())
    assert (len(report["figures"]), report["audit_faults"]) == (figures, [])


def test_the_table_replaces_only_the_figures_and_says_what_was_missed(tmp_path):
    figures = [Figure(f"at {v}", Spread(v, 0.1, 0.9), "{:.0%}", at_least=0.6) for v in (0.5, 0.7)]
    (tmp_path / "one-shot.json").write_bytes(msgspec.json.encode(Row(figures)))
    (tmp_path / "keys.json").write_bytes(msgspec.json.encode(Row(figures[1:], audit_faults=["x"])))
    page = tmp_path / "page.md"
    page.write_text("above\n<!-- figures -->\nold\n<!-- end of figures -->\nbelow\n")
    assert CliRunner().invoke(table, [str(tmp_path), f"--into={page}"]).exit_code == 0
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "old" in lines) == ("above", "below", False)
    assert lines[4] == "| at 0.5 | 50% | 10% to 90% |  | at least 60% | **missed** |"
    assert [line.split("|")[-2].strip() for line in lines[5:7]] == ["met", "**audit failed**"]


def test_a_failed_audit_fails_the_command(capsys):
    with pytest.raises(SystemExit, match="1"):
        command.report([], ["a fault"], as_json=True)
    assert not json.loads(capsys.readouterr().out)["audit_passed"]


TIMED = """
import os, socket, sys, time
with socket.create_server(("127.0.0.1", 0)) as server:
    near = socket.create_connection(server.getsockname(), timeout=30)
    far, _ = server.accept()
began_s = time.monotonic()
near.sendall(b"there")
far.sendall(far.recv(5) + b" and back")
far.close()
text = near.makefile().read()
returned_s = time.monotonic()
with open(sys.argv[1], "w") as file:
    os.fsync(file.fileno())
    print(returned_s - began_s, time.monotonic() - returned_s, text, sep=",", end="", file=file)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Delays need Linux.")
def test_delays_reach_each_hop_and_each_sync(tmp_path):
    require_program("cc", "gcc", "libc6-dev")
    assert delays.run_delayed(["-c", TIMED, str(tmp_path / "out")], sync_ms=60, hop_ms=50) == 0
    round_trip_s, sync_s, text = (tmp_path / "out").read_text().split(",")
    assert (float(round_trip_s) >= 0.1, float(sync_s) >= 0.06, text) == (
        True,
        True,
        "there and back",
    )
