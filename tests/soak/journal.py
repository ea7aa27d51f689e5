"""The tests of the bridge and of Azure Table that are too slow for `make test`."""

import sys

import click

from tests.soak import duration_option
from tests.soak._database_tests import passes, select_option

TESTS = (
    "tests/integration/scenarios/test_orleans_scenarios.py",
    "tests/simulation/test_bridge.py",
    "tests/unit/participant_sdk/state/test_azure.py",
)


@click.command()
@duration_option
@select_option
def soak(duration_s, selection):
    """Runs the slow tests of the bridge and of Azure Table. It runs once."""
    if not passes(sys.executable, "--matrix", "-m", "matrix", "-k", selection, *TESTS):
        raise click.ClickException("Tests failed. Replay one with: .venv/bin/pytest --matrix TEST")
