"""Many seeds: their counts, their failures, and the commands that replay those."""

import time
from collections import Counter
from dataclasses import dataclass, field

from tests.simulation.feature import all_features
from tests.simulation.run import run_seed
from tests.simulation.world import NO_CRASH

# From this many seeds on, a counter at zero means that a fault or a path is out of reach.
ENOUGH_SEEDS = 500
_MAX_EXTRA_SEEDS = 200


@dataclass
class Tally:
    seeds: int = 0
    cpu_s: float = 0.0
    counts: Counter = field(default_factory=Counter)
    # One description for each seed that failed.
    failures: list[str] = field(default_factory=list)

    def add(self, other):
        self.seeds += other.seeds
        self.cpu_s += other.cpu_s
        self.counts.update(other.counts)
        self.failures += other.failures

    def unreached(self):
        expected = [name for kind in all_features().values() for name in kind.counters]
        return sorted({name for name in expected if not self.counts[name]})


def run_seeds(seeds, forced=()):
    tally, began_s = Tally(), time.process_time()
    for seed in seeds:
        result = run_seed(seed, forced=forced)
        tally.seeds += 1
        tally.counts.update(result.counts)
        if result.check:
            tally.failures.append(
                f'Seed {seed} broke "{result.check}": {result.explanation}\n'
                f"Replay it with: {replay_command(seed, forced)}"
            )
    tally.cpu_s = time.process_time() - began_s
    return tally


def top_up(tally):
    """Gives more seeds to each feature that has a counter at zero, as few seeds draw some."""
    for name, kind in all_features().items():
        for seed in range(_MAX_EXTRA_SEEDS):
            if all(tally.counts[counter] for counter in kind.counters):
                break
            tally.add(run_seeds([seed], [name]))


def replay_command(seed, forced=()):
    options = "".join(f" --with {name}" for name in forced)
    return f".venv/bin/python -m tests.simulation replay {seed}{options}"


def all_mutants():
    """By name. A feature that inherits from another does not repeat its mutants."""
    return {mutant.name: mutant for kind in all_features().values() for mutant in kind.mutants}


def hunt(mutant, seeds):
    """The first result that fails with the mutant and passes without it, or None."""
    for seed in seeds:
        with mutant.applied():
            result = run_seed(seed, forced=mutant.needs)
        # A crash may only show that the mutant has gone stale, so it proves nothing of the checks.
        if result.check not in ("", NO_CRASH) and not run_seed(seed, forced=mutant.needs).check:
            return result
    return None
