"""Real faults on real processes, in rounds that each have a seed and a cluster of their own."""

import asyncio
import itertools
import math
import secrets
import shutil
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from random import Random

import click

from tests.faults.cluster import Cluster
from tests.faults.nemesis import FAULTS
from tests.faults.trial import run_trial
from tests.soak import DEFAULT_DURATION_S, duration_option
from tests.workloads import Mix

_KILLS_PER_ROUND = 20
_LONG_CHANCE = 0.05
# By this many kills, chance has picked every fault.
_ENOUGH_KILLS = 100


@click.command()
@duration_option
@click.option("--kills", type=click.IntRange(1), help="Stop after this many SIGKILLs.")
@click.option("--first-seed", type=click.IntRange(0), help="Count up from here. [random]")
def soak(duration_s, kills, first_seed):
    """Runs real processes under load and real faults."""
    first = secrets.randbelow(10**12) if first_seed is None else first_seed
    deadline_s = time.monotonic() + (duration_s or (math.inf if kills else DEFAULT_DURATION_S))
    done, fired, answers = 0, Counter(), Counter()
    try:
        for seed in itertools.count(first):
            left = min(_KILLS_PER_ROUND, (kills or math.inf) - done)
            if left <= 0 or time.monotonic() > deadline_s:
                break
            report = _run_round(seed, left, deadline_s - time.monotonic())
            done += report.kills
            fired += report.fired
            answers += report.answers
            click.echo(f"Seed {seed}: {report.kills} kills, no violation.")
    finally:
        _print_counts(done, fired, answers)
    idle = [fault for fault in FAULTS if not any(fault == name for name, _ in fired)]
    if idle and done >= _ENOUGH_KILLS:
        raise click.ClickException(f"These faults never fired: {'; '.join(idle)}.")


def _run_round(seed, kills, duration_s):
    folder = Path(tempfile.mkdtemp(prefix="txcoord-soak-"))
    random = Random(seed)
    mix = Mix(keys=random.choice((3, 6, 30)), timeout_s=random.choice((0.3, 1, 5)))

    async def run():
        async with Cluster(folder, ("a", "b", "c")) as cluster:
            return await run_trial(
                cluster, seed, kills=kills, duration_s=duration_s, long_chance=_LONG_CHANCE, mix=mix
            )

    try:
        report = asyncio.run(run())
    except Exception:
        traceback.print_exc()
        raise click.ClickException(
            f"Seed {seed} failed. Its data and logs are in {folder}. The same faults strike in the "
            "same order, though with other timing, under:\n"
            f"  .venv/bin/python -m tests.soak faults --first-seed {seed} --kills {kills}"
        ) from None
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    return report


def _print_counts(kills, fired, answers):
    click.echo(f"{'Faults that fired':<24}{'coordinator':>12}{'participant':>12}")
    for fault in FAULTS:
        counts = (fired[fault, role] for role in ("coordinator", "participant"))
        click.echo(f"{fault:<24}" + "".join(f"{count:>12,}" for count in counts))
    click.echo(", ".join(f"{count:,} {name}" for name, count in sorted(answers.items())))
    click.echo(f"{kills:,} kills.")
