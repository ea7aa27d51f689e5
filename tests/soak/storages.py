"""Real faults on state stores in Redis and in Azure Table."""

import asyncio
import tempfile
from functools import partial
from pathlib import Path
from random import Random

import click

from tests.faults.storages import trial
from tests.faults.storages.servers import PLACES
from tests.faults.trial import random_faults
from tests.soak import DEFAULT_DURATION_S
from tests.soak._rounds import round_options, run_rounds
from throwaway import ServerFailed

# Of each caller, between two measurements of the size.
_STEPS = 25


@click.command()
@click.option("--only", type=click.Choice(list(PLACES)), help="Use one storage. [both]")
@round_options
def soak(only, duration_s, kills, first_seed):
    """Kills processes on each storage, and checks that its size levels off. --kills is for each."""
    names = [only] if only else list(PLACES)
    duration_s = duration_s or (None if kills else DEFAULT_DURATION_S)
    for name in names:
        click.echo(f"On {name}:")
        place = PLACES[name]
        try:
            with place.kind() as server:
                run_rounds(
                    f"storages --only {name}",
                    partial(_trial, partial(place, server)),
                    trial.faults_for(place),
                    duration_s and duration_s / len(names),
                    kills,
                    first_seed,
                )
                sizes = asyncio.run(_sizes(place(server)))
        except (ServerFailed, AssertionError) as error:
            raise click.ClickException(f"{name}: {error}") from None
        shown = "; ".join(f"{rows:,} rows, {size_bytes >> 10:,} KiB" for rows, size_bytes in sizes)
        click.echo(f"The stored size levels off: {shown}.")


async def _trial(make_place, folder, seed, **limits):
    place = make_place()
    async with trial.make_cluster(folder, place) as cluster:
        schedule = random_faults(cluster, Random(seed), trial.faults_for(place))
        return await trial.run_trial(cluster, place, seed, schedule, **limits)


async def _sizes(place):
    with tempfile.TemporaryDirectory() as folder:
        async with trial.make_cluster(Path(folder), place) as cluster:
            return await trial.check_that_it_levels_off(cluster, place, _STEPS)
