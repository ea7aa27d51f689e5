"""The two-PostgreSQL benchmark."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from bench import command, yardstick
from bench.ledger import Ledger
from bench.repeats import Contender, Plan, Results, progress, ratio, summarize
from bench.sql import bitronix, contenders
from bench.sql.contenders import Databases
from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from coordinator.cli.remote import json_option
from throwaway import Database, PostgresServer
from txcoord.process.collector import calm_collector

BLOCK = "txcoord, block"
ONE_SHOT = "txcoord, one-shot"
SESSIONS = "txcoord, blocking sessions"
ONE_TRIP = "one-trip yardstick"
ASYNCPG = "asyncpg, no log"
SQLALCHEMY = "SQLAlchemy twophase, no log"
BITRONIX = "Bitronix"


@click.command()
@click.option("--concurrency", default=32, type=click.IntRange(1, 256))
@click.option("--bitronix", "with_bitronix", is_flag=True, help="Add Bitronix, a Java XA manager.")
@command.accounts_option
@command.plan_options
@json_option
def sql(
    concurrency: int,
    with_bitronix: bool,
    accounts: int,
    seconds: float,
    repeats: int,
    as_json: bool,
) -> None:
    """Transfers between two PostgreSQL servers, beside other ways to do them."""
    if with_bitronix:
        bitronix.require()
    plan = Plan(seconds, repeats)
    names = [BITRONIX] * with_bitronix + [BLOCK, ONE_SHOT, SESSIONS, ASYNCPG, SQLALCHEMY]
    results, faults = command.run(measure(plan, concurrency, accounts, names))
    rows = summarize(results)
    for row, samples in zip(rows, results.values(), strict=True):
        row["of_ceiling"] = round(ratio(samples, results[ASYNCPG]).median, 2)
    command.report(rows, faults, as_json)


async def measure(
    plan: Plan, concurrency: int, accounts: int, names: Sequence[str], script: Path | None = None
) -> tuple[Results, list[str]]:
    """The results, and the audit's faults. The yardstick `script` joins the named contenders.

    Name Bitronix first, so that the others do not go cold during its long warm-up.
    """
    with contextlib.ExitStack() as stack:
        progress("Starting two PostgreSQL servers.")
        cluster, banks, databases = open_site(stack, concurrency, accounts)
        openings: dict[str, Callable[[], contextlib.AbstractAsyncContextManager[Contender]]] = {
            BLOCK: partial(contenders.txcoord, databases, cluster.address, one_shot=False),
            ONE_SHOT: partial(contenders.txcoord, databases, cluster.address, one_shot=True),
            SESSIONS: partial(contenders.txcoord_sessions, databases, cluster.address),
            ASYNCPG: partial(contenders.asyncpg_without_log, databases),
            SQLALCHEMY: partial(contenders.sqlalchemy_twophase, databases),
            BITRONIX: partial(bitronix.contender, databases, cluster.folder),
        }
        async with contextlib.AsyncExitStack() as running:
            ready = {name: await running.enter_async_context(openings[name]()) for name in names}
            if script is not None:
                ready[ONE_TRIP] = yardstick.on_databases(script, databases.urls, concurrency)
            calm_collector()
            results = await plan.interleave(ready)
        return results, audit(banks, databases.ledgers)


def open_site(
    stack: contextlib.ExitStack, concurrency: int, accounts: int
) -> tuple[Cluster, list[Database], Databases]:
    """A coordinator, two banks on a server each, and what a contender needs of them."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster = stack.enter_context(Cluster(folder, banks=()))
    cluster.start(COORDINATOR)
    banks = [_open_bank(stack, concurrency, accounts) for _ in range(2)]
    ledgers = [Ledger([0] * accounts) for _ in banks]
    return cluster, banks, Databases([bank.url for bank in banks], ledgers, concurrency)


def _open_bank(stack: contextlib.ExitStack, concurrency: int, accounts: int) -> Database:
    room = 7 * concurrency + 30
    server = PostgresServer(
        shared_buffers="128MB", max_connections=room, max_prepared_transactions=room
    )
    database = stack.enter_context(server).create_database()
    database.query(
        "create table accounts (id integer primary key, balance bigint) with (fillfactor = 80)",
        f"insert into accounts select generate_series(0, {accounts - 1}), 0",
        "vacuum analyze accounts",
        "checkpoint",
    )
    return database


def audit(banks: Sequence[Database], ledgers: Sequence[Ledger]) -> list[str]:
    faults = []
    for number, (bank, ledger) in enumerate(zip(banks, ledgers, strict=True), 1):
        found: dict[int, int] = dict(bank.query("select id, balance from accounts"))
        faults += ledger.faults(f"database {number}", found, len(bank.prepared()))
    return faults
