"""Runs a command, and kills all that it started when stdin closes: python keeper.py COMMAND...

Stdin also closes if the parent is killed. A byte on it sends SIGTERM first. The command's output
goes to stderr, and stdout says how it ended.
"""

import contextlib
import ctypes
import glob
import os
import signal
import subprocess
import sys
import threading

_PR_SET_CHILD_SUBREAPER = 36


def keep(command: list[str]) -> str:
    if sys.platform == "linux":
        # A process that leaves the command's group becomes our child when its parent dies.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
    except OSError as error:
        return f"cannot be started: {error.strerror}"
    stopping, ending = threading.Event(), threading.Event()

    def obey() -> None:
        while os.read(0, 1):
            stopping.set()
            _signal_all(child.pid, signal.SIGTERM)
        ending.set()
        _signal_all(child.pid, signal.SIGKILL)

    threading.Thread(target=obey, daemon=True).start()
    code = 0
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == child.pid:
                code = os.waitstatus_to_exitcode(status)
            # A script may exit with 0, or die of SIGTERM, while the participant is still at work.
            if ending.is_set() or (code and not stopping.is_set()):
                _signal_all(child.pid, signal.SIGKILL)
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"


def _signal_all(group: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, number)
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            _, parent, its_group, *_ = file.read().rpartition(b")")[2].split()
            if int(parent) == os.getpid() and int(its_group) != group:
                os.kill(int(path.split("/")[2]), number)


if __name__ == "__main__":
    print(keep(sys.argv[1:]))
