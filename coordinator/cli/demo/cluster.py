"""A coordinator and banks as real processes on loopback, for the demo and the benchmarks."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from coordinator.cli.demo.bank import Account, Receipt
from participant_sdk import (
    Call,
    Client,
    CoordinatorUnavailable,
    TransactionAborted,
    TransactionInDoubt,
    UnknownParticipant,
)
from participant_sdk.state._sqlite import SqliteStorage

COORDINATOR = "coordinator"
_START_TIMEOUT_S = 30.0

# The child ends when its stdin closes, so it cannot outlive even a parent that was killed.
_LAUNCH = """
import os, runpy, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


class ClusterFailed(Exception):
    """A process did not start or stop as it should."""


@dataclass(frozen=True)
class Books:
    """What a stopped bank's store really holds."""

    balances: dict[str, int]
    receipts: dict[str, int]
    prepared: int


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


class Cluster:
    def __init__(self, folder: Path, banks: Sequence[str] = ("bank-a", "bank-b")) -> None:
        self.folder = folder
        self.banks = banks
        self.address, self.http_address = free_addresses(2)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    def command(self, name: str) -> list[str]:
        """The module to run, and its arguments."""
        folder = str(self.folder / name)
        if name != COORDINATOR:
            return ["coordinator.cli.demo.bank", name, folder]
        listen = ["--listen", self.address, "--http-listen", self.http_address]
        return ["coordinator", "serve", *listen, "--data-dir", folder]

    def start(self, name: str) -> None:
        # The user's own settings are for their own deployment.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("TXCOORD_")}
        with (self.folder / f"{name}.log").open("ab") as output:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-P", "-c", _LAUNCH, *self.command(name)],
                env=environment | {"TXCOORD_ADDRESS": self.address},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    async def start_all(self, client: Client) -> None:
        """Returns once every bank answers."""
        for name in (COORDINATOR, *self.banks):
            self.start(name)
        deadline_s = asyncio.get_running_loop().time() + _START_TIMEOUT_S
        waiting = list(self.banks)
        while waiting:
            try:
                await client.send(Call(waiting[0], "balance", {"account": "0"}), timeout=1)
                del waiting[0]
            except (
                UnknownParticipant,
                CoordinatorUnavailable,
                TransactionAborted,
                TransactionInDoubt,
            ):
                for name, process in self.processes.items():
                    if process.poll() is not None:
                        raise ClusterFailed(f"{name} did not start: {self._tail(name)}") from None
                if asyncio.get_running_loop().time() > deadline_s:
                    raise ClusterFailed(f"{waiting[0]} did not attach in time.") from None
                await asyncio.sleep(0.05)

    def kill(self, name: str) -> None:
        with self.processes.pop(name) as process:
            process.kill()

    async def stop(self, name: str) -> None:
        process = self.processes[name]
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, _START_TIMEOUT_S)
        code = process.returncode
        self.kill(name)
        if code != 0:
            raise ClusterFailed(f"{name} did not stop cleanly ({code}): {self._tail(name)}")

    def _tail(self, name: str) -> str:
        lines = (self.folder / f"{name}.log").read_text(errors="replace").splitlines()
        return lines[-1] if lines else "no output"

    async def close_books(self) -> dict[str, Books]:
        """Stops every process, and reads the banks' stores from disk."""
        await asyncio.gather(*(self.stop(name) for name in self.banks))
        await self.stop(COORDINATOR)
        return {name: await read_books(self.folder / name) for name in self.banks}


async def read_books(folder: Path) -> Books:
    storage = SqliteStorage(folder)
    try:
        stored = await storage.open("")
        values = await storage.read(await storage.keys("", 1 << 40))
    finally:
        await storage.close()
    books = Books({}, {}, sum(record is not None for record in stored.branches.values()))
    for full_key, value in values.items():
        state, _, key = full_key.partition("/")
        if state == "accounts":
            books.balances[key] = msgspec.json.decode(value, type=Account).balance
        else:
            books.receipts[key] = msgspec.json.decode(value, type=Receipt).amount
    return books
