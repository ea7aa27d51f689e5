"""Snapshots over PostgreSQL and MariaDB, through kills and failovers."""

import asyncio
import secrets
import shutil
import tempfile
import traceback
from pathlib import Path

import click

from tests.faults.snapshots.trial import EVERY_FAULT, Trial, ledger_cluster
from tests.soak import duration_option


@click.command()
@duration_option
@click.option("--snapshots", default=1_000, type=click.IntRange(1), help="At least so many. [1000]")
@click.option("--seed", type=click.IntRange(0), help="Orders the faults. [random]")
def soak(duration_s, snapshots, seed):
    """Checks the total of each snapshot, beside plain reads that get it wrong. It runs once."""
    seed = secrets.randbelow(10**12) if seed is None else seed
    folder = Path(tempfile.mkdtemp(prefix="txcoord-soak-"))

    async def run():
        async with ledger_cluster(folder) as cluster:
            return await Trial(cluster, seed).run(snapshots, EVERY_FAULT)

    try:
        counts = asyncio.run(run())
    except Exception:
        traceback.print_exc()
        raise click.ClickException(
            f"Seed {seed} failed. Its logs are in {folder}. The same faults strike under:\n"
            f"  .venv/bin/python -m tests.soak snapshots --seed {seed} --snapshots {snapshots}"
        ) from None
    shutil.rmtree(folder)
    click.echo(", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())) + ".")
