"""How quickly deadlocks are broken."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import click
import uvloop

from coordinator.cli.demo.bank import OPENING_BALANCE
from coordinator.cli.demo.cluster import Cluster
from coordinator.cli.text import print_table
from participant_sdk import AbortReason, Client, TransactionAborted

_WORKERS = 32
_CELLS = [(bank, account) for bank in ("bank-a", "bank-b") for account in ("x", "y")]


@click.command()
@click.option("--cycles", default=200, type=click.IntRange(min=1), help="Deadlocks to provoke.")
@click.option("--rounds", default=5, type=click.IntRange(min=1), help="For each of 32 workers.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def deadlocks(cycles: int, rounds: int, as_json: bool) -> None:
    """Deadlocks across two banks, then 32 workers that lock four keys in random order."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        report = uvloop.run(_measure(cluster, cycles, rounds))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        print_table(["figure", "value"], list(report.items()))
    if not report["totals_exact"] or report["cycles_with_one_victim"] != cycles:
        raise SystemExit(1)


async def _measure(cluster: Cluster, cycles: int, rounds: int) -> dict[str, float]:
    async with Client(cluster.address) as client:
        await cluster.start_all(client)
        victims_s = [await _cycle(client) for _ in range(cycles)]
        began_s = time.perf_counter()
        runs = await asyncio.gather(*(_scramble(client, rounds) for _ in range(_WORKERS)))
        elapsed_s = time.perf_counter() - began_s
    books = await cluster.close_books()
    times_s = [time_s for victims in victims_s for time_s in victims]
    return {
        "cycles_with_one_victim": sum(len(victims) == 1 for victims in victims_s),
        "broken_p50_ms": round(1e3 * statistics.median(times_s), 1),
        "broken_max_ms": round(1e3 * max(times_s), 1),
        "random_order_commits": _WORKERS * rounds,
        "random_order_attempts": sum(runs),
        "random_order_seconds": round(elapsed_s, 1),
        "totals_exact": all(
            books[bank].balances[account] == OPENING_BALANCE + _WORKERS * rounds
            for bank, account in _CELLS
        ),
    }


async def _cycle(client: Client) -> list[float]:
    """For each victim, the time from the call that closes the cycle to its error."""
    both_hold, victims_s = asyncio.Barrier(2), []

    async def lock(first: str, second: str) -> None:
        try:
            async with client.transaction():
                await client.call(first, "change", account="cycle", amount=1)
                await both_hold.wait()
                began_s = time.perf_counter()
                await client.call(second, "change", account="cycle", amount=1)
        except TransactionAborted as error:
            if error.reason is not AbortReason.DEADLOCK:
                raise
            victims_s.append(time.perf_counter() - began_s)

    await asyncio.gather(lock("bank-a", "bank-b"), lock("bank-b", "bank-a"))
    return victims_s


async def _scramble(client: Client, rounds: int) -> int:
    """Returns how many attempts it took."""
    attempts = 0

    async def add_to_all() -> None:
        nonlocal attempts
        attempts += 1
        for bank, account in order:
            await client.call(bank, "change", account=account, amount=1)

    for _ in range(rounds):
        order = random.sample(_CELLS, len(_CELLS))
        await client.run(add_to_all)
    return attempts
