import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from throwaway.server import free_port

PROJECT = Path(__file__).parent / "project"


@pytest.fixture
def environment(postgres, mariadb):
    """Nothing listens at this coordinator's address."""
    paths = [str(ROOT), str(ROOT / "proto"), str(PROJECT), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "ORDERS_URL": postgres.url,
        "BILLING_URL": mariadb.url,
        "TXCOORD_ADDRESS": f"127.0.0.1:{free_port()}",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


@pytest.fixture
def manage(environment):
    def run(*arguments, fails=False, folder=PROJECT, **variables):
        done = subprocess.run(
            [sys.executable, "manage.py", *arguments],
            cwd=folder,
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
