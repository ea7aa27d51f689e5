"""A throwaway Debian machine under a real systemd, with no network but its own loopback."""

import contextlib
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import click
import psutil

from tests.soak import _debian
from tests.support.manual import blocks
from tests.support.paths import ROOT

_CHECKOUT = "/root/txcoord"
_PATIENCE_S = 120
# Each script goes on with the variables that the last one exported, as in one terminal.
_SHELL = f"""
set -euo pipefail
cd {_CHECKOUT}
touch /root/exported
source /root/exported
trap 'export -p > /root/exported' EXIT
"""


class Machine:
    def __init__(self, init_pid):
        self._enter = [shutil.which("nsenter"), "--target", str(init_pid), "--all"]

    def attempt(self, script):
        """As root, in a checkout. Each question is answered with yes."""
        return subprocess.run(
            [*self._enter, "bash", "-c", _SHELL + script],
            env={"HOME": "/root", "PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8"},
            input="y\n" * 10,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=5 * _PATIENCE_S,
        )

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, f"{script}\ngave {done.returncode}:\n{done.stdout}"
        return done.stdout.strip()

    def refuses(self, script, words):
        done = self.attempt(script)
        assert done.returncode and words in done.stdout, f"{script}\ngave:\n{done.stdout}"

    def until(self, script):
        deadline_s = time.monotonic() + _PATIENCE_S
        while self.attempt(script).returncode:
            if time.monotonic() > deadline_s:
                self.run(script)
            time.sleep(0.2)

    def follow(self, page, heading, *numbers):
        """Runs these of a section's shell blocks, counted from 0, or all of them."""
        found = blocks(page, heading)
        click.echo(f"{page}: {heading} {list(numbers) or ''}")
        return "\n".join(self.run(found[number]) for number in numbers or range(len(found)))


@contextlib.contextmanager
def booted():
    """Whatever it writes is gone afterwards."""
    nspawn = _debian.require("systemd-nspawn", "systemd-container")
    with tempfile.TemporaryDirectory() as folder:
        _check_out(checkout := Path(folder, "checkout"))
        command = [
            *(nspawn, "--boot", "--quiet", "--console=pipe", "--volatile=overlay"),
            *("--private-network", "--register=no", "--keep-unit", "-D", _debian.tree()),
            f"--bind={checkout}:{_CHECKOUT}",
            f"--bind-ro={_debian.wheels()}:{_debian.WHEELS_MOUNT}",
        ]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                machine = Machine(_init_of(process))
                machine.until("systemctl is-system-running --wait")
                yield machine
            finally:
                process.terminate()


def _check_out(folder):
    folder.mkdir()
    for name in ["deploy", *re.findall("(?m)^!(.*)", (ROOT / ".dockerignore").read_text())]:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)


def _init_of(nspawn):
    """By its name, since nspawn's own helpers are still outside the machine."""
    while nspawn.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(nspawn.pid).children():
                if child.name() == "systemd":
                    return child.pid
        time.sleep(0.05)
    raise click.ClickException("systemd-nspawn cannot boot a container on this machine.")
