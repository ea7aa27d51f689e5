"""Starts processes by forking one that has done the imports, which take most of a start.

The nursery kills its children when its stdin closes, so none outlives even a test that was killed.
It reaps a child only when asked, so a process id is never reused while someone may signal it.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading

from tests.support.paths import ROOT

# Importing these starts no thread and no gRPC channel, so forking stays safe.
_PRELOADED = ("tests.faults.programs",)


class Nursery:
    def __init__(self, wrapper=(), preload=()):
        """`wrapper` is a command that runs the nursery, such as strace."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith("TXCOORD_")}
        self._process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", __name__, *_PRELOADED, *preload],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def start(self, output, *calls):
        """Each call is ("module:function", *arguments). The child makes them in order."""
        return Child(self, self._ask("start", str(output), calls))

    def _ask(self, *request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or _gone())


def _gone():
    raise RuntimeError("The nursery has ended. Its error is on stderr.")


@functools.cache
def shared_nursery():
    nursery = Nursery()
    atexit.register(nursery.__exit__)
    return nursery


class Child:
    def __init__(self, nursery, pid):
        self.pid = pid
        self._nursery = nursery
        self._code = None

    def poll(self):
        """None while it runs. A death by a signal is that signal's number, negated."""
        if self._code is None:
            self._code = self._nursery._ask("reap", self.pid, os.WNOHANG)
        return self._code

    def signal(self, number):
        if self._code is None:
            os.kill(self.pid, number)

    def kill(self):
        """Returns its exit code, once it is gone."""
        self.signal(signal.SIGKILL)
        if self._code is None:
            self._code = self._nursery._ask("reap", self.pid, 0)
        return self._code


def _serve():
    """Returns in each child, with the calls to make."""
    children = set()
    lifeline, held = os.pipe()
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            match json.loads(line):
                case ["start", output, calls]:
                    if not (answer := os.fork()):
                        os.close(held)
                        _detach(output, lifeline)
                        return calls
                    children.add(answer)
                case ["reap", pid, options]:
                    answer = None
                    reaped, status = os.waitpid(pid, options)
                    if reaped:
                        children.remove(pid)
                        answer = os.waitstatus_to_exitcode(status)
            print(json.dumps(answer), flush=True)
    for pid in children:
        # This also ends one that is frozen, and so cannot watch its lifeline.
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _detach(output, lifeline):
    with open(os.devnull) as nothing, open(output, "ab") as file:
        for source, target in ((nothing, 0), (file, 1), (file, 2)):
            os.dup2(source.fileno(), target)
    threading.Thread(target=lambda: (os.read(lifeline, 1), os._exit(1)), daemon=True).start()


if __name__ == "__main__":
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()
    for target, *arguments in _serve():
        pkgutil.resolve_name(target)(*arguments)
