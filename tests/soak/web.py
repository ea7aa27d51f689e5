"""Kills the workers of real web servers, and the daemon, under load."""

import click

from tests.faults.web.servers import SERVERS
from tests.faults.web.trial import FAULTS, run_trial, running
from tests.soak._rounds import round_options, run_rounds
from throwaway import PostgresServer


@click.command()
@round_options
@click.option("--only", type=click.Choice(list(SERVERS)), help="One, in place of each in turn.")
def soak(only, **options):
    """Runs each framework's example with three workers, and audits both its databases."""

    async def trial(folder, seed, kills, duration_s, **_):
        name = only or list(SERVERS)[seed % len(SERVERS)]
        click.echo(f"Seed {seed} runs on {name}.")
        with PostgresServer() as server:
            databases = server.create_database(), server.create_database()
            async with running(folder, SERVERS[name], databases) as started:
                return await run_trial(*started, seed, kills=kills, duration_s=duration_s)

    run_rounds(f"web --only {only}" if only else "web", trial, FAULTS, **options)
