"""Runs the tests that need a database."""

import subprocess
from pathlib import Path

import click

ROOT = Path(__file__).parents[2]
RESOURCES = "tests/participant_sdk/sql"
ALL = (RESOURCES, "tests/coordinator/cli/databases", "tests/proto/test_libpq_options.py")

select_option = click.option("-k", "selection", default="", help="Only these tests, as in pytest.")


def passes(python, *arguments):
    command = [python, "-m", "pytest", "-q", "-n", "2", "--tb=short", "--show-capture=no"]
    return subprocess.run([*command, *arguments], cwd=ROOT).returncode == 0
