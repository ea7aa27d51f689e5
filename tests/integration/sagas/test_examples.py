import re
import subprocess
import sys

from tests.support.paths import ROOT


def run_example(name):
    command = [sys.executable, "-m", f"examples.{name}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line.strip() for line in done.stdout.splitlines()]


def test_place_order_keeps_the_money_only_for_the_order_that_completes():
    *endings, timed_out = [line for line in run_example("place_order") if "cents kept" in line]
    assert endings == [
        "completed: order placed, 998 in stock, 900 cents kept",
        "compensated: order cancelled, 998 in stock, 0 cents kept",
        "completed: order placed, 948 in stock, 22500 cents kept",
        "compensated: order cancelled, 948 in stock, 0 cents kept",
    ]
    # On a busy machine the timeout may come before there is an order to cancel.
    assert re.fullmatch(
        "compensated: order (cancelled|none), 948 in stock, 0 cents kept", timed_out
    )
