"""The rows on overload that ends: catching up after a pause, and crowds on a few keys or pools."""

import asyncio
import contextlib
import random
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import cast

import psutil

from bench import sql
from bench.load import Operation, catch_up, closed_loop
from bench.moves import Move, change
from bench.repeats import Contender, Spread, progress
from bench.sites import LocalSite, local_site
from bench.sql import contenders
from bench.targets.figures import Figure, Row, growth, share
from bench.targets.setup import CONCURRENCY, Setup
from bench.workloads import Workload
from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from throwaway import Database
from txcoord.process.collector import calm_collector

_PAUSE_S = 3.0
_LOAD = 0.7
_CAUGHT_UP_S = 15.0
_WORKERS = 32
_THREADS = 8

Pause = Callable[[], Awaitable[None]]


async def _freeze(pid: int) -> None:
    """With its children, which is where a PostgreSQL server does its work."""
    parent = psutil.Process(pid)
    with contextlib.ExitStack() as frozen:
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                frozen.callback(process.resume)
        await asyncio.sleep(_PAUSE_S)


async def _freeze_caller() -> None:
    time.sleep(_PAUSE_S)


def _pauses(cluster: Cluster, other: str, pid: int) -> dict[str, Pause]:
    daemon = partial(_freeze, cluster.processes[COORDINATOR].pid)
    return {"the daemon": daemon, other: partial(_freeze, pid), "the caller": _freeze_caller}


def _state_pauses(site: LocalSite) -> dict[str, Pause]:
    return _pauses(site.cluster, "a participant", site.cluster.processes[site.cluster.banks[0]].pid)


def _database_pauses(cluster: Cluster, bank: Database) -> dict[str, Pause]:
    return _pauses(cluster, "a database", cast(subprocess.Popen[bytes], bank.server.process).pid)


async def _catch_up(
    row: Row, load: str, operation: Operation, rate: float, pauses: dict[str, Pause]
) -> None:
    times_s, failures = {}, 0
    for process, pause in pauses.items():
        times_s[process], failed = await catch_up(operation, rate, pause, 2 * _CAUGHT_UP_S)
        failures += failed
    each = ", ".join(f"{process} {seconds:.1f} s" for process, seconds in times_s.items())
    basis = f"{rate:,.0f}/s; {each}; {failures:,} aborted or were refused"
    progress(f"{load}: {basis}")
    slowest = Spread.of([max(times_s.values())])
    what = f"Caught up after a pause: {load}"
    row.figures.append(Figure(what, slowest, "{:.1f} s", basis, at_most=_CAUGHT_UP_S))


async def _near_the_peak(
    setup: Setup, row: Row, load: str, callers: Sequence[Operation], pauses: dict[str, Pause]
) -> None:
    await closed_loop(callers, min(1.0, setup.plan.seconds))
    rate = _LOAD * (await closed_loop(callers, setup.plan.seconds)).per_second
    await _catch_up(row, load, callers[0], rate, pauses)


async def transfers(workloads: Sequence[Workload], setup: Setup, row: Row) -> None:
    for workload in workloads:
        async with local_site(workload.participants, setup.accounts) as site:
            callers = [workload.operation(site)] * CONCURRENCY
            await _near_the_peak(setup, row, str(workload), callers, _state_pauses(site))
            row.audit_faults += await site.audit()


async def held_key(setup: Setup, row: Row) -> None:
    async with local_site(2, setup.accounts) as site:

        async def hold() -> None:
            async with site.client.transaction():
                await site.client.send(change((site.cluster.banks[-1], 0, 0)))
                await asyncio.sleep(_PAUSE_S)

        callers = [Workload(keys="hot").operation(site)] * CONCURRENCY
        load = "one-shots on a key that a block holds"
        await _near_the_peak(setup, row, load, callers, {"the block": hold})
        row.audit_faults += await site.audit()


