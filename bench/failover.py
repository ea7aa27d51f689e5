"""The log in PostgreSQL: how long a failover takes, and what the log costs."""

import asyncio
import contextlib
import gc
import signal
import time
from collections.abc import Callable
from typing import Any

import click
import structlog

from bench import command
from bench.prefill import prefill_history
from bench.repeats import Plan, Spread, progress, ratio, summarize
from bench.sites import LocalSite, bank_names, local_site
from bench.workloads import Workload
from coordinator.cli.demo.cluster import ClusterFailed
from coordinator.cli.remote import json_option
from coordinator.core import Settings
from coordinator.log.postgres import PostgresLog
from coordinator.runtime.engine import Engine
from participant_sdk import TransactionAborted
from throwaway import PostgresServer
from txcoord.wire import ids

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "handover": signal.SIGTERM}
_TARGETS_S = {"kill": 3, "freeze": 10, "handover": 1}
_CALLERS = 32
_ACCOUNTS = 10_000
_COMMITS_BETWEEN_FAULTS = 200
_PATIENCE_S = 60.0


@click.command()
@click.option("--repeats", default=3, type=click.IntRange(1, 100))
@json_option
def failover(repeats: int, as_json: bool) -> None:
    """From a signal to the leader until its successor's first commit, with default settings."""
    pauses_s, faults = command.run(_fail_over(repeats))
    rows = [
        {"fault": fault, **_spread(times_s, "s"), "target_s": _TARGETS_S[fault]}
        for fault, times_s in pauses_s.items()
    ]
    command.report(rows, faults, as_json)


class _Load:
    """Transfers that note which epoch committed them."""

    def __init__(self, site: LocalSite) -> None:
        self._site = site
        self.commits = 0
        # By epoch id, when its first commit was heard.
        self.first_s: dict[str, float] = {}
        self.is_over = False

    async def call(self, account: int) -> None:
        client, amounts = self._site.client, dict(zip(self._site.ledgers, (-1, 1), strict=True))
        while not self.is_over:
            with contextlib.suppress(TransactionAborted):
                async with client.transaction() as transaction:
                    for bank, amount in amounts.items():
                        await client.call(bank, "change", account=str(account), amount=amount)
                self.first_s.setdefault(ids.epoch_of(transaction.id), time.perf_counter())
                self.commits += 1
                for bank, amount in amounts.items():
                    self._site.ledgers[bank].balances[account] += amount

    async def warm_up(self) -> None:
        goal = self.commits + _COMMITS_BETWEEN_FAULTS
        await _until(lambda: self.commits >= goal, "Commits did not go on.")

    async def next_epoch_s(self) -> float:
        known = len(self.first_s)
        await _until(lambda: len(self.first_s) > known, "No standby took over.")
        return list(self.first_s.values())[known]


async def _fail_over(repeats: int) -> tuple[dict[str, list[float]], list[str]]:
    pauses_s: dict[str, list[float]] = {fault: [] for fault in _SIGNALS}
    with PostgresServer() as server:
        url = server.create_database().url
        async with local_site(accounts=_ACCOUNTS, log_url=url, standbys=1) as site:
            cluster, load = site.cluster, _Load(site)
            async with asyncio.TaskGroup() as callers:
                for account in range(_CALLERS):
                    callers.create_task(load.call(account))
                for fault in [*_SIGNALS] * repeats:
                    await _leader(site)
                    await load.warm_up()
                    leader, began_s = await _leader(site), time.perf_counter()
                    cluster.processes[leader].send_signal(_SIGNALS[fault])
                    pauses_s[fault].append(await load.next_epoch_s() - began_s)
                    progress(f"{fault}: {pauses_s[fault][-1]:.2f} s")
                    cluster.kill(leader)
                    cluster.start(leader)
                await _leader(site)
                load.is_over = True
            return pauses_s, await site.audit()


