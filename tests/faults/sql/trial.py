"""One run of the workload on two databases, under faults, and its audit."""

import asyncio
from random import Random

from tests.faults.cluster import Cluster
from tests.faults.sql.nemesis import SqlNemesis, random_sql_faults, random_state_faults
from tests.faults.trial import run_trial
from tests.support.workloads import Mix
from throwaway import PostgresServer


async def run_sql_trial(cluster, seed, schedule=None, **limits):
    """Like `run_trial`. SQL branches are atomic, and have only their database's isolation."""
    cluster.start_receipts()
    report = await run_trial(
        cluster,
        seed,
        schedule or random_sql_faults(cluster, Random(f"schedule {seed}")),
        mix=Mix(keys=24),
        serializable=False,
        nemesis_kind=SqlNemesis,
        **limits,
    )
    # The links to the coordinator run on this loop.
    report.answers["receipt committed"] = await asyncio.to_thread(cluster.audit)
    return report


async def run_state_trial(folder, seed, schedule=None, **limits):
    """Two state stores in one PostgreSQL, which must stay strictly serializable."""
    # A server that commits lazily shows whether the stores insist on durability.
    with PostgresServer(synchronous_commit="off") as server:
        database = server.create_database()
        locations = dict.fromkeys("ab", database.url)
        hooks = [("tests.faults.sql.programs:wait_long_for_a_database",)]
        async with Cluster(folder, locations=locations, hooks=hooks) as cluster:
            cluster.databases = dict.fromkeys("ab", database)
            schedule = schedule or random_state_faults(cluster, Random(f"schedule {seed}"))
            return await run_trial(cluster, seed, schedule, nemesis_kind=SqlNemesis, **limits)