def _adding(site: LocalSite, moves: Sequence[Move], *, shuffled: bool) -> Operation:
    """One `run` that makes the moves one after another."""

    async def operation() -> None:
        async def make_moves() -> None:
            for move in order:
                await site.client.send(change(move))

        order = random.sample(moves, len(moves)) if shuffled else moves
        await site.client.run(make_moves)
        for bank, account, amount in moves:
            site.ledgers[bank].balances[account] += amount

    return operation


async def hot_pair(setup: Setup, row: Row) -> None:
    async with local_site(2, 2) as site:
        operation = _adding(site, [(bank, 0, 1) for bank in site.ledgers], shuffled=True)
        load, pauses = "runs in both directions on one pair of keys", _state_pauses(site)
        await _catch_up(row, f"{load}, 50 a second", operation, 50, pauses)
        await _near_the_peak(setup, row, load, [operation] * _WORKERS, pauses)
        row.audit_faults += await site.audit()


async def databases(setup: Setup, row: Row) -> None:
    with contextlib.ExitStack() as stack:
        cluster, banks, both = sql.open_site(stack, _WORKERS, setup.accounts)
        async with contenders.both_directions(both, cluster.address) as operation:
            calm_collector()
            load = "runs in both directions on two PostgreSQL databases"
            crowds = {f"{n} workers": _closed(operation, n) for n in (300, _WORKERS)}
            many, few = row.keep(await setup.plan.interleave(crowds)).values()
            row.figures.append(share(f"300 workers against {_WORKERS}: {load}", many, few, 0.8))
            pauses = _database_pauses(cluster, banks[0])
            await _near_the_peak(setup, row, load, [operation] * _WORKERS, pauses)
        row.audit_faults += sql.audit(banks, both.ledgers)


async def sessions(setup: Setup, row: Row) -> None:
    with contextlib.ExitStack() as stack:
        cluster, banks, both = sql.open_site(stack, _THREADS, setup.accounts)
        with contenders.blocking_sessions(both, cluster.address) as (threads, transfer):

            async def operation() -> None:
                await asyncio.wrap_future(threads.submit(transfer, *(accounts := both.pick())))
                both.record(*accounts)

            calm_collector()
            load, pauses = "blocking SQLAlchemy sessions", _database_pauses(cluster, banks[0])
            await _near_the_peak(setup, row, load, [operation] * _THREADS, pauses)
        row.audit_faults += sql.audit(banks, both.ledgers)


def _closed(operation: Operation, workers: int) -> Contender:
    return Contender(partial(closed_loop, [operation] * workers))


async def contention(setup: Setup, row: Row) -> None:
    async with local_site(2, 2) as site:
        moves = [(bank, account, 1) for bank in site.ledgers for account in (0, 1)]
        orders = {
            "random order": _closed(_adding(site, moves, shuffled=True), _WORKERS),
            "one order": _closed(_adding(site, moves, shuffled=False), _WORKERS),
        }
        shuffled, ordered = row.keep(await setup.plan.interleave(orders)).values()
        what = "Runs on four keys in random order, of the ordered rate"
        row.figures.append(share(what, shuffled, ordered, 0.5))

        daemon = psutil.Process(site.cluster.processes[COORDINATOR].pid)
        add = _adding(site, moves[:1], shuffled=False)

        async def cpu_ms(waiters: int) -> float:
            began_s, rounds = sum(daemon.cpu_times()[:2]), 1000 // waiters
            for _ in range(rounds):
                await asyncio.gather(*(add() for _ in range(waiters)))
            return float(1000 * (sum(daemon.cpu_times()[:2]) - began_s) / rounds)

        pairs = [(await cpu_ms(1000), await cpu_ms(100)) for _ in range(setup.plan.repeats)]
        what = "The daemon's CPU for 1,000 runs that wait for one key, against 100"
        row.figures.append(growth(what, [p[0] for p in pairs], [p[1] for p in pairs], "ms", 12))
        row.audit_faults += await site.audit()
