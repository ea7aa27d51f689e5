"""Where the load goes: processes started for the run, or a deployment that the user names."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import aiohttp
import click
import grpc
import psutil

from bench.ledger import ACCOUNTS, Ledger
from bench.prefill import prefill_accounts, prefill_history
from bench.repeats import progress
from coordinator.cli.demo.cluster import (
    COORDINATOR,
    Cluster,
    ClusterFailed,
    free_addresses,
    read_books,
)
from coordinator.log.sqlite import SqliteLog
from participant_sdk import (
    Call,
    Client,
    CoordinatorUnavailable,
    TransactionAborted,
    UnknownParticipant,
)
from txcoord.process.collector import calm_collector
from txcoord.v1 import monitor_pb2
from txcoord.v1.coordinator_pb2 import DESCRIPTOR
from txcoord.wire.addresses import split_addresses
from txcoord.wire.credentials import Credentials
from txcoord.wire.grpc_link import bind, open_channel

# Enough that no account runs dry, however skewed the load.
_BALANCE = 10**9
_CALLS_PER_REQUEST = 50
_REQUESTS_AT_ONCE = 64
_SMALL_ACCOUNTS = 500
_START_TIMEOUT_S = 120.0
_NAMED_WAIT_S = 10.0
_SETTLE_TIMEOUT_S = 60.0
_GET_STATUS = monitor_pb2.DESCRIPTOR.services_by_name["Monitor"].methods_by_name["GetStatus"]
_TRANSACT = DESCRIPTOR.services_by_name["Coordinator"].methods_by_name["Transact"]


def bank_names(count: int) -> list[str]:
    return [f"bench-{number}" for number in range(1, count + 1)]


class Site:
    """A coordinator and banks that are already running."""

    def __init__(self, address: str) -> None:
        credentials = Credentials()
        self.ledgers: dict[str, Ledger] = {}
        self.client = Client(address)
        self._channel = open_channel(split_addresses(address)[0], credentials)
        self.transact_rpc = bind(self._channel, _TRANSACT)
        self.metadata = credentials.metadata()

    async def aclose(self) -> None:
        await self.client.close()
        await self._channel.close()

    async def answers(self, bank: str) -> bool:
        try:
            await self.client.send(Call(bank, "balance", {"account": "0"}), timeout=1)
        except (UnknownParticipant, CoordinatorUnavailable, TransactionAborted):
            return False
        return True

    async def call_accounts(self, bank: str, count: int, method: str, **more: int) -> list[int]:
        """The balances of the bank's first accounts, after calling a method on each."""
        balances, starts = [0] * count, iter(range(0, count, _CALLS_PER_REQUEST))

        async def work() -> None:
            for start in starts:
                end = min(start + _CALLS_PER_REQUEST, count)
                balances[start:end] = await self.client.transact(
                    Call(bank, method, {"account": str(a), **more}) for a in range(start, end)
                )

        # Side by side, so that the bank reads its disk for many at once.
        await asyncio.gather(*(work() for _ in range(_REQUESTS_AT_ONCE)))
        return balances

    async def audit(self) -> list[str]:
        """A branch that was left prepared would hold its lock, and fail these reads."""
        faults = []
        for bank, ledger in self.ledgers.items():
            found = await self.call_accounts(bank, ledger.accounts, "balance")
            faults += ledger.faults(bank, dict(enumerate(found)))
        return faults

    def peak_mib(self) -> dict[str, int]:
        return {}


class _Processes(Cluster):
    """Each process but the daemons hosts some of the banks."""

    def __init__(
        self, folder: Path, hosted: dict[str, list[str]], log_url: str | None, standbys: int
    ) -> None:
        super().__init__(folder, list(hosted))
        self.hosted = hosted
        self._log_options = ["--log", log_url] if log_url else []
        names = [COORDINATOR, *(f"standby-{number}" for number in range(standbys))]
        free = free_addresses(2 * len(names))
        # The gRPC and the HTTP address of each.
        self.daemons = {name: (free.pop(), free.pop()) for name in names}
        self.address = ",".join(address for address, _ in self.daemons.values())
        self.http_address = self.daemons[COORDINATOR][1]

    def command(self, name: str) -> list[str]:
        if name in self.daemons:
            listen, http_listen = self.daemons[name]
            ports = ["--listen", listen, "--http-listen", http_listen]
            log = ["--data-dir", str(self.folder / name), *self._log_options]
            return ["coordinator", "serve", *ports, *log]
        return ["bench.banks", str(self.folder), *self.hosted[name]]


