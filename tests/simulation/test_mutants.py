"""`make mutants` hunts them all. These tests keep them ready, and the hunt honest."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from tests.simulation import __main__ as commands
from tests.simulation.feature import all_features
from tests.simulation.features.clocks import Clocks
from tests.simulation.runner import all_mutants
from tests.soak.__main__ import main as soak

MUTANTS = all_mutants()
EARLY_ANSWER = MUTANTS["answer before the sync"]


@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_still_applies_to_the_source(name):
    function, code = MUTANTS[name].compile()
    original = function.__code__
    with MUTANTS[name].applied():
        assert function.__code__ == code
    assert function.__code__ is original


def hunt(monkeypatch, mutant):
    monkeypatch.setattr(commands, "all_mutants", lambda: {mutant.name: mutant})
    result = CliRunner().invoke(commands.main, ["mutants", "--seeds", "3"])
    return result.exit_code, result.output


def test_a_broken_rule_is_caught(monkeypatch):
    status, output = hunt(monkeypatch, EARLY_ANSWER)
    assert status == 0
    assert output.startswith("caught  answer before the sync: seed ")


@pytest.mark.parametrize("new", [EARLY_ANSWER.old, "self.misspelt()"])
def test_a_harmless_change_or_a_mere_crash_is_a_miss(monkeypatch, new):
    mutant = EARLY_ANSWER._replace(new=new)
    assert hunt(monkeypatch, mutant) == (1, "missed  answer before the sync: seeds 0 to 2\n")


@pytest.mark.parametrize(
    "change",
    [
        {"old": "not in the source"},
        {"target": "txcoord.wire.ids:gone"},
        {"new": "unknown()"},
        {"new": "("},
    ],
)
def test_a_mutant_that_no_longer_applies_is_a_miss(monkeypatch, change):
    status, output = hunt(monkeypatch, EARLY_ANSWER._replace(**change))
    assert status == 1
    assert "no longer applies" in output


def test_a_soak_prints_a_command_that_replays_its_failure(monkeypatch):
    # In threads, so that the mutant reaches the workers however processes are started.
    pool = ThreadPoolExecutor(1)
    monkeypatch.setattr("tests.soak.simulation.ProcessPoolExecutor", lambda *_, **__: pool)
    with EARLY_ANSWER.applied():
        soaked = CliRunner().invoke(soak, ["simulation", "--seeds", "3", "--first-seed", "70"])
        command = soaked.output.partition("Replay it with: ")[2].splitlines()[0]
        replayed = CliRunner().invoke(commands.main, command.split()[3:])
    assert (soaked.exit_code, replayed.exit_code) == (1, 1)
    [verdict] = [line for line in replayed.output.splitlines() if "VIOLATION" in line]
    assert verdict.partition("one decision: ")[2] in soaked.output


def test_a_soak_fails_if_a_counter_stays_at_zero(monkeypatch):
    monkeypatch.setattr("tests.soak.simulation.ENOUGH_SEEDS", 2)
    # Or each feature would get an extra seed, and some take seconds.
    for kind in all_features().values():
        monkeypatch.setattr(kind, "counters", ())
    monkeypatch.setattr(Clocks, "counters", ("path: nowhere",))
    monkeypatch.setattr("tests.simulation.runner._MAX_EXTRA_SEEDS", 1)
    soaked = CliRunner().invoke(soak, ["simulation", "--seeds", "2", "--first-seed", "0"])
    assert soaked.exit_code == 1
    assert "path: nowhere" in soaked.output.partition("No seed reached: ")[2]
