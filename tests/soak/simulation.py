"""Fresh seeds of the simulator."""

import contextlib
import gc
import math
import secrets
import signal
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, ThreadPoolExecutor, wait

import click

from tests.simulation.feature import all_features
from tests.simulation.runner import ENOUGH_SEEDS, Tally, run_seeds, top_up
from tests.soak import DEFAULT_DURATION_S, duration_option

_SEEDS_PER_JOB = 20
_PROGRESS_SEEDS = 1000
_MAX_FAILURES = 10


@click.command()
@duration_option
@click.option("--seeds", type=click.IntRange(1), help="Stop after this many seeds.")
@click.option("--first-seed", type=click.IntRange(0), help="Count up from here. [random]")
@click.option("--processes", type=click.IntRange(1), default=1, show_default=True)
@click.option("--with", "forced", type=click.Choice(all_features()), multiple=True)
@click.option("--counts", "shows_counts", is_flag=True, help="Print every counter at the end.")
def soak(duration_s, seeds, first_seed, processes, forced, shows_counts):
    """Runs fresh seeds of the simulator."""
    first = secrets.randbelow(10**12) if first_seed is None else first_seed
    deadline_s = time.monotonic() + (duration_s or (math.inf if seeds else DEFAULT_DURATION_S))
    click.echo(f"Seeds from {first} on.")
    tally = Tally()
    with contextlib.suppress(KeyboardInterrupt):
        _run(tally, range(first, first + (seeds or 10**12)), deadline_s, processes, forced)
    # Forcing a feature keeps the others of its group out.
    needs_every_counter = tally.seeds >= ENOUGH_SEEDS and not (forced or tally.failures)
    if needs_every_counter:
        top_up(tally)
        for failure in tally.failures:
            click.echo(failure)
    if shows_counts:
        for name, count in sorted(tally.counts.items()):
            click.echo(f"{count:>10,}  {name}")
    cpu_ms = 1000 * tally.cpu_s / max(tally.seeds, 1)
    click.echo(f"{tally.seeds:,} seeds, {len(tally.failures)} failed, {cpu_ms:.0f} ms of CPU each.")
    if tally.failures:
        raise click.ClickException("A check failed. The commands that replay it are above.")
    if needs_every_counter and (unreached := tally.unreached()):
        raise click.ClickException(f"No seed reached: {'; '.join(unreached)}.")


def _job(seeds, forced):
    tally = run_seeds(seeds, forced)
    # The collector is off during each run, so a long soak would keep a megabyte of every one.
    gc.collect()
    return tally


def _run(tally, seeds, deadline_s, processes, forced):
    jobs = set()
    ignore_ctrl_c = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    # Tests run one process's worth in theirs, whose forks the SDK refuses once it has used gRPC.
    alone = processes == 1
    with (
        ThreadPoolExecutor(1) if alone else ProcessPoolExecutor(processes, **ignore_ctrl_c) as pool
    ):
        while seeds or jobs:
            while seeds and len(jobs) < processes:
                jobs.add(pool.submit(_job, seeds[:_SEEDS_PER_JOB], forced))
                seeds = seeds[_SEEDS_PER_JOB:]
            done, jobs = wait(jobs, return_when=FIRST_COMPLETED)
            for job in done:
                tally.add(job.result())
                for failure in job.result().failures:
                    click.echo(failure)
                if tally.seeds % _PROGRESS_SEEDS == 0 and seeds:
                    click.echo(f"{tally.seeds:,} seeds so far.")
            if time.monotonic() > deadline_s or len(tally.failures) >= _MAX_FAILURES:
                seeds = ()
