"""A daemon and web servers as real processes, for an application with two databases."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, cast

import psutil

from throwaway import keeper
from throwaway.server import Database, ServerFailed, free_port

_ROOT = Path(__file__).parent.parent
_PATIENCE_S = 120

#: Arguments for `python -m`.
GUNICORN = "gunicorn {app} --workers {workers} --bind 127.0.0.1:{port}"
UVICORN = "uvicorn {app} --workers {workers} --port {port} --no-access-log"


class Listener:
    """A program that listens on a port of loopback, with any workers that it starts."""

    def __init__(self, command: list[str], port: int, variables: Mapping[str, str], log: Path):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self._command = command
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TXCOORD_")}
        self._variables = inherited | dict(variables)
        self._process: subprocess.Popen[bytes]

    def __enter__(self) -> "Listener":
        # It ends the program even if this process is killed.
        keeping = [keeper.__file__, tempfile.mkdtemp(), str(signal.SIGTERM.value)]
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", *keeping], stdin=subprocess.PIPE, start_new_session=True
        )
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._keeper.communicate()

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self._process.pid)

    def start(self) -> None:
        """Returns once it is this process that has the port."""
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *self._command],
                cwd=_ROOT,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        os.write(cast(IO[bytes], self._keeper.stdin).fileno(), b"%d\n" % self._process.pid)
        deadline_s = time.monotonic() + _PATIENCE_S
        while self._process.poll() is None and time.monotonic() < deadline_s:
            if self.workers() or self._listens(self.process):
                return
            time.sleep(0.05)
        self.kill()
        raise ServerFailed(f"{self._command[0]} did not start:\n{self.log.read_text()[-2000:]}")

    def workers(self) -> list[psutil.Process]:
        return [child for child in self.process.children() if self._listens(child)]

    def _listens(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            sockets = process.net_connections()
            return any(s.status == "LISTEN" and s.laddr[1:] == (self.port,) for s in sockets)
        return False

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Site:
    def __init__(self, folder: Path, orders: Database, billing: Database) -> None:
        self.orders, self.billing = orders, billing
        self._folder = folder
        columns = "(id serial primary key, reference text not null, cents int not null)"
        orders.query(f"create table orders {columns}")
        billing.query(f"create table invoices {columns}")
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        command = ["coordinator", "serve", "--data-dir", str(folder / "daemon")]
        command += ["--listen", self.address, "--http-listen", "127.0.0.1:0"]
        self.daemon = Listener(command, port, {}, folder / "daemon.log")

    @contextlib.contextmanager
    def serving(self, command: str, app: str, workers: int) -> Iterator[Listener]:
        port = free_port()
        variables = {
            "TXCOORD_ADDRESS": self.address,
            "ORDERS_URL": self.orders.url,
            "BILLING_URL": self.billing.url,
        }
        arguments = command.format(app=app, workers=workers, port=port).split()
        with Listener(arguments, port, variables, self._folder / f"server-{port}.log") as server:
            yield server
