"""The real SQL resource, with replicas, on servers that crash and whose statements land late."""

import contextlib

import msgspec

from tests.simulation.features import bank_and_lists
from tests.simulation.features.process_faults import duration_s
from tests.simulation.mutation import Mutant
from tests.simulation.nemesis import Fault
from tests.simulation.postgres import READ, WRITE, Server, SimulatedPostgres
from tests.support.insides import Insides
from tests.support.workloads import install
from tests.support.workloads.history import Row
from tests.support.workloads.methods import install_on
from txcoord.v1.participant_pb2 import BALLOT_PREPARED
from txcoord.wire.failures import Refused

_NEEDS = ("SqlReplicas",)


class _SqlLists:
    def __init__(self, database):
        self._database = database

    async def read(self, key):
        async with self._database.connection() as connection:
            return _decode(await connection.fetchval(READ, key))

    async def update(self, key, change):
        async with self._database.connection() as connection:
            change(row := _decode(await connection.fetchval(READ, key)))
            await connection.execute(WRITE, key, msgspec.json.encode(row))


def _decode(value):
    return Row() if value is None else msgspec.json.decode(value, type=Row)


def _install(participant, resource):
    if isinstance(resource, SimulatedPostgres):
        install_on(participant, _SqlLists(resource))
    else:
        install(participant, resource)


