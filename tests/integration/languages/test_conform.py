"""`txcoord conform`, on a few rules. soak_conform.py has them all."""

import asyncio
import json
import re
import signal
import sys

import psutil
import pytest
from click.testing import CliRunner

from coordinator.cli import txcoord
from coordinator.cli.conform.rules import RULES
from coordinator.cli.conform.stand_in import Unusable
from tests.integration.languages.copies import (
    ALLOWED,
    BROKEN,
    BROKEN_ON_SQL,
    PYTHON_BANK,
    conform,
    explain,
    node_bank,
    not_passed,
)
from tests.support.paths import ROOT
from tests.support.waiting import until


def run(*words):
    return CliRunner().invoke(txcoord, ["conform", *words])


async def test_our_participants_pass(node_example, postgres):
    rules = ("commit", "vote-no", "durable-vote", "not-found", "fresh-reads", "no-blocking")
    commands = (PYTHON_BANK, node_bank(node_example), node_bank(node_example, url=postgres.url))
    for verdicts in await asyncio.gather(*(conform(command, *rules) for command in commands)):
        assert (tuple(verdicts), not_passed(verdicts)) == (rules, {}), explain(verdicts)
    assert postgres.prepared() == []


def test_a_participant_that_loses_money_fails_with_the_exchange_that_shows_it(node_example):
    both = BROKEN["rolls_back_on_a_lost_stream"][1] | BROKEN["takes_not_found_for_a_commit"][1]
    rules = ("--rule=commit", "--rule=keep-prepared", "--rule=not-found")
    result = run(*rules, "--", *node_bank(node_example, both))
    assert result.exit_code == 1
    shown = r"""passed +commit .*
FAILED +keep-prepared .*
  (T\d+) voted PREPARED and had no decision, but Hello omits it.
(?s:.*)<- Vote transaction_id: \1 ballot: BALLOT_PREPARED .*
 +-- The stream is cut.
(?s:.*)FAILED +not-found (?s:.*)
1 passed, 2 failed.
"""
    assert re.fullmatch(shown, result.stdout), result.stdout


def test_each_rule_is_documented_and_has_a_broken_copy_that_still_applies(node_example):
    page = (ROOT / "docs/use/conform.md").read_text()
    assert re.findall(r"^\| `([a-z][a-z-]+)` \|", page, re.MULTILINE) == list(RULES)
    assert {rule for rule, _ in BROKEN.values()} == set(RULES)
    for replacements in (*ALLOWED.values(), *(each for _, each in BROKEN.values())):
        node_bank(node_example, replacements)
    for _, replacements in BROKEN_ON_SQL.values():
        node_bank(node_example, replacements, url="unused")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["no-such-program"], "no-such-program cannot be started: No such file"),
        (
            ["sh", "-c", r"printf 'no \033[2Jdriver'; exit 7"],
            "exited with status 7.\n  It printed:\n    no \\x1b[2Jdriver",
        ),
        (["--attach-timeout=200ms", "sleep", "600"], "No Hello came within 0.2 s"),
    ],
)
def test_a_command_that_never_attaches_gets_a_clear_error(command, expected):
    result = run(*command)
    assert (result.exit_code, expected in result.stderr) == (2, True), result.stderr


async def test_a_participant_that_lacks_a_method_is_told_which(node_example):
    with pytest.raises(Unusable, match="must offer withdraw, with the option"):
        await conform(node_bank(node_example, {"  withdraw(": "  take("}))


async def test_two_participants_are_refused_and_blamed_for_no_rule(node_example):
    twice = {"\nattach();": "\nattach(); attach();"}
    with pytest.raises(Unusable, match="two streams open"):
        await conform(node_bank(node_example, twice), "commit", "hello")


@pytest.mark.parametrize("log", [{"logId": "1" * 16}, None])
async def test_a_store_of_a_real_coordinator_is_left_as_it_is(log, node_example, tmp_path):
    branch = [f"{'1' * 16}-{'2' * 12}-{'3' * 20}", {"accounts": ["a"], "writes": [["a", 1]]}]
    stored = {"log": log, "prepared": [] if log else [branch]}
    (file := tmp_path / "bank.json").write_text(json.dumps(stored))
    with pytest.raises(Unusable, match="belongs to a real coordinator"):
        await conform(["node", str(node_example / "participant.js"), "bank", str(tmp_path)])
    assert json.loads(file.read_text()).items() >= stored.items()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_no_process_is_left_even_if_the_check_is_killed(number, tmp_path):
    pids = tmp_path / "pids"
    # One child leaves the process group, and another ignores SIGTERM.
    script = 'trap "" TERM; (setsid sleep 600 & echo $! >>"$0"); sleep 600 & echo $! >>"$0"; wait'
    words = ("-m", "coordinator", "conform", "sh", "-c", script, pids)
    check = await asyncio.create_subprocess_exec(
        sys.executable, *words, env={"PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path)}, cwd=ROOT
    )
    try:
        await until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
        started = psutil.Process(check.pid).children(recursive=True)
        assert {p.pid for p in started} > set(map(int, pids.read_text().split()))
    finally:
        check.send_signal(number)
        await check.wait()

    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    await until(lambda: not any(map(is_running, started)))
