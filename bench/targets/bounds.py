"""The rows about bytes: large results behind a slow participant, and the log's disk."""

import asyncio
import base64
import os
import tempfile
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench.moves import Move, change, saga_steps
from bench.repeats import Spread, progress
from bench.sites import LocalSite, local_site
from bench.targets.figures import Figure, Row
from bench.targets.setup import Setup
from bench.workloads import Workload
from coordinator.core import PRUNE_INTERVAL_S
from participant_sdk import Call, Client, Overloaded, Participant, StateStore
from throwaway import Database, PostgresServer

_ONE_SHOTS = 1_100
_RESULT_BYTES = 1_000_000
_BYSTANDERS = 8
_TIMEOUT_S = 300.0
_RECORDS_PER_S = 2_000
_AT_ONCE = 100
_SAGA_BYTES = 950


async def _on_each_log(
    setup: Setup,
) -> AsyncGenerator[tuple[str, LocalSite, Database | None], None]:
    async with local_site(2, setup.accounts) as site:
        yield "SQLite", site, None
    with PostgresServer() as server:
        database = server.create_database()
        async with local_site(2, setup.accounts, log_url=database.url) as site:
            yield "PostgreSQL", site, database


async def backlog(setup: Setup, row: Row) -> None:
    async with aclosing(_on_each_log(setup)) as sites:
        async for log, site, _ in sites:
            await _hold_up(site, log, setup, row)


async def disk(setup: Setup, row: Row) -> None:
    async with aclosing(_on_each_log(setup)) as sites:
        async for log, site, database in sites:
            await _weigh(site, log, database, round(setup.plan.seconds * _RECORDS_PER_S), row)


async def _hold_up(site: LocalSite, log: str, setup: Setup, row: Row) -> None:
    progress(f"Holding up {_ONE_SHOTS:,} large results, on a {log} log.")
    # PostgreSQL would compress anything simpler.
    text = base64.b64encode(os.urandom(_RESULT_BYTES * 3 // 4)).decode()
    address, go_on = site.cluster.address, asyncio.Event()
    fetched = asyncio.Semaphore(0)

    async def fetch() -> str:
        fetched.release()
        return text

    async def ping() -> None:
        pass

    async def wait() -> None:
        await go_on.wait()

    async def send(client: Client, number: int) -> bool:
        calls = [Call("large", "fetch"), Call("slow", "wait")]
        try:
            await client.transact(calls, operation_id=f"large-{number}", timeout=_TIMEOUT_S)
        except Overloaded:
            return False
        return True

    with tempfile.TemporaryDirectory() as folder:
        large = Participant("large", StateStore(Path(folder) / "large"), address=address)
        slow = Participant("slow", StateStore(Path(folder) / "slow"), address=address)
        large.method(fetch)
        large.method(ping)
        slow.method(wait)
        async with large, slow, Client(address) as client, AsyncExitStack() as stack:
            sending = []
            # In waves, so that every result reaches the daemon, and none is refused on its way.
            for start in range(0, _ONE_SHOTS, _AT_ONCE):
                other = await stack.enter_async_context(Client(address))
                wave = range(start, start + _AT_ONCE)
                sending += [asyncio.create_task(send(other, number)) for number in wave]
                for _ in wave:
                    await asyncio.wait_for(fetched.acquire(), _TIMEOUT_S)
                await client.transact([Call("large", "ping")], timeout=_TIMEOUT_S)
            beside = await Workload().closed(site, _BYSTANDERS).run(setup.plan.seconds)
            go_on.set()
            committed = [number for number, did in enumerate(await asyncio.gather(*sending)) if did]
            # Their stored results, all asked for at once.
            await asyncio.gather(*(send(client, number) for number in committed))
    row.keep({f"bystanders, {log} log": [beside]})
    peak_mib, failures = site.peak_mib()["peak_daemon_mib"], await _metric(site, "log_failures")
    row.audit_faults += await site.audit()
    row.figures += [
        Figure(
            f"Daemon with {_ONE_SHOTS:,} results of 1 MB behind a slow participant, {log} log",
            Spread.of([peak_mib]),
            "{:,.0f} MiB",
            f"{len(committed):,} committed, and the rest were refused",
            at_most=600,
        ),
        Figure(
            "Bystanders that failed meanwhile",
            Spread.of([beside.refusals + beside.aborts]),
            "{:,.0f}",
            f"{beside.per_second:,.0f} commits a second",
            at_most=0,
        ),
        Figure("Log writes that failed or overran", Spread.of([failures]), "{:,.0f}", at_most=0),
    ]


async def _weigh(
    site: LocalSite, log: str, database: Database | None, count: int, row: Row
) -> None:
    client, banks = site.client, list(site.ledgers)

    def moves(number: int) -> list[Move]:
        return [(bank, number % site.ledgers[bank].accounts, 0) for bank in banks]

    def plain(number: int) -> Awaitable[object]:
        return client.transact(map(change, moves(number)))

    def with_id(number: int) -> Awaitable[object]:
        return client.transact(map(change, moves(number)), operation_id=str(uuid.uuid4()))

    async def saga(number: int) -> None:
        steps = saga_steps(moves(number))
        await (await client.start_saga(steps, operation_id=str(uuid.uuid4()))).result()

    def enqueue(number: int) -> Awaitable[object]:
        (bank, account, _), then = moves(number)
        arguments = {"account": str(account), "amount": 0, "then": then}
        return client.transact([Call(bank, "change_and_enqueue", arguments)])

    async def size_after(send: Callable[[int], Awaitable[object]]) -> float:
        for start in range(0, count, _AT_ONCE):
            await asyncio.gather(*map(send, range(start, min(start + _AT_ONCE, count))))
            if database is not None:
                # Autovacuum keeps the dead rows to a fixed number, which a run this short never
                # reaches. Counted with the records, they would seem to grow with the retention.
                await asyncio.to_thread(database.query, "vacuum")
        # The daemon measures its log this often.
        await asyncio.sleep(2 * PRUNE_INTERVAL_S)
        return await _metric(site, "log_size_bytes")

    before = await size_after(plain)
    for what, send in (
        ("a transfer", plain),
        ("a transfer with an operation id", with_id),
        ("a finished saga of two steps", saga),
        ("a change, and the call that it enqueues", enqueue),
    ):
        after = await size_after(send)
        each, before = Spread.of([(after - before) / count]), after
        at_most = _SAGA_BYTES if send is saga and log == "SQLite" else None
        row.figures.append(Figure(f"{log} log, for {what}", each, "{:,.0f} bytes", at_most=at_most))
    row.audit_faults += await site.audit()


async def _metric(site: LocalSite, name: str) -> float:
    async with aiohttp.request("GET", f"http://{site.cluster.http_address}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return next(f.samples[0].value for f in families if f.name == f"txcoord_{name}")
