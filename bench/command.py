"""What the commands share: their options, and how they run and report."""

import json
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import click
import grpc
import uvloop

from bench.ledger import ACCOUNTS
from coordinator.cli.demo.cluster import ClusterFailed
from coordinator.cli.text import print_table
from participant_sdk import TransactionError
from throwaway import ServerFailed
from txcoord.wire.credentials import VARIABLES

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

yardstick_option = click.option(
    "--yardstick",
    "script",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A reference script, to run in turns with txcoord.",
)
accounts_option = click.option(
    "--accounts", default=ACCOUNTS, type=click.IntRange(1, 10_000_000), help="In each bank."
)


def plan_options(command: F) -> F:
    seconds = click.FloatRange(0.05, 3600)
    command = click.option("--repeats", default=3, type=click.IntRange(1, 100))(command)
    return click.option("--seconds", default=2.0, type=seconds, help="Of each repeat.")(command)


def forget_deployment() -> None:
    """A token or TLS setting in the shell is for the user's own deployment."""
    for name in VARIABLES:
        os.environ.pop(name, None)


def run(measurement: Coroutine[Any, Any, T]) -> T:
    try:
        return uvloop.run(measurement)
    except* (TransactionError, ClusterFailed, ServerFailed, grpc.RpcError) as errors:
        raise click.ClickException(str(errors.exceptions[0])) from None


def report(rows: list[dict[str, Any]], faults: list[str], as_json: bool, **more: object) -> None:
    """Prints the results, and exits with 1 if the audit found faults."""
    if as_json:
        whole = {"results": rows, **more, "audit_passed": not faults, "audit_faults": faults}
        click.echo(json.dumps(whole, indent=2))
    else:
        columns = list(dict.fromkeys(key for row in rows for key in row if key != "repeats"))
        print_table(columns, [[row.get(column, "") for column in columns] for row in rows])
        click.echo()
        for name, value in more.items():
            click.echo(f"{name}: {value}")
        click.echo(f"audit: FAILED: {'; '.join(faults)}" if faults else "audit: passed")
    if faults:
        raise SystemExit(1)
