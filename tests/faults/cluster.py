"""Coordinators and participants as real processes, each with a proxy, a trap and a disk limit."""

import contextlib
import resource
import signal
import socket
import sys
from datetime import UTC, datetime

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from participant_sdk import Call, Client, TransactionError
from tests.faults.nursery import shared_nursery
from tests.faults.proxy import Proxy
from tests.faults.traps import Trap
from tests.support.waiting import until

COORDINATOR = "coordinator"
CLIENT = "client"
ALARMS = ("in_doubt_transactions", "heuristic_transactions", "quarantined_participants")


class Cluster:
    """By default, one coordinator on SQLite and the state participants "a" and "b".

    For another resource, `program` names a function of (name, location, address) that ends in
    `programs.serve`, and `locations` has each participant's URL. For another log, `log_options`
    replaces `--data-dir`; with several `coordinators`, everyone is given all their addresses.
    `replicas` name more processes of `program`, which add no participant of their own.
    `hooks` are calls, as ("module:function", *arguments), that each process makes first.
    """

    def __init__(
        self,
        folder,
        participants=("a", "b"),
        *,
        coordinators=(COORDINATOR,),
        replicas=(),
        program="tests.faults.programs:state_participant",
        locations=None,
        log_options=None,
        serve_options=(),
        hooks=(),
        nursery=None,
    ):
        if sys.platform != "linux":
            pytest.skip("The tests of real faults need Linux.")
        self.folder = folder
        self.participants = tuple(participants)
        self.coordinators = tuple(coordinators)
        self.replicas = tuple(replicas)
        self.names = (*coordinators, *participants, *replicas)
        self.traps = {name: Trap(folder / name) for name in self.names}
        self.processes = {}
        # By the name of a participant, or CLIENT: one proxy for each coordinator.
        self.proxies = {}
        self._program = program
        self._locations = locations or {name: folder / name for name in participants}
        self._log_options = log_options or ("--data-dir", folder / COORDINATOR)
        self._serve_options = serve_options
        self._hooks = hooks
        self._nursery = nursery or shared_nursery()

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.ports = {name: _reserve_port(stack) for name in self.coordinators}
            self._http_ports = {name: _reserve_port(stack) for name in self.coordinators}
            for name in (CLIENT, *self.participants, *self.replicas):
                proxies = map(Proxy, self.ports.values())
                self.proxies[name] = [await stack.enter_async_context(p) for p in proxies]
            self._http = await stack.enter_async_context(aiohttp.ClientSession())
            stack.callback(lambda: [self.kill(name) for name in list(self.processes)])
            self.client = await stack.enter_async_context(Client(self.address_for(CLIENT)))
            for name in self.names:
                self.start(name)
            await self.settle()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def address_for(self, name):
        return ",".join(proxy.address for proxy in self.proxies[name])

    def output(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def note(self, line):
        """Adds to a timeline beside the processes' own output."""
        with (self.folder / "timeline.log").open("a") as timeline:
            print(datetime.now(UTC).isoformat(), line, file=timeline)

    # Faults

    def start(self, name, *options):
        if name in self.coordinators:
            listen = ("--listen", f"127.0.0.1:{self.ports[name]}")
            listen += ("--http-listen", f"127.0.0.1:{self._http_ports[name]}")
            options = (*listen, *self._log_options, *self._serve_options, *options)
            call = ("tests.faults.programs:coordinator", *options)
        else:
            call = (self._program, name, self._locations[name], self.address_for(name))
        lay = ("tests.faults.traps:lay", self.folder / name)
        assert name not in self.processes, f"{name} is running"
        self.processes[name] = self._nursery.start(
            self.folder / f"{name}.log", lay, *self._hooks, call
        )

    def kill(self, name):
        """SIGKILL. Returns the exit code, which differs if it had already ended in another way."""
        return self.processes.pop(name).kill()

    def restart(self, name):
        code = self.kill(name)
        assert code == -signal.SIGKILL, self._obituary(name, code)
        self.start(name)

    async def stop(self, name):
        """SIGTERM, which must end it cleanly."""
        process = self.processes[name]
        process.signal(signal.SIGTERM)
        await until(lambda: process.poll() is not None)
        code = self.kill(name)
        assert code == 0, self._obituary(name, code)

    def freeze(self, name):
        self.processes[name].signal(signal.SIGSTOP)

    def thaw(self, name):
        self.processes[name].signal(signal.SIGCONT)

    def set_trap(self, name, step, action="SIGKILL", count=1):
        self.traps[name].set(step, action, count)

    async def sprung(self, name):
        await until(self.traps[name].sprung.exists)

    def limit_disk(self, name, size_bytes):
        """Fails its writes past this offset of any file, as a full disk does. None lifts it."""
        pid = self.processes[name].pid
        _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        soft = hard if size_bytes is None else size_bytes
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (soft, hard))

    # Watching

    def check_alive(self, *names):
        for name in names or self.processes:
            code = self.processes[name].poll()
            assert code is None, self._obituary(name, code)

    def _obituary(self, name, code):
        return f"{name} ended with {code}:\n{self.output(name)[-3000:]}"

    async def metrics(self, name=None):
        """Without `txcoord_`, summed over labels. By default the serving coordinator's, or {}."""
        for each in [name] if name else self.coordinators:
            url = f"http://127.0.0.1:{self._http_ports[each]}/metrics"
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with self._http.get(url, timeout=aiohttp.ClientTimeout(2)) as response:
                    text = await response.text()
                values = {
                    family.name.removeprefix("txcoord_"): sum(s.value for s in family.samples)
                    for family in text_string_to_metric_families(text)
                }
                if name or values["ready"]:
                    return values
        return {}

    async def attached(self):
        """Waits until every process is up, and every participant is attached."""

        async def are_attached():
            self.check_alive()
            every = [await self.metrics(name) for name in self.coordinators]
            counts = [metrics.get("attached_participants") for metrics in every]
            return all(every) and len(self.participants) in counts

        await until(are_attached)

    async def settle(self):
        """Waits until all are attached and nothing is open, prepared or kept. No alarm may show."""
        remains = None

        async def is_settled():
            nonlocal remains
            self.check_alive()
            return not (remains := await self._remains())

        try:
            await until(is_settled)
        except AssertionError as error:
            error.add_note(f"Unsettled: {remains}")
            raise

    async def _remains(self):
        for name in self.participants:
            try:
                if leftovers := await self.client.send(Call(name, "leftovers"), timeout=2):
                    return f"{name} holds {leftovers}"
            except TransactionError as error:
                return f"{name} does not answer: {error}"
        metrics = await self.metrics()
        return [key for key in ("open_transactions", *ALARMS) if metrics.get(key) != 0]


def _reserve_port(stack):
    """A bound socket that never listens keeps the port ours while its server is down."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
