"""Real faults on a coordinator and participants with state."""

from random import Random

import click

from tests.faults.cluster import Cluster
from tests.faults.nemesis import FAULTS
from tests.faults.trial import run_trial
from tests.soak._rounds import round_options, run_rounds
from tests.support.workloads import Mix


@click.command()
@round_options
def soak(**options):
    """Runs real processes under load and real faults."""
    run_rounds("faults", _trial, FAULTS, **options)


async def _trial(folder, seed, **limits):
    random = Random(seed)
    mix = Mix(keys=random.choice((3, 6, 30)), timeout_s=random.choice((0.3, 1, 5)))
    async with Cluster(folder, ("a", "b", "c")) as cluster:
        return await run_trial(cluster, seed, mix=mix, **limits)
