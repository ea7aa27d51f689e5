"""Runs the command line as a user does. The first release can run this file too."""

import contextlib
import json
import subprocess
import sys

TXCOORD = (sys.executable, "-m", "coordinator")
ANY_PORTS = ("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")


@contextlib.contextmanager
def serving(folder, *options, program=TXCOORD):
    """Gives the process, with its `address`."""
    command = [*program, "serve", *ANY_PORTS, "--data-dir", folder, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                assert line.startswith("{"), line
                if (event := json.loads(line))["event"] == "ready":
                    process.address = event["address"]
                    break
            yield process
            process.terminate()
            process.communicate(timeout=30)
        finally:
            process.kill()


def txcoord(*words, program=TXCOORD):
    return subprocess.run([*program, *words], capture_output=True, text=True, timeout=30)
