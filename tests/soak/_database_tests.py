"""Runs the tests that need a database."""

import subprocess

import click

from tests.support.paths import ROOT

RESOURCES = "tests/unit/participant_sdk/sql"
ALL = (
    RESOURCES,
    "tests/unit/coordinator/cli/databases",
    "tests/integration/operating/test_dump.py",
    "tests/unit/txcoord/storage/test_libpq_options.py",
)

select_option = click.option("-k", "selection", default="", help="Only these tests, as in pytest.")


def passes(python, *arguments):
    command = [python, "-m", "pytest", "-q", "-n", "2", "--tb=short", "--show-capture=no"]
    return subprocess.run([*command, *arguments], cwd=ROOT).returncode == 0
