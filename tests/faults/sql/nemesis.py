"""The faults of database servers and replicas, beside those that any process can have."""

import asyncio
import contextlib

import psutil

from tests.faults.cluster import COORDINATOR
from tests.faults.nemesis import WITHOUT_DISK, Nemesis
from tests.support.waiting import until
from throwaway import keeper

# Where a branch is prepared, or is about to be.
_STEPS = (
    "before write prepare",
    "after write prepare",
    "before write commit",
    "after write commit",
)
_CONNECTIONS = {
    "postgresql": (
        "select pid from pg_stat_activity where datname = '{}'",
        "select pg_terminate_backend({})",
    ),
    "mysql": ("select id from information_schema.processlist where db = '{}'", "kill {}"),
}


class SqlNemesis(Nemesis):
    """The victim of a database's fault is named by its participant."""

    async def strike(self, fault, name, random):
        action = DATABASE_FAULTS.get(fault) or REPLICA_FAULTS.get(fault)
        if action is None:
            await super().strike(fault, name, random)
        elif await action(self, name, random):
            self.fired[
                fault, f"database {name}" if fault in DATABASE_FAULTS else "participant"
            ] += 1

    def _server(self, name):
        return self._cluster.databases[name].server

    async def kill_database(self, name, random):
        await asyncio.to_thread(self._server(name).kill)
        self.kills += 1
        await self._pause(random)
        await asyncio.to_thread(self._server(name).start)
        return True

    async def kill_database_at_a_step(self, name, random):
        async with self._stopped_at(name, random.choice(_STEPS)) as is_stopped:
            await asyncio.to_thread(self._server(name).kill)
            self.kills += 1
        await asyncio.to_thread(self._server(name).start)
        return is_stopped

    async def shut_down_database(self, name, random):
        await asyncio.to_thread(self._server(name).stop)
        await asyncio.to_thread(self._server(name).start)
        return True

    async def freeze_database(self, name, random):
        family = keeper.freeze_family(psutil.Process(self._server(name).process.pid))
        await self._pause(random)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        return True

    async def end_connections(self, name, random):
        server, database = self._server(name), self._cluster.databases[name]
        find, end = _CONNECTIONS[server.scheme]

        def end_all():
            for (number,) in server.query(find.format(database.name)):
                # It may have ended by itself.
                with contextlib.suppress(Exception):
                    server.query(end.format(number))

        async with self._stopped_at(name, random.choice(_STEPS)) as is_stopped:
            await asyncio.to_thread(end_all)
        return is_stopped

    async def kill_and_leave_to_replicas(self, name, random):
        """Its replacement starts only when the others have finished what it prepared."""
        cluster = self._cluster
        async with self._stopped_at(name, random.choice(_STEPS[1:3])) as is_stopped:
            left = {each: set(cluster.prepared(each)) for each in cluster.serves[name]}
            cluster.processes[name].kill()
        cluster.kill(name)
        self.kills += 1
        await until(lambda: not any(left[each] & set(cluster.prepared(each)) for each in left))
        cluster.start(name)
        return is_stopped

    async def kill_every_replica(self, name, random):
        cluster = self._cluster
        names = [
            each for each, serves in cluster.serves.items() if serves.keys() & cluster.serves[name]
        ]
        async with self._stopped_at(name, random.choice(_STEPS[1:3])):
            cluster.check_alive()
            for each in names:
                cluster.processes[each].kill()
        for each in names:
            self._restart(each)
        return True

    @contextlib.asynccontextmanager
    async def _stopped_at(self, name, step):
        trap = self._cluster.traps[name]
        trap.set(step, "SIGSTOP")
        with contextlib.suppress(AssertionError):
            await until(trap.sprung.exists, 15)
        is_stopped = trap.disarm()
        if is_stopped:
            # The trap shows a moment before the process stops, and a thaw must not come first.
            process = psutil.Process(self._cluster.processes[name].pid)
            await until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield is_stopped
        self._cluster.thaw(name)


DATABASE_FAULTS = {
    "kill database": SqlNemesis.kill_database,
    "kill database at a step": SqlNemesis.kill_database_at_a_step,
    "shut down database": SqlNemesis.shut_down_database,
    "freeze database": SqlNemesis.freeze_database,
    "end connections": SqlNemesis.end_connections,
}
REPLICA_FAULTS = {
    "kill, and leave to replicas": SqlNemesis.kill_and_leave_to_replicas,
    "kill every replica": SqlNemesis.kill_every_replica,
}


def random_sql_faults(cluster, random):
    """Faults of databases and processes that strike together, or one of replicas by itself."""
    while True:
        if random.random() < 0.15:
            yield [(random.choice(list(REPLICA_FAULTS)), random.choice(list(cluster.serves)))]
            continue
        databases = random.sample(cluster.participants, random.choice((0, 0, 1, 1, 2)))
        # A database's fault may hold its participant's first replica still.
        others = [name for name in cluster.serves if name not in databases]
        processes = random.sample(others, random.choice((0, 1, 2)))
        if random.random() < 0.35 or not (databases or processes):
            processes.append(COORDINATOR)
        yield [
            *((random.choice(list(DATABASE_FAULTS)), name) for name in databases),
            *((random.choice(WITHOUT_DISK), name) for name in processes),
        ]


def random_state_faults(cluster, random):
    while True:
        first, second = random.sample(cluster.participants, 2)
        of_database = random.choice(list(DATABASE_FAULTS)), first
        of_process = random.choice(WITHOUT_DISK), random.choice((second, COORDINATOR))
        yield random.choice(([of_database], [of_process], [of_database, of_process]))
