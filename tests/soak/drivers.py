"""The database tests on every driver, directly and through PgBouncer."""

import sys

import click

from tests.soak import duration_option
from tests.soak._database_tests import ALL, RESOURCES, passes, select_option


@click.command()
@duration_option
@select_option
def soak(duration_s, selection):
    """Runs the database tests on every driver, and in both of PgBouncer's modes. It runs once."""
    on_postgres = "not asyncmy and not pymysql" + (selection and f" and ({selection})")
    runs = {
        "--matrix": (*ALL, "-k", selection),
        "--matrix --pooler=session": (RESOURCES, "-k", on_postgres),
        "--matrix --pooler=transaction": (RESOURCES, "-k", on_postgres),
    }
    failed = [run for run, rest in runs.items() if not passes(sys.executable, *run.split(), *rest)]
    if failed:
        commands = "".join(f"\n  .venv/bin/pytest {run} TEST" for run in failed)
        raise click.ClickException(f"Tests failed. Replay one with:{commands}")
