"""The transfer benchmark."""

import json
import tempfile
from pathlib import Path
from typing import Any

import click
import psutil
import uvloop

from bench import yardstick
from bench.load import ACCOUNTS, MODES, Transfers
from coordinator.cli.demo.bank import OPENING_BALANCE
from coordinator.cli.demo.cluster import COORDINATOR, Books, Cluster
from coordinator.cli.remote import print_table
from participant_sdk import Client

_WARM_UP_S = 1.0


@click.command()
@click.option("--seconds", default=5.0, type=click.FloatRange(min=0.1), help="For each row.")
@click.option("--mode", "modes", multiple=True, default=MODES, type=click.Choice(MODES))
@click.option("--concurrency", multiple=True, default=(1, 32, 256), type=click.IntRange(min=1))
@click.option(
    "--yardstick",
    "script",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A reference script to run beside the highest concurrency.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def transfers(
    seconds: float,
    modes: tuple[str, ...],
    concurrency: tuple[int, ...],
    script: Path | None,
    as_json: bool,
) -> None:
    """Transfers between two banks of 100,000 accounts, with full durability."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        report = uvloop.run(_measure(cluster, seconds, modes, concurrency, script))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        for rows in filter(None, (report["results"], report["yardstick"])):
            print_table(list(rows[0]), [list(row.values()) for row in rows])
            click.echo()
        click.echo(f"audit: {'passed' if report['audit_passed'] else 'FAILED'}")
    if not report["audit_passed"]:
        raise SystemExit(1)


async def _measure(
    cluster: Cluster,
    seconds: float,
    modes: tuple[str, ...],
    concurrencies: tuple[int, ...],
    script: Path | None,
) -> dict[str, Any]:
    results, references = [], []
    async with Client(cluster.address) as client:
        await cluster.start_all(client)
        load = Transfers(client)
        click.echo(f"Opening {ACCOUNTS:,} accounts in each bank.", err=True)
        await load.open_accounts()
        for mode in modes:
            for concurrency in concurrencies:
                click.echo(f"Running {mode} at concurrency {concurrency}.", err=True)
                await load.run(mode, concurrency, min(seconds, _WARM_UP_S))
                tally = await load.run(mode, concurrency, seconds)
                latencies_s = sorted(tally.latencies_s)
                results.append(
                    {
                        "mode": mode,
                        "concurrency": concurrency,
                        "per_second": round(len(latencies_s) / tally.elapsed_s),
                        "p50_ms": round(1e3 * latencies_s[len(latencies_s) // 2], 2),
                        "p99_ms": round(1e3 * latencies_s[int(len(latencies_s) * 0.99)], 2),
                        "aborts": tally.aborts,
                        "daemon_mib": _peak_mib(cluster, COORDINATOR),
                        "bank_mib": max(_peak_mib(cluster, bank) for bank in cluster.banks),
                    }
                )
    books = await cluster.close_books()
    if script is not None:
        for mode in ("textbook", *modes):
            click.echo(f"Running the yardstick's {mode}.", err=True)
            references.append(await yardstick.measure(script, mode, max(concurrencies), seconds))
    return {"results": results, "yardstick": references, "audit_passed": _audit(load, books)}


def _peak_mib(cluster: Cluster, name: str) -> int:
    """The process's highest resident size so far. Only Linux keeps that; elsewhere, the current."""
    pid = cluster.processes[name].pid
    if psutil.LINUX:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10
    return psutil.Process(pid).memory_info().rss >> 20


def _audit(load: Transfers, books: dict[str, Books]) -> bool:
    accounts = [str(account) for account in range(ACCOUNTS)]
    return (
        books["bank-a"].balances == {a: OPENING_BALANCE - load.sent[a] for a in accounts}
        and books["bank-b"].balances == {a: OPENING_BALANCE + load.received[a] for a in accounts}
        and not any(book.prepared for book in books.values())
    )
