"""Failovers between three daemons on one PostgreSQL. Here `--kills` counts failovers."""

from random import Random

import click

from tests.faults.failover.cluster import FailoverCluster
from tests.faults.failover.nemesis import FAILOVERS, FailoverNemesis, failovers
from tests.faults.trial import run_trial
from tests.soak._rounds import round_options, run_rounds
from tests.support.databases import installed
from tests.support.workloads import Mix
from throwaway import PostgresServer


@click.command()
@round_options
def soak(**options):
    """Kills, freezes, cuts off and stops the leader under load. Each counts as a kill."""
    with installed(PostgresServer)() as server:

        async def trial(folder, seed, **limits):
            random = Random(seed)
            mix = Mix(keys=random.choice((3, 6, 30)), timeout_s=random.choice((1, 5)))
            url = server.create_database().url
            async with FailoverCluster(folder, url, daemons=3) as cluster:
                return await run_trial(
                    cluster,
                    seed,
                    failovers(random),
                    mix=mix,
                    nemesis_kind=FailoverNemesis,
                    **limits,
                )

        run_rounds("failover", trial, FAILOVERS, **options)
