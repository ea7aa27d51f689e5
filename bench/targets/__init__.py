"""Measures every performance target, and keeps each row's JSON and plots in a folder."""

import os
import platform
import time
from pathlib import Path

import click
import msgspec
import psutil

from bench import command, delays
from bench.repeats import Plan, progress
from bench.sql import bitronix
from bench.targets.figures import Row
from bench.targets.rows import ROWS
from bench.targets.setup import Setup
from bench.targets.table import markdown


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--row",
    "names",
    multiple=True,
    type=click.Choice(list(ROWS), case_sensitive=False),
    help="Measure only this row. The folder's other rows stay.",
)
@command.yardstick_option
@click.option(
    "--sql-yardstick",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A reference script for two databases.",
)
@click.option("--bitronix", "with_bitronix", is_flag=True, help="Add Bitronix to the postgres row.")
@command.accounts_option
@command.plan_options
def targets(
    folder: Path,
    names: tuple[str, ...],
    script: Path | None,
    sql_yardstick: Path | None,
    with_bitronix: bool,
    accounts: int,
    seconds: float,
    repeats: int,
) -> None:
    """Measures the targets. Exits with 1 if a row or an audit fails, not for a missed target."""
    if with_bitronix:
        bitronix.require()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.ClickException(f"Cannot make {folder}: {error.strerror}.") from None
    suffix = "-delayed" if delays.in_force() else ""
    plan = Plan(seconds, repeats)
    setup = Setup(plan, accounts, folder, suffix, script, with_bitronix, sql_yardstick)
    rows, failures = [], []
    for name in dict.fromkeys(names or ROWS):
        progress(f"== {name}")
        row = Row(delays=delays.in_force(), machine=_machine(), repeats=repeats, seconds=seconds)
        path, began_s = folder / f"{name}{suffix}.json", time.perf_counter()
        # An older figure must not stand in for a run that failed.
        path.unlink(missing_ok=True)
        try:
            command.run(ROWS[name](setup, row))
        except click.ClickException as error:
            progress(error.message)
            failures.append(f"{name}: {error.message}")
            continue
        path.write_bytes(msgspec.json.format(msgspec.json.encode(row)) + b"\n")
        progress(f"== {name} took {time.perf_counter() - began_s:.0f} s")
        failures += [f"{name}: the audit failed: {fault}" for fault in row.audit_faults]
        rows.append(row)
    click.echo(markdown(rows))
    if failures:
        raise click.ClickException("\n".join(failures))


def _machine() -> str:
    return (
        f"{os.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total >> 30} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )
