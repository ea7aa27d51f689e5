"""Slower disks and networks, for every process of a run alike: txcoord's, peers' and servers'."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

# Describes the delays that this process runs under.
_VARIABLE = "BENCH_DELAYS"


def in_force() -> str:
    return os.environ.get(_VARIABLE, "")


def run_delayed(arguments: Sequence[str], sync_ms: float, hop_ms: float) -> int:
    """Runs Python with the arguments, and returns its exit code."""
    if sys.platform != "linux" or not shutil.which("cc"):
        raise click.ClickException("Delays need Linux and a C compiler: sudo apt-get install gcc")
    with tempfile.TemporaryDirectory() as folder:
        # PostgreSQL may run as another user.
        os.chmod(folder, 0o755)
        library, source = Path(folder, "delays.so"), Path(__file__).with_name("delays.c")
        values = [f"-DSYNC_US={round(sync_ms * 1000)}", f"-DHOP_US={round(hop_ms * 1000)}"]
        build = ["cc", "-O2", "-shared", "-fPIC", "-pthread", *values, "-o", str(library)]
        subprocess.run([*build, source, "-ldl"], check=True)
        library.chmod(0o755)
        added = {
            "LD_PRELOAD": str(library),
            _VARIABLE: f"{sync_ms:g} ms a sync, {hop_ms:g} ms a hop",
        }
        return subprocess.call([sys.executable, *arguments], env=os.environ | added)
