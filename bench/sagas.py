"""The saga benchmark."""

import asyncio
import time

import click

from bench import command
from bench.moves import saga_steps
from bench.repeats import Plan, Results, ratio, summarize
from bench.sites import LocalSite, local_site
from bench.workloads import Workload
from coordinator.cli.demo.cluster import COORDINATOR
from coordinator.cli.remote import json_option
from participant_sdk import Saga

_DEAD = "bench-3"


@click.command()
@click.option("--concurrency", default=256, type=click.IntRange(min=1))
@click.option(
    "--waiting",
    default=10_000,
    type=click.IntRange(1, 50_000),
    help="Sagas that wait on a dead participant.",
)
@command.accounts_option
@command.plan_options
@json_option
def sagas(
    concurrency: int, waiting: int, accounts: int, seconds: float, repeats: int, as_json: bool
) -> None:
    """Two-step sagas beside one-shot transfers, with and without sagas that wait."""
    rows = []

    async def compare(site: LocalSite, when: str) -> None:
        modes = {
            f"{m}, {when}": Workload(m).closed(site, concurrency) for m in ("one-shot", "saga")
        }
        results: Results = await Plan(seconds, repeats).interleave(modes)
        one_shots, _ = results.values()
        for row, samples in zip(summarize(results), results.values(), strict=True):
            row["of_one_shot"] = round(ratio(samples, one_shots).median, 2)
            rows.append(row | {"daemon_mib": round(site.resident_mib(COORDINATOR))})

    async def measure() -> None:
        async with local_site(3, accounts) as site:
            await compare(site, "before")
            site.cluster.kill(_DEAD)
            parked = await _park(site, waiting, concurrency)
            await compare(site, f"{waiting:,} waiting")
            began_s = time.perf_counter()
            site.cluster.start(_DEAD)
            await asyncio.gather(*(saga.result() for saga in parked))
            drain_s = round(time.perf_counter() - began_s, 1)
            await compare(site, "after")
            command.report(rows, await site.audit(), as_json, drain_s=drain_s)

    command.run(measure())


async def _park(site: LocalSite, count: int, concurrency: int) -> list[Saga]:
    numbers, parked = iter(range(count)), []

    async def park() -> None:
        for number in numbers:
            account = number % site.ledgers[_DEAD].accounts
            moves = [("bench-1", account, -1), (_DEAD, account, 1)]
            parked.append(await site.client.start_saga(saga_steps(moves)))
            for bank, account, amount in moves:
                site.ledgers[bank].balances[account] += amount

    await asyncio.gather(*(park() for _ in range(concurrency)))
    return parked
