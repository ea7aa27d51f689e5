"""Finds the outside programs that tests need, and installs them when it can."""

import fcntl
import os
import shutil
import subprocess

import pytest

from throwaway.programs import find_program


def require_program(name, *packages):
    """The program's path. Without it the test is skipped, or fails where CI=true."""
    if not find_program(name) and os.geteuid() == 0 and shutil.which("apt-get"):
        # Test workers take turns, as apt-get does not wait for another's `update`.
        with open(shutil.which("apt-get")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not find_program(name):
                _install(packages)
    return find_program(name) or unavailable(
        f"{name} is missing. Install it with: sudo apt-get install {' '.join(packages)}"
    )


def unavailable(message):
    (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(message)


def _install(packages):
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    for command in (["update"], ["install", "-y", "--no-install-recommends", *packages]):
        subprocess.run(["apt-get", "-qq", *command], env=environment, stdin=subprocess.DEVNULL)