class SqlReplicas(bank_and_lists.BankAndLists):
    share = 0.15
    counters = (
        "fault: database crash",
        "fault: a prepare lands late",
        "fault: a commit stops waiting for its standby",
        "path: a replica acknowledged a sibling's branch",
    )
    mutants = (
        Mutant(
            "never look for prepares that landed late",
            "participant_sdk._participant.in_doubt:rescan",
            "host.branches.adopt(inventory.prepared)",
            "pass",
            needs=_NEEDS,
        ),
        Mutant(
            "acknowledge a SQL commit whose connection was lost",
            "participant_sdk.sql._resource.open_database:OpenDatabase._finish",
            "return is_finished",
            "return True",
            needs=_NEEDS,
        ),
        Mutant(
            "acknowledge a commit that stopped waiting for its standby",
            "participant_sdk.sql._dialects.postgresql:Postgresql.conclude",
            "if commit and (",
            "if False and (",
            needs=_NEEDS,
        ),
        Mutant(
            "acknowledge a marker that the standby may lack",
            "participant_sdk.sql._dialects.ledger:Ledger.settle",
            "if any(map(answers.get, commits)) and not dry_run:",
            "if False:",
            needs=_NEEDS,
        ),
        Mutant(
            "take a finished SQL branch for a vanished one",
            "participant_sdk.sql._dialects.postgresql:Postgresql.is_applied",
            "bool(await self.read(connection, self.select_marker(gid)))",
            "False",
            needs=_NEEDS,
        ),
        Mutant(
            "quarantine a replica that a sibling overtook",
            "coordinator.core.transactions.attaching:Attaching._on_hello",
            "if (hello.shared or hello.rereads) and",
            "if False and",
            needs=_NEEDS,
        ),
    )

    def add_participants(self):
        world, cluster = self.world, self.cluster
        # By node, and by server and transaction id: None while prepared, then whether committed.
        self._servers = {}
        self._branches = {}
        self._voters = {}
        names = ["a", "b", "c"][: world.random.choice((2, 2, 3))]
        for name in names:
            if name != "a" and world.chance(0.5):
                cluster.add_state_participant(name)
            else:
                self._add_replicas(Server(world, name))
        cluster.installers.append(_install)
        world.on("database prepared", lambda *branch: self._branches.setdefault(branch))
        world.on("database finished", self._on_finished)
        world.on("sent", self._on_sent)
        return names

    def _add_replicas(self, server):
        pool_size = self.world.random.choice((2, 20))
        for number in range(self.world.random.randint(1, 3)):
            node = self.cluster.add_participant(
                server.name,
                lambda _: SimulatedPostgres(server, pool_size=pool_size),
                node_name=f"{server.name}{number + 1}",
            )
            self._servers[node] = server

    # Faults

    async def work(self):
        # The nemesis has so many faults that it seldom picks these.
        for fault in self.faults():
            if self.world.chance(0.6):
                self.world.after(self.world.spread(0.02, 0.3), self._strike, fault)
        await super().work()

    def _strike(self, fault):
        node = self.world.random.choice(list(self._servers))
        if self.run.faults_are_on and node.process and fault.strike(node.process):
            self.world.note("FAULT", "{}: {}", fault.name, node)
            self.world.count(f"fault: {fault.name}")

    def faults(self):
        return [
            Fault("database crash", self._crash),
            Fault("late statement", self._delay, 3),
            Fault("standby lags", self._lag),
        ]

    def _lag(self, process):
        server = self._servers.get(process.node)
        if server is None or server.unreplicated is not None:
            return False
        server.unreplicated = set()
        self.world.after(duration_s(self.world), setattr, server, "unreplicated", None)
        return True

    def _crash(self, process):
        server = self._servers.get(process.node)
        if server is None or not server.is_up:
            return False
        # A branch that only read loses its locks, and nobody can know.
        self.is_serializable = False
        server.crash()
        self.world.after(duration_s(self.world), setattr, server, "is_up", True)
        return True

    def _delay(self, process):
        if server := self._servers.get(process.node):
            words = self.world.random.choice(("PREPARE T", "PREPARE T", "COMMIT P", "UPDATE"))
            server.late = (words, self.world.spread(0.003, 3))
        return server is not None

    def heal(self):
        for node, server in self._servers.items():
            server.is_up, server.late, server.unreplicated = True, None, None
            # Nothing fences a replica, so one that was replaced has to be stopped.
            for process in node.processes[:-1]:
                process.kill()
        if self.ledger.lost_epochs:
            self._operate()

    def _operate(self):
        """Evidence of a commit that the log has lost stays until an operator resolves it."""
        if self.cluster.is_stopping:
            return
        self.world.after(1.0, self._operate)
        if (epoch := self.cluster.epoch()) is not None:
            coordinator = self.cluster.log_disk.owning_process
            coordinator.call_soon(
                epoch.step, self._resolve_lost_commits, Insides(epoch.core).operator
            )

    def _resolve_lost_commits(self, operator):
        for transaction_id in [
            t for m in operator.parts.participants.records.values() for t in m.applied_unlogged
        ]:
            with contextlib.suppress(Refused):
                operator.resolve(transaction_id, True, lambda failure: None)

    # Checks

    def _on_finished(self, server, transaction_id, committed):
        self._branches[server, transaction_id] = committed
        if committed != (transaction_id in self.ledger.commits):
            self._fail(f"{server} ends {transaction_id} against its decision.")

    def _on_sent(self, link, kind, message):
        if (server := self._servers.get(link.process.node)) is None:
            return
        if kind == "vote" and message.vote.ballot == BALLOT_PREPARED:
            branch = server, message.vote.transaction_id
            self._voters[branch] = link.process.node
            if branch not in self._branches:
                self._fail(f"{link.process} votes on {branch[1]}, which {server} lacks.")
        elif kind == "acknowledge" and not message.acknowledge.vanished:
            for transaction_id in message.acknowledge.transaction_ids:
                if not self._branches.get((server, transaction_id)):
                    self._fail(f"{link.process} acknowledges {transaction_id} too early.")
                elif transaction_id in (server.unreplicated or ()):
                    self._fail(f"{link.process} acknowledges {transaction_id}, unreplicated.")
                elif self._voters.get((server, transaction_id)) is not link.process.node:
                    self.world.count("path: a replica acknowledged a sibling's branch")

    def unsettled(self):
        yield from super().unsettled()
        for server in dict.fromkeys(self._servers.values()):
            busy = [s.pid for s in server.sessions.values() if s.transaction]
            if left := [*server.prepared, *server.markers, *server.holders, *busy]:
                yield f"{server} holds {left}"

    def _fail(self, explanation):
        self.world.fail("all branches agree", explanation)
