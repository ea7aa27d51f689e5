"""The nodes of a run. Each starts a new process whenever its last one has ended.

Emits "started" and, after a clean exit, "stopped" (process); and "notice" (process, event, fields)
for each line that a coordinator logs.
"""

import asyncio
from functools import partial

from coordinator.core import Settings
from coordinator.log import LogUnusable
from coordinator.runtime.engine import Engine
from participant_sdk import Client, Participant, ResourceUnusable, StateStore
from tests.simulation.disk import Disk
from tests.simulation.log import LogData, SimulatedLog
from tests.simulation.loop import Process
from tests.simulation.network import Network, SimulatedDialer
from tests.simulation.storage import SimulatedStorage, StoreData


class Node:
    """`main(process)` is the program. It should return once `process.terminated` is set."""

    def __init__(self, cluster, name, role, main, disk=None):
        self.name = name
        self.role = role
        self.main = main
        self.disk = disk
        # The newest. Older ones may still be alive beside it.
        self.process = None
        self.processes = []
        self.downtime_s = 0.01
        self._cluster = cluster
        self._world = cluster.world

    def __repr__(self):
        return self.name

    def start(self):
        world = self._world
        name = f"{self.name}.{len(self.processes) + 1}"
        process = Process(world.scheduler, name, world.random.uniform(0, 1e4))
        process.node, process.terminated = self, asyncio.Event()
        process.on_death.append(partial(self._on_death, process))
        self.process = process
        self.processes.append(process)
        world.note(process, "starts")
        process.spawn(self._run(process))
        world.emit("started", process)
        return process

    def kill(self):
        for process in list(self.processes):
            process.kill()

    async def _run(self, process):
        try:
            await self.main(process)
        except (LogUnusable, ResourceUnusable, OSError) as error:
            self._world.note(process, "exits: {}", str(error))
        except (Exception, asyncio.CancelledError) as error:
            self._world.scheduler.on_error(process, "crashed", error)
        else:
            self._world.note(process, "exits")
            # Lets the tasks that it cancelled last unwind.
            await asyncio.sleep(0.005)
            self._world.emit("stopped", process)
        process.kill()

    def _on_death(self, process):
        if self.disk is not None:
            self.disk.on_kill(process)
        if process is self.process:
            self._world.after(self.downtime_s, self.revive, process)
            self.downtime_s = 0.01

    def revive(self, process):
        if process is self.process and not process.is_alive and not self._cluster.is_stopping:
            self.start()


class Cluster:
    """Features change its attributes in `configure`."""

    def __init__(self, world):
        self.world = world
        self.network = Network(world)
        self.nodes = {}
        self.is_stopping = False
        # Keywords of Settings and of StateStore.
        self.settings = {}
        self.store_settings = {}
        # Each is called with a participant and its resource, before they start.
        self.installers = []
        self.log_disk = Disk(world, "log", LogData())
        self.new_log = lambda process: SimulatedLog(self.log_disk)
        # The next start follows `txcoord mark-restored`.
        self.is_restored = False
        self.coordinator = self.add_coordinator("coordinator")
        # Given who dials, the process that answers.
        self.route = lambda _: self.coordinator.process

    def add(self, node):
        self.nodes[node.name] = node
        return node

    def with_role(self, role):
        return [node for node in self.nodes.values() if node.role == role]

    def alive(self):
        return [p for node in self.nodes.values() for p in node.processes if p.is_alive]

    def disks(self):
        return list(dict.fromkeys(n.disk for n in self.nodes.values() if n.disk is not None))

    def epoch(self):
        """The epoch that serves and that owns the log, if there is one."""
        process = self.log_disk.owning_process
        if process is not None and process.is_alive and process.engine is not None:
            return process.engine.serving()
        return None

    def dialer(self, process):
        def listener(caller):
            server = self.route(caller)
            return server if server and server.is_alive and server.engine is not None else None

        return SimulatedDialer(self.network, process, listener)

    def client(self, process):
        return Client(dialer=self.dialer(process), random=self.world.new_random())

    # Coordinators

    def add_coordinator(self, name):
        return self.add(Node(self, name, "coordinator", self._coordinate, self.log_disk))

    async def _coordinate(self, process):
        engine = Engine(
            self.new_log(process),
            Settings(**self.settings),
            restored=self.is_restored,
            random=self.world.new_random(),
            clock=process.time,
            logger=_Logger(self.world, process),
        )
        await engine.start()
        self.is_restored = False
        process.engine = engine
        running = asyncio.create_task(engine.run())
        running.add_done_callback(lambda _: process.terminated.set())
        await process.terminated.wait()
        await engine.stop(self.world.random.choice((0, 0.05, 0.5)))
        await running
        # As the RPC server does, which waits for its handlers.
        while self.network.links_of(process):
            await asyncio.sleep(0.05)

    # Participants

    def add_state_participant(self, name, **settings):
        disk = Disk(self.world, f"{name} store", StoreData())

        def new_store(process):
            random = self.world.new_random()
            return StateStore(
                SimulatedStorage(disk), random=random, **self.store_settings | settings
            )

        return self.add_participant(name, new_store, disk)

    def add_participant(self, name, new_resource, disk=None, *, node_name=None):
        """`new_resource(process)` is called at each start. Replicas differ in `node_name`."""

        async def main(process):
            resource = new_resource(process)
            participant = Participant(
                name, resource, dialer=self.dialer(process), random=self.world.new_random()
            )
            for install in self.installers:
                install(participant, resource)
            async with participant:
                process.participant = participant
                participant._runner.serving.add_done_callback(lambda _: process.terminated.set())
                await process.terminated.wait()
                process.participant = None

        node = Node(self, node_name or name, "participant", main, disk)
        node.participant_name = name
        return self.add(node)


class _Logger:
    def __init__(self, world, process):
        self._world = world
        self._process = process

    def _log(self, event, **fields):
        self._world.note(self._process, "logs: {} {}", event, fields)
        self._world.emit("notice", self._process, event, fields)

    debug = info = warning = error = _log
