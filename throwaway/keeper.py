"""Ends a server and removes its folder when its owner closes the pipe, or dies.

It runs as a script: keeper.py FOLDER SIGNAL, with one process id a line on stdin.
"""

import contextlib
import shutil
import sys
import time

import psutil

_PATIENCE_S = 10


def freeze_family(parent: psutil.Process) -> list[psutil.Process]:
    """PostgreSQL's children leave its process group, so they have to be listed."""
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        parent.suspend()
        family.append(parent)
        for child in parent.children():
            family += freeze_family(child)
    return family


def kill_family(parent: psutil.Process) -> None:
    family = freeze_family(parent)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    _wait_until_dead(family)


def _wait_until_dead(processes: list[psutil.Process]) -> None:
    deadline_s = time.monotonic() + _PATIENCE_S
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline_s:
                time.sleep(0.005)


def _keep(folder: str, stop_signal: int) -> None:
    latest = None
    for line in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            latest = psutil.Process(int(line))
    if latest is not None:
        # A Process knows when its id has gone to another, and then sends nothing.
        with contextlib.suppress(psutil.NoSuchProcess):
            latest.resume()
            latest.send_signal(stop_signal)
            _wait_until_dead([latest])
        kill_family(latest)
    shutil.rmtree(folder)


if __name__ == "__main__":
    _keep(sys.argv[1], int(sys.argv[2]))