class LocalSite(Site):
    def __init__(self, cluster: _Processes) -> None:
        super().__init__(cluster.address)
        self.cluster = cluster

    async def start(self, processes: Sequence[str]) -> float:
        """Returns the seconds until every bank answers."""
        began_s = time.perf_counter()
        for name in processes:
            self.cluster.start(name)
        for bank in self.ledgers:
            while not await self.answers(bank):
                for name, process in self.cluster.processes.items():
                    if process.poll() is not None:
                        log = (self.cluster.folder / f"{name}.log").read_text(errors="replace")
                        raise ClusterFailed(f"{name} did not start:\n{log[-2000:]}")
                if time.perf_counter() > began_s + _START_TIMEOUT_S:
                    raise ClusterFailed(f"{bank} did not attach in time.")
                await asyncio.sleep(0.02)
        return time.perf_counter() - began_s

    async def readiness(self, daemon: str) -> str:
        """What its /readyz says, or nothing."""
        with contextlib.suppress(aiohttp.ClientError):
            url = f"http://{self.cluster.daemons[daemon][1]}/readyz"
            async with aiohttp.request("GET", url) as response:
                return (await response.text()).strip()
        return ""

    async def warm_caches(self, banks: Sequence[str]) -> None:
        """A bank that had run for a while would have read its accounts, as many as it can hold."""
        counts = {bank: min(self.ledgers[bank].accounts, ACCOUNTS) for bank in banks}
        await asyncio.gather(*(self.call_accounts(*each, "balance") for each in counts.items()))

    async def audit(self) -> list[str]:
        """Stops every process, and reads what the banks' files really hold."""
        # Callers hear of a commit before the banks do, and a bank that stops keeps it prepared.
        deadline_s = time.perf_counter() + _SETTLE_TIMEOUT_S
        while time.perf_counter() < deadline_s and await self._has_open_work():
            await asyncio.sleep(0.05)
        await asyncio.gather(*map(self.cluster.stop, self.cluster.banks))
        await asyncio.gather(*map(self.cluster.stop, self.cluster.daemons))
        faults = []
        for bank, ledger in self.ledgers.items():
            books = await read_books(self.cluster.folder / bank)
            found = {int(account): balance for account, balance in books.balances.items()}
            faults += ledger.faults(bank, found, books.prepared)
        return faults

    async def _has_open_work(self) -> bool:
        for address in split_addresses(self.cluster.address):
            # A standby refuses.
            with contextlib.suppress(grpc.aio.AioRpcError):
                async with open_channel(address) as channel:
                    ask = bind(channel, _GET_STATUS)
                    status = await ask(monitor_pb2.GetStatusRequest(), timeout=_SETTLE_TIMEOUT_S)
                    return bool(status.open)
        return False

    async def status(self) -> monitor_pb2.GetStatusResponse:
        ask = bind(self._channel, _GET_STATUS)
        status: monitor_pb2.GetStatusResponse = await ask(
            monitor_pb2.GetStatusRequest(), timeout=_SETTLE_TIMEOUT_S
        )
        return status

    def resident_mib(self, process: str) -> float:
        return psutil.Process(self.cluster.processes[process].pid).memory_info().rss / 2**20

    def peak_mib(self) -> dict[str, int]:
        bank_mib = max(map(self._peak_mib, self.cluster.banks))
        return {"peak_daemon_mib": self._peak_mib(COORDINATOR), "peak_bank_mib": bank_mib}

    def _peak_mib(self, process: str) -> int:
        """The highest resident size so far. Only Linux keeps that; elsewhere, the current."""
        if not psutil.LINUX:
            return int(self.resident_mib(process))
        status = Path(f"/proc/{self.cluster.processes[process].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10


@contextlib.asynccontextmanager
async def local_site(
    banks: int = 2,
    accounts: int = ACCOUNTS,
    *,
    records: int = 0,
    small_banks: int = 0,
    log_url: str | None = None,
    standbys: int = 0,
) -> AsyncIterator[LocalSite]:
    """Each bank has a process that is named after it. The small ones all share one more."""
    names = bank_names(banks + small_banks)
    hosted = {name: [name] for name in names[:banks]}
    if small_banks:
        hosted["small banks"] = names[banks:]
    progress(f"Starting a coordinator and {len(names)} banks.")
    with (
        tempfile.TemporaryDirectory() as folder,
        _Processes(Path(folder), hosted, log_url, standbys) as cluster,
    ):
        async with contextlib.aclosing(LocalSite(cluster)) as site:
            if log_url is None:
                await prefill_history(SqliteLog(cluster.folder / COORDINATOR), records, names[:2])
            for name in cluster.daemons:
                cluster.start(name)
            for number, name in enumerate(names):
                size = accounts if number < banks else min(accounts, _SMALL_ACCOUNTS)
                await prefill_accounts(cluster.folder / name, size, _BALANCE)
                site.ledgers[name] = Ledger([_BALANCE] * size)
            await site.start(cluster.banks)
            await site.warm_caches(names[:banks])
            calm_collector()
            yield site


@contextlib.asynccontextmanager
async def named_site(address: str, banks: int, accounts: int) -> AsyncIterator[Site]:
    """The user has started the banks. Only their accounts are written."""
    async with contextlib.aclosing(Site(address)) as site:
        for name in bank_names(banks):
            progress(f"Opening {accounts:,} accounts in {name}.")
            # It may have been started just now. If it stays silent, the next call says why.
            deadline_s = time.perf_counter() + _NAMED_WAIT_S
            while time.perf_counter() < deadline_s and not await site.answers(name):
                await asyncio.sleep(0.1)
            try:
                balances = await site.call_accounts(name, accounts, "change", amount=_BALANCE)
            except UnknownParticipant as error:
                hint = f"Start it with: python -m bench banks FOLDER {name}"
                raise click.ClickException(f"{error} {hint}") from None
            site.ledgers[name] = Ledger(balances)
        calm_collector()
        yield site
