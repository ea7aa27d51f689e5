"""The two-PostgreSQL benchmark."""

import contextlib
import json
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import uvloop

from bench import sql_contenders
from bench.load import ACCOUNTS
from bench.sql_contenders import Done, Run
from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from coordinator.cli.remote import print_table
from throwaway import Database, PostgresServer, ServerFailed

_CEILING = "asyncpg, no log"
_WARM_UP_S = 1.0
# The contenders take turns, so that a drift in the machine's speed falls on all of them.
_ROUNDS = 3


@click.command()
@click.option("--seconds", default=6.0, type=click.FloatRange(min=0.1), help="For each row.")
@click.option("--concurrency", default=32, type=click.IntRange(1, 256))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def sql(seconds: float, concurrency: int, as_json: bool) -> None:
    """Transfers between two PostgreSQL servers, beside two ways that keep no log."""
    with contextlib.ExitStack() as stack:
        try:
            databases = [_open_bank(stack, concurrency) for _ in range(2)]
        except ServerFailed as error:
            raise click.ClickException(str(error)) from None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(Cluster(folder, banks=()))
        cluster.start(COORDINATOR)
        urls = [database.url for database in databases]
        results, done = uvloop.run(_measure(urls, cluster.address, seconds, concurrency))
        audit_passed = audit(databases, done)
    if as_json:
        click.echo(json.dumps({"results": results, "audit_passed": audit_passed}, indent=2))
    else:
        print_table(list(results[0]), [list(row.values()) for row in results])
        click.echo(f"\naudit: {'passed' if audit_passed else 'FAILED'}")
    if not audit_passed:
        raise SystemExit(1)


def _open_bank(stack: contextlib.ExitStack, concurrency: int) -> Database:
    room = 5 * concurrency + 20
    server = PostgresServer(
        shared_buffers="128MB", max_connections=room, max_prepared_transactions=room
    )
    database = stack.enter_context(server).create_database()
    database.query(
        "create table accounts (id integer primary key, balance bigint) with (fillfactor = 80)",
        f"insert into accounts select generate_series(0, {ACCOUNTS - 1}), 0",
        "vacuum analyze accounts",
        "checkpoint",
    )
    return database


async def _measure(
    urls: Sequence[str], address: str, seconds: float, concurrency: int
) -> tuple[list[dict[str, Any]], list[Done]]:
    contenders = {
        "txcoord, block": sql_contenders.txcoord(urls, concurrency, address, one_shot=False),
        "txcoord, one-shot": sql_contenders.txcoord(urls, concurrency, address, one_shot=True),
        _CEILING: sql_contenders.asyncpg_without_log(urls, concurrency),
        "SQLAlchemy twophase, no log": sql_contenders.sqlalchemy_twophase(urls, concurrency),
    }
    runs: dict[str, Run] = {}
    everything: list[Done] = []
    latencies_s: dict[str, list[float]] = {name: [] for name in contenders}
    elapsed_s = dict.fromkeys(contenders, 0.0)
    async with contextlib.AsyncExitStack() as stack:
        for name, contender in contenders.items():
            runs[name] = await stack.enter_async_context(contender)
            everything += await runs[name](time.perf_counter() + min(seconds, _WARM_UP_S))
        for number in range(1, _ROUNDS + 1):
            click.echo(f"Round {number} of {_ROUNDS} at concurrency {concurrency}.", err=True)
            for name, run in runs.items():
                began_s = time.perf_counter()
                done = await run(began_s + seconds / _ROUNDS)
                elapsed_s[name] += time.perf_counter() - began_s
                latencies_s[name] += [each.latency_s for each in done]
                everything += done
    per_second = {name: len(latencies_s[name]) / elapsed_s[name] for name in runs}
    results = [
        {
            "contender": name,
            "concurrency": concurrency,
            "per_second": round(per_second[name]),
            "of_ceiling": round(per_second[name] / per_second[_CEILING], 2),
            "p50_ms": round(1e3 * sorted(each)[len(each) // 2], 2),
            "p99_ms": round(1e3 * sorted(each)[int(len(each) * 0.99)], 2),
        }
        for name, each in latencies_s.items()
    ]
    return results, everything


def audit(databases: Sequence[Database], done: Sequence[Done]) -> bool:
    """Every account moved by exactly the transfers that were counted, and nothing is prepared."""
    first, second = databases
    sent = first.query("select id, -balance from accounts where balance <> 0")
    received = second.query("select id, balance from accounts where balance <> 0")
    return (
        dict(sent) == Counter(each.source for each in done)
        and dict(received) == Counter(each.target for each in done)
        and not (first.prepared() or second.prepared())
    )
