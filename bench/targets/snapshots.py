"""The row of what snapshots cost the writers."""

import asyncio
import contextlib
import math
from functools import partial

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench import sql
from bench.load import Sample, open_loop
from bench.repeats import Contender, Spread
from bench.sql import contenders
from bench.targets.figures import Figure, Row, share
from bench.targets.setup import Setup
from participant_sdk import Client
from txcoord.process.collector import calm_collector

_WRITERS = 8
_PER_SECOND = 5


async def snapshots(setup: Setup, row: Row) -> None:
    """Each snapshot reads a row of each database, since a long query would measure itself."""
    taken: list[Sample] = []

    async def read() -> None:
        async with client.snapshot(*contenders.BANKS):
            for bank in contenders.BANKS:
                await client.call(bank, "balance", account=0)

    async def beside(writers: Contender, seconds: float) -> Sample:
        writing, reading = await asyncio.gather(
            writers.run(seconds), open_loop(read, _PER_SECOND, seconds)
        )
        taken.append(reading)
        return writing

    with contextlib.ExitStack() as stack:
        cluster, banks, databases = sql.open_site(stack, _WRITERS, setup.accounts)
        writing = contenders.txcoord(databases, cluster.address, one_shot=False, readers=2)
        async with writing as writers, Client(cluster.address) as client:
            calm_collector()
            both = {"with snapshots": Contender(partial(beside, writers)), "without": writers}
            ours, alone = row.keep(await setup.plan.interleave(both)).values()
            hold_ms, basis = await _median_hold(cluster.http_address)
        row.audit_faults += sql.audit(banks, databases.ledgers)
    if failures := sum(sample.aborts + sample.refusals for sample in taken):
        row.audit_faults.append(f"{failures} snapshots failed")
    what = f"{_WRITERS} writers beside {_PER_SECOND} snapshots a second, of the rate without"
    row.figures += [
        share(what, ours, alone, 0.85),
        Figure("Median hold, at most", Spread.of([hold_ms]), "{:g} ms", basis, at_most=25),
    ]


async def _median_hold(http_address: str) -> tuple[float, str]:
    """The upper bound of its bucket in the daemon's histogram. The target is such a bound."""
    async with aiohttp.request("GET", f"http://{http_address}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    [samples] = [f.samples for f in families if f.name == "txcoord_snapshot_hold_seconds"]
    within = {float(s.labels["le"]) * 1000: s.value for s in samples if "le" in s.labels}
    if not (holds := within[math.inf]):
        return math.inf, "no hold"
    mean_ms = next(s.value for s in samples if s.name.endswith("_sum")) * 1000 / holds
    bound_ms = min(ms for ms, count in within.items() if count > holds / 2)
    basis = f"{within[bound_ms]:,.0f} of {holds:,.0f} holds were within it; mean {mean_ms:.1f} ms"
    return bound_ms, basis
