import os
import signal
import subprocess
import sys
import zipfile
from unittest.mock import AsyncMock

import psutil
import pytest

from coordinator.cli.demo.audit import Transfer, audit
from coordinator.cli.demo.cluster import Books, Cluster
from participant_sdk import Outcome, TransactionInDoubt
from tests.support.paths import ROOT


def test_the_demo_passes_from_a_built_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert "participant_sdk/py.typed" in wheel.namelist()
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "TMPDIR": str(tmp_path / "tmp"),
    }
    script = "import coordinator.cli, txcoord.v1 as v; print(v.__file__); coordinator.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "demo"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert done.stdout.count("kill -9") == 2
    assert "The audit passed." in done.stdout
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_interrupted_demo_leaves_no_process(tmp_path, number):
    # A test run in the background would pass on that it ignores Ctrl-C. A `preexec_fn` would
    # run gRPC's fork handlers, which can crash the child.
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "import coordinator.cli; coordinator.cli.main()"
    )
    with subprocess.Popen(
        [sys.executable, "-u", "-c", script, "demo"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as demo:
        for line in demo.stdout:
            if "clients move money" in line:
                break
        else:
            pytest.fail(f"The demo did not start: {line}")
        children = psutil.Process(demo.pid).children()
        demo.send_signal(number)
        output = demo.stdout.read()
    assert len(children) == 3
    assert demo.returncode != 0
    assert "Traceback" not in output, output
    _, left = psutil.wait_procs(children, timeout=0 if number == signal.SIGINT else 10)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []


async def test_a_start_outlasts_a_coordinator_that_is_too_slow_to_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "start", lambda *_: None)
    client = AsyncMock()
    client.send.side_effect = [TransactionInDoubt("t", None, "No reply."), 0, 0]
    await Cluster(tmp_path).start_all(client)
    asked = [call.args[0].participant for call in client.send.call_args_list]
    assert asked == ["bank-a", "bank-a", "bank-b"]


SIDES = (("a", "1", -5), ("b", "1", 5))
APPLIED = {"a": Books({"1": 995}, {"r": -5}, 0), "b": Books({"1": 1005}, {"r": 5}, 0)}
UNTOUCHED = Books({}, {}, 0)


@pytest.mark.parametrize(
    ("outcome", "books", "broken"),
    [
        (Outcome.COMMITTED, APPLIED, None),
        (Outcome.COMMITTED, APPLIED | {"b": UNTOUCHED}, "conserved"),
        (Outcome.COMMITTED, {"a": UNTOUCHED, "b": UNTOUCHED}, "acknowledged"),
        (Outcome.ABORTED, APPLIED, "aborted"),
        (Outcome.UNKNOWN, APPLIED, "in doubt"),
        (Outcome.COMMITTED, APPLIED | {"b": Books({"1": 1005}, {"r": 5}, 1)}, "in doubt"),
    ],
)
def test_the_audit_notices_each_kind_of_damage(outcome, books, broken):
    failed = [c for c, holds in audit([Transfer("r", SIDES, outcome)], books).items() if not holds]
    assert any(broken in claim for claim in failed) if broken else not failed
