import subprocess
import sys

import psutil

from tests.support.waiting import until

_PARENT = """
import os, signal, sys
from tests.faults.nursery import Nursery
nursery = Nursery()
running, frozen = (nursery.start(os.devnull, ("time:sleep", 600)) for _ in range(2))
frozen.signal(signal.SIGSTOP)
print(running.pid, frozen.pid, flush=True)
sys.stdin.read()
"""


async def test_no_child_outlives_a_killed_test_even_if_it_is_frozen(pytestconfig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _PARENT], cwd=pytestconfig.rootpath, **pipes) as p:
        children = [psutil.Process(int(pid)) for pid in p.stdout.readline().split()]
        p.kill()
    assert len(children) == 2
    await until(lambda: not any(child.is_running() for child in children))
