import os
import subprocess
import sys

import pytest

from tests.simulation.feature import all_features, draw_features
from tests.simulation.run import run_seed
from tests.simulation.runner import ENOUGH_SEEDS, run_seeds, top_up
from tests.support.paths import ROOT

REPLAYED = range(25)


# A minute and a half of CPU takes far longer on a busy machine.
@pytest.mark.timeout(900)
def test_fixed_seeds_pass_and_reach_every_fault_and_rare_path():
    tally = run_seeds(range(ENOUGH_SEEDS))
    top_up(tally)
    assert not tally.failures, "\n".join(tally.failures[:3])
    assert tally.unreached() == []


@pytest.mark.parametrize("forced", [(), ("Identities",), ("Standbys",)])
def test_every_seed_has_one_workload_and_one_member_of_each_other_group(forced):
    groups = sorted({kind.group for kind in all_features().values() if kind.group})
    for seed in range(200):
        assert sorted(kind.group for kind in draw_features(seed, forced) if kind.group) == groups


def replay_in_new_process(seeds, hash_seed):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", "replay", *map(str, seeds)],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def test_a_seed_replays_exactly_whatever_the_hash_seed_and_whatever_ran_before():
    traces = {seed: run_seed(seed, traced=True).trace for seed in reversed(REPLAYED)}
    expected = [line for seed in REPLAYED for line in (*traces[seed], f"Seed {seed} passed.")]
    assert len({tuple(trace) for trace in traces.values()}) == len(REPLAYED)
    for hash_seed in ("1", "2"):
        lines = replay_in_new_process(REPLAYED, hash_seed).splitlines()
        assert next((p for p in zip(lines, expected, strict=True) if p[0] != p[1]), None) is None
