"""The example in Node, ready to run."""

import shutil
import subprocess

import pytest

from tests.support.paths import ROOT
from tests.support.programs import require_program, unavailable

EXAMPLE = ROOT / "examples/node"


@pytest.fixture(scope="session")
def node_example(tmp_path_factory):
    """A copy of the example with its packages, so that the checkout stays clean."""
    require_program("node", "nodejs")
    npm = require_program("npm", "npm")
    root = tmp_path_factory.mktemp("node")
    (root / "proto").symlink_to(ROOT / "proto")
    folder = root / "examples/node"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("node_modules"))
    flags = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund", "--fetch-retries=0"]
    install = subprocess.run([npm, "ci", *flags], cwd=folder, capture_output=True, text=True)
    if install.returncode:
        unavailable(f"Cannot install the packages. Try: npm ci, in {EXAMPLE}\n{install.stderr}")
    return folder
