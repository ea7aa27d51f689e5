"""Trials on real processes, in rounds that each have a seed and a cluster of their own."""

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

import click

from tests.soak import DEFAULT_DURATION_S, duration_option

_KILLS_PER_ROUND = 20
_LONG_CHANCE = 0.05
# By this many kills, chance has picked every fault.
_ENOUGH_KILLS = 100


def round_options(command):
    for option in (
        click.option("--first-seed", type=click.IntRange(0), help="Count up from here. [random]"),
        click.option("--kills", type=click.IntRange(1), help="Stop after this many SIGKILLs."),
        duration_option,
    ):
        command = option(command)
    return command


def run_rounds(part, trial, faults, duration_s, kills, first_seed):
    """`await trial(folder, seed, **limits)` gives a Report. `part` is how to run it again."""
    first = secrets.randbelow(10**12) if first_seed is None else first_seed
    deadline_s = time.monotonic() + (duration_s or (math.inf if kills else DEFAULT_DURATION_S))
    done, fired, answers = 0, Counter(), Counter()
    try:
        for seed in itertools.count(first):
            left = min(_KILLS_PER_ROUND, (kills or math.inf) - done)
            if left <= 0 or time.monotonic() > deadline_s:
                break
            report = _run_round(part, trial, seed, left, deadline_s - time.monotonic())
            done += report.kills
            fired += report.fired
            answers += report.answers
            click.echo(f"Seed {seed}: {report.kills} kills, no violation.")
    finally:
        _print_counts(faults, done, fired, answers)
    idle = [fault for fault in faults if not any(fault == name for name, _ in fired)]
    if idle and done >= _ENOUGH_KILLS:
        raise click.ClickException(f"These faults never fired: {'; '.join(idle)}.")


def _run_round(part, trial, seed, kills, duration_s):
    folder = Path(tempfile.mkdtemp(prefix="txcoord-soak-"))
    limits = {"kills": kills, "duration_s": duration_s, "long_chance": _LONG_CHANCE}
    try:
        report = asyncio.run(trial(folder, seed, **limits))
    except Exception:
        traceback.print_exc()
        raise click.ClickException(
            f"Seed {seed} failed. Its data and logs are in {folder}. The same faults strike in the "
            "same order, though with other timing, under:\n"
            f"  .venv/bin/python -m tests.soak {part} --first-seed {seed} --kills {kills}"
        ) from None
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    return report


def _print_counts(faults, kills, fired, answers):
    roles = sorted({role for _, role in fired})
    click.echo(f"{'Faults that fired':<28}" + "".join(f"{role:>13}" for role in roles))
    for fault in faults:
        click.echo(f"{fault:<28}" + "".join(f"{fired[fault, role]:>13,}" for role in roles))
    click.echo(", ".join(f"{count:,} {name}" for name, count in sorted(answers.items())))
    click.echo(f"{kills:,} kills.")
