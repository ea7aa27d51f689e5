"""The database tests on the oldest declared version of every dependency."""

import subprocess
import sys
import tempfile

import click
from uv import find_uv_bin

from tests.soak import duration_option
from tests.soak._database_tests import ALL, ROOT, passes, select_option

# These only run the tests, so they keep their pinned versions.
_TOOLS = ("fastapi", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist")
_STORAGES = (
    "tests/integration/storages/test_redis.py",
    "tests/unit/participant_sdk/state/test_azure.py",
)


def _uv(*arguments):
    if subprocess.run([find_uv_bin(), *arguments], cwd=ROOT).returncode:
        raise click.ClickException("The floors could not be installed.")


@click.command()
@duration_option
@select_option
def soak(duration_s, selection):
    """Runs the database tests on the oldest versions. It runs once, and needs a package index."""
    pins = (ROOT / "requirements/dev.txt").read_text().splitlines()
    tools = [pin for pin in pins if pin.partition("==")[0] in _TOOLS]
    with tempfile.TemporaryDirectory(prefix="txcoord-floors-") as folder:
        python = f"{folder}/bin/python"
        _uv("venv", "-q", "--python", sys.executable, folder)
        declared = ("-r", "pyproject.toml", "--all-extras", "--group", "drivers")
        _uv("pip", "install", "--python", python, "--resolution=lowest-direct", *declared, *tools)
        _uv("pip", "install", "-q", "--python", python, "--no-deps", "-e", ".")
        if not passes(python, *ALL, *_STORAGES, "-k", selection):
            raise click.ClickException("Tests failed. Replay one: make soak ARGS='floors -k TEST'")
