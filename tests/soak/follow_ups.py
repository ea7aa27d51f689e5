"""Real faults on enqueued calls and saga functions."""

import click

from tests.faults.follow_ups.trial import FAULTS, make_cluster, run_trial
from tests.soak._rounds import round_options, run_rounds
from throwaway import PostgresServer


@click.command()
@round_options
def soak(**options):
    """Runs enqueued calls and saga functions, on state and on PostgreSQL in turn."""
    with PostgresServer() as server:

        async def trial(folder, seed, **limits):
            async with make_cluster(
                folder, server.create_database if seed % 2 else None
            ) as cluster:
                return await run_trial(cluster, seed, **limits)

        run_rounds("follow_ups", trial, FAULTS, **options)
