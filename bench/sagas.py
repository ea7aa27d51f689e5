"""The saga benchmark."""

import asyncio
import itertools
import json
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import click
import psutil
import uvloop

from bench.load import ACCOUNTS, Transfers
from coordinator.cli.demo.bank import OPENING_BALANCE
from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from coordinator.cli.remote import print_table
from participant_sdk import Client, Command, Saga

_DEAD = "bank-c"
_WARM_UP_S = 1.0


@click.command()
@click.option("--seconds", default=5.0, type=click.FloatRange(min=0.1), help="For each rate.")
@click.option("--concurrency", default=256, type=click.IntRange(min=1))
@click.option(
    "--waiting",
    default=10_000,
    type=click.IntRange(1, 50_000),
    help="Sagas that wait on a dead participant.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def sagas(seconds: float, concurrency: int, waiting: int, as_json: bool) -> None:
    """Two-step sagas beside one-shot transfers, with and without sagas that wait."""
    banks = ("bank-a", "bank-b", _DEAD)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), banks) as cluster:
        report = uvloop.run(_measure(cluster, seconds, concurrency, waiting))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        rows = report["results"]
        print_table(list(rows[0]), [list(row.values()) for row in rows])
        click.echo(f"\nthe waiting sagas finished {report['drain_s']} s after {_DEAD} was started")
        click.echo(f"audit: {'passed' if report['audit_passed'] else 'FAILED'}")
    if not report["audit_passed"]:
        raise SystemExit(1)


class _Sagas:
    """Each moves 1 from bank-a to another bank, and is counted with the transfers."""

    def __init__(self, client: Client, transfers: Transfers) -> None:
        self._client = client
        self._transfers = transfers

    async def start(self, bank: str, target: str) -> Saga:
        source = str(random.randrange(ACCOUNTS))
        self._transfers.sent[source] += 1
        # No step fails here, and the audit would show a compensation.
        return await self._client.start_saga(
            Command(name, "change", {"account": account, "amount": amount}, compensate="change")
            for name, account, amount in (("bank-a", source, -1), (bank, target, 1))
        )

    async def rate(self, concurrency: int, seconds: float) -> float:
        """Each caller starts a saga, and waits for its result."""
        began_s, finished = time.perf_counter(), itertools.count()

        async def work() -> None:
            while time.perf_counter() < began_s + seconds:
                target = str(random.randrange(ACCOUNTS))
                self._transfers.received[target] += 1
                await (await self.start("bank-b", target)).result()
                next(finished)

        await _together(concurrency, work)
        return next(finished) / (time.perf_counter() - began_s)


async def _measure(
    cluster: Cluster, seconds: float, concurrency: int, waiting: int
) -> dict[str, Any]:
    async with Client(cluster.address) as client:
        await cluster.start_all(client)
        transfers = Transfers(client)
        load, daemon = _Sagas(client, transfers), psutil.Process(cluster.processes[COORDINATOR].pid)
        click.echo(f"Opening {ACCOUNTS:,} accounts in each bank.", err=True)
        await transfers.open_accounts()

        async def row(count: int) -> dict[str, float]:
            click.echo(f"Running with {count:,} sagas waiting.", err=True)
            await transfers.run("one-shot", concurrency, min(seconds, _WARM_UP_S))
            tally = await transfers.run("one-shot", concurrency, seconds)
            one_shots = len(tally.latencies_s) / tally.elapsed_s
            await load.rate(concurrency, min(seconds, _WARM_UP_S))
            rate = await load.rate(concurrency, seconds)
            return {
                "sagas_waiting": count,
                "one_shots_per_second": round(one_shots),
                "sagas_per_second": round(rate),
                "ratio": round(rate / one_shots, 2),
                "daemon_mib": daemon.memory_info().rss >> 20,
            }

        results = [await row(0)]
        cluster.kill(_DEAD)
        targets, parked = iter(range(waiting)), []

        async def park() -> None:
            for target in targets:
                parked.append(await load.start(_DEAD, str(target)))

        await _together(concurrency, park)
        results.append(await row(waiting))
        began_s = time.perf_counter()
        cluster.start(_DEAD)
        await asyncio.gather(*(saga.result() for saga in parked))
        drain_s = round(time.perf_counter() - began_s, 1)
        results.append(await row(0))
    books = await cluster.close_books()
    accounts = [str(account) for account in range(ACCOUNTS)]
    expected = {
        "bank-a": {a: OPENING_BALANCE - transfers.sent[a] for a in accounts},
        "bank-b": {a: OPENING_BALANCE + transfers.received[a] for a in accounts},
        _DEAD: {str(target): OPENING_BALANCE + 1 for target in range(waiting)},
    }
    passed = all(books[b].balances == expected[b] and not books[b].prepared for b in expected)
    return {"results": results, "drain_s": drain_s, "audit_passed": passed}


async def _together(count: int, work: Callable[[], Awaitable[None]]) -> None:
    await asyncio.gather(*(work() for _ in range(count)))
