"""Real faults on SQL participants, their replicas and their database servers."""

import click

from tests.faults.nemesis import WITHOUT_DISK
from tests.faults.sql.cluster import PAIRS, sql_cluster
from tests.faults.sql.nemesis import DATABASE_FAULTS, REPLICA_FAULTS
from tests.faults.sql.trial import run_sql_trial, run_state_trial
from tests.soak._rounds import round_options, run_rounds

_STATE = "state"
_SETUPS = (*PAIRS, _STATE)


@click.command()
@round_options
@click.option("--only", type=click.Choice(_SETUPS), help="One set-up, in place of each in turn.")
def soak(only, **options):
    """Runs PostgreSQL with PostgreSQL, PostgreSQL with MariaDB, and state in PostgreSQL."""

    async def trial(folder, seed, **limits):
        setup = only or _SETUPS[seed % len(_SETUPS)]
        click.echo(f"Seed {seed} runs on {setup}.")
        if setup == _STATE:
            return await run_state_trial(folder, seed, **limits)
        async with sql_cluster(folder, setup) as cluster:
            return await run_sql_trial(cluster, seed, **limits)

    faults = [*WITHOUT_DISK, *DATABASE_FAULTS, *([] if only == _STATE else REPLICA_FAULTS)]
    run_rounds(f"databases --only {only}" if only else "databases", trial, faults, **options)