async def _leader(site: LocalSite) -> str:
    """Waits until the other daemon stands by."""
    deadline_s = time.perf_counter() + _PATIENCE_S
    while time.perf_counter() < deadline_s:
        states = {await site.readiness(name): name for name in site.cluster.daemons}
        if states.keys() == {"ready", "standby"}:
            return states["ready"]
        await asyncio.sleep(0.1)
    raise ClusterFailed("There is no leader with a standby.")


async def _until(condition: Callable[[], bool], complaint: str) -> None:
    deadline_s = time.perf_counter() + _PATIENCE_S
    while not condition():
        if time.perf_counter() > deadline_s:
            raise ClusterFailed(complaint)
        await asyncio.sleep(0.01)


@click.command()
@click.option("--records", default=1_000_000, type=click.IntRange(10), help="Of the larger log.")
@click.option("--repeats", default=21, type=click.IntRange(1, 1000))
@json_option
def takeover(records: int, repeats: int, as_json: bool) -> None:
    """From connecting until ready to serve, on a log with many records and one with a tenth."""
    times_ms, faults = command.run(_take_over((records // 10, records), repeats))
    rows = [{"records": size, **_spread(times, "ms")} for size, times in times_ms.items()]
    small, large = (Spread.of(times).median for times in times_ms.values())
    command.report(rows, faults, as_json, large_to_small=round(large / small, 2))


async def _take_over(
    sizes: tuple[int, int], repeats: int
) -> tuple[dict[int, list[float]], list[str]]:
    times_ms: dict[int, list[float]] = {size: [] for size in sizes}
    quiet = structlog.wrap_logger(structlog.ReturnLogger())
    with PostgresServer() as server:
        databases = {size: server.create_database() for size in sizes}
        for size, database in databases.items():
            progress(f"Writing {size:,} records.")
            await prefill_history(PostgresLog(database.url), size, bank_names(2))
        server.query("checkpoint")
        gc.freeze()
        for size in sizes * repeats:
            # The last holder's session takes a moment to end.
            while True:
                engine = Engine(PostgresLog(databases[size].url), Settings(), logger=quiet)
                began_s = time.perf_counter()
                await engine.start()
                took_s, is_leading = time.perf_counter() - began_s, engine.is_ready
                await engine.stop(0)
                await engine.run()
                if is_leading:
                    break
            times_ms[size].append(took_s * 1000)
        kept = {
            size: db.value("select count(*) from txcoord_log_decisions")
            for size, db in databases.items()
        }
    return times_ms, [
        f"a log holds {n:,} records, not {size:,}" for size, n in kept.items() if n != size
    ]


@click.command()
@click.option("--concurrency", default=256, type=click.IntRange(1, 5000))
@command.accounts_option
@command.plan_options
@json_option
def logs(concurrency: int, accounts: int, seconds: float, repeats: int, as_json: bool) -> None:
    """Transfers with the log in PostgreSQL, in turns with the same on SQLite."""
    rows, faults, ratios = command.run(_compare(concurrency, accounts, Plan(seconds, repeats)))
    command.report(rows, faults, as_json, postgresql_to_sqlite=ratios)


async def _compare(
    concurrency: int, accounts: int, plan: Plan
) -> tuple[list[dict[str, Any]], list[str], dict[str, float]]:
    modes = ("interactive", "one-shot", "read-only")
    with PostgresServer() as server:
        async with (
            local_site(accounts=accounts) as sqlite,
            local_site(accounts=accounts, log_url=server.create_database().url) as postgres,
        ):
            results = await plan.interleave(
                {
                    f"{mode}, {name}": Workload(mode).closed(site, concurrency)
                    for mode in modes
                    for name, site in (("SQLite", sqlite), ("PostgreSQL", postgres))
                }
            )
            faults = await sqlite.audit() + await postgres.audit()
    ratios = {
        mode: round(ratio(results[f"{mode}, PostgreSQL"], results[f"{mode}, SQLite"]).median, 2)
        for mode in modes
    }
    return summarize(results), faults, ratios


def _spread(values: list[float], unit: str) -> dict[str, float]:
    return {f"{name}_{unit}": round(v, 2) for name, v in Spread.of(values)._asdict().items()}
