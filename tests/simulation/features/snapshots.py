"""Snapshots beside any workload. Each must hold the log's commits up to one point (rule 26).

Every store here takes snapshots, by noting which commits its disk or its server has applied.
"""

import asyncio
from functools import partial

from participant_sdk import StateStore, TransactionError
from participant_sdk._client.client import connection_of
from participant_sdk.sql._base.gids import Gid
from tests.simulation.cluster import Node
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant
from tests.simulation.postgres import SimulatedPostgres
from txcoord.v1.coordinator_pb2 import Reply, Request

_CORE = "coordinator.core.transactions.snapshots:Snapshots"
_NEEDS = ("Snapshots",)
_CHECK = "a snapshot is one moment"


class Snapshots(Feature):
    share = 0.1
    counters = (
        "snapshot: taken",
        "snapshot: taken by its caller",
        "snapshot: drained a commit",
        "snapshot: failed as snapshot_timeout",
        "snapshot: failed as participant_unavailable",
    )
    mutants = (
        Mutant(
            "take a snapshot without the drain",
            f"{_CORE}._step",
            "and not self._undrained(snapshot, hold)",
            "",
            needs=_NEEDS,
        ),
        Mutant(
            "drain no commit whose record is still being written",
            f"{_CORE}._start_drain",
            "if transaction.phase is Phase.DECIDING:",
            "if False:",
            needs=_NEEDS,
        ),
        Mutant(
            "drain no commit of an earlier epoch",
            f"{_CORE}._start_drain",
            "if participant.name in names:",
            "if participant.name in names and confirmation.began_s is not None:",
            needs=_NEEDS,
        ),
        Mutant(
            "hold no commit for a snapshot",
            "coordinator.core.transactions.deciding:Transactions._commit",
            "if self.holds.names and",
            "if False and",
            needs=_NEEDS,
        ),
        Mutant(
            "hold only the commits with two writers in the snapshot",
            "coordinator.core.transactions.holds:Holds.holds_back",
            "if held:",
            "if held := held[1:]:",
            needs=_NEEDS,
        ),
        Mutant(
            "accept a late snapshot",
            f"{_CORE}._step",
            "raise self._why_late(snapshot, hold)",
            "snapshot.hold = self.transactions.end_hold(snapshot.listed.keys(), hold.began_s)",
            needs=_NEEDS,
        ),
        Mutant(
            "answer a snapshot without checking the lead",
            f"{_CORE}._finish",
            "self.effects.after_fence(partial(self._answer, transaction))",
            "self._answer(transaction)",
            needs=(*_NEEDS, "Standbys"),
        ),
        Mutant(
            "take a snapshot although history is missing",
            f"{_CORE}._check_history",
            "if not (is_known or self.history.holds_whole(transaction_id)):",
            "if False:",
            needs=(*_NEEDS, "RestoredLog"),
        ),
    )

    def configure(self):
        world = self.world
        self.cluster.settings["snapshot_hold_s"] = round(world.spread(0.01, 0.25), 3)
        self._slowest_s = world.spread(0.002, 0.1)
        # By participant's name: its disk or its server.
        self._places = {}
        # By server: the commits that it has applied.
        self._applied = {}
        self._reported = {}
        # By snapshot, and then by name: the commits that it shows.
        self._cuts = {}
        self._by_the_deposed, self._unfenced = set(), set()
        self._is_working = True
        self._reading, self._left = {}, 30
        self.cluster.installers.append(self._install)
        self.cluster.add(Node(self.cluster, "reader", "client", self._read))
        world.on("database finished", self._on_finished)
        world.on("told", self._on_told)
        world.on("sent", self._on_sent)

    # The stores

    def _install(self, participant, resource):
        if isinstance(resource, SimulatedPostgres):
            self._places[participant.name] = resource._server
        elif isinstance(resource, StateStore) and asyncio.get_running_loop().node.disk:
            self._places[participant.name] = asyncio.get_running_loop().node.disk
        else:
            return
        resource.open_snapshot = lambda _: asyncio.sleep(self.world.spread(0.0001, 0.005))
        resource.take_snapshot = partial(self._take, participant.name)

    async def _take(self, name, snapshot_id):
        await asyncio.sleep(self.world.spread(0.0002, self._slowest_s))
        place, applied = self._places[name], self.ledger.applied
        on_disk = {t for t in applied if place in applied[t]}
        self._cuts.setdefault(snapshot_id, {})[name] = on_disk | self._applied.get(place, set())

    def _on_finished(self, server, transaction_id, committed):
        if committed:
            self._applied.setdefault(server, set()).add(transaction_id)

    def _prepared_at(self, name):
        place = self._places[name]
        if hasattr(place, "prepared"):
            return [Gid.parse(gid).transaction_id for gid in place.prepared]
        return [t for t, record in place.data.branches.items() if record is not None]

    # The reader

    async def _read(self, process):
        async with self.cluster.client(process) as client:
            self._reading[process] = None
            await asyncio.gather(*(self._keep_reading(process, client) for _ in range(2)))
            del self._reading[process]
            await process.terminated.wait()

    async def _keep_reading(self, process, client):
        random = self.world.random
        while self._left > 0:
            await asyncio.sleep(self.world.spread(0.002, 0.05))
            if process.terminated.is_set() or not self._is_working:
                return
            known = [n for n in self._places if n in self.cluster.log_disk.data.registrations]
            if len(known) < 2:
                continue
            # Few are spent while nothing is about to commit.
            if not (any(map(self._prepared_at, known)) or self.world.chance(0.05)):
                continue
            self._left -= 1
            names = random.sample(known, random.randint(2, len(known)))
            reported = list(self._reported)
            try:
                if self.world.chance(0.7):
                    async with client.snapshot(*names, timeout=5) as snapshot:
                        self.world.count("snapshot: taken")
                        self._check(snapshot.id, names, reported)
                elif snapshot_id := await self._take_by_caller(client, names):
                    self.world.count("snapshot: taken by its caller")
                    self._check(snapshot_id, names, reported)
            except TransactionError as error:
                self.world.count(f"snapshot: failed as {getattr(error, 'reason', 'a refusal')}")

    async def _take_by_caller(self, client, names):
        connection = connection_of(client)
        deadline_s = connection.now_s() + 5
        session = await connection.wait(deadline_s, admitted=False)
        prepared = [t for name in names for t in self._prepared_at(name)]
        request = Request(snapshot={"participants": names, "by_caller": True, "prepared": prepared})
        reply = await session.ask(request, deadline_s)
        if reply is None or not (snapshot_id := reply.snapshot.transaction_id):
            return None
        for name in names:
            await self._take(name, snapshot_id)
        reply = await session.ask(Request(commit={"transaction_id": snapshot_id}), deadline_s)
        return reply and reply.commit.transaction_id

    def heal(self):
        self._is_working = False

    def unsettled(self):
        return (f"{process} awaits a snapshot" for process in self._reading if process.is_alive)

    # Checks

    def _on_told(self, _, transaction_id, committed):
        if committed:
            self._reported[transaction_id] = None

    def _on_sent(self, link, kind, message):
        is_deposed = link.process is not self.cluster.log_disk.owning_process
        if kind == "hurry":
            self.world.count("snapshot: drained a commit")
        elif kind == "take_snapshot" and is_deposed:
            self._by_the_deposed.add(message.take_snapshot.transaction_id)
        elif isinstance(message, Reply) and is_deposed and not link.process.engine.standby:
            # A real log file is locked, so its daemon never asks whether it was replaced.
            self._unfenced.update({message.snapshot.transaction_id, message.commit.transaction_id})
        elif isinstance(message, Reply) and message.snapshot.transaction_id in self._by_the_deposed:
            self.world.fail(_CHECK, f"{link.process} was deposed before it asked for the snapshot.")

    def _check(self, snapshot_id, names, reported):
        ledger, cut = self.ledger, self._cuts[snapshot_id]
        if ledger.damaged_stores or ledger.retired or ledger.data_was_lost:
            return
        if snapshot_id in self._unfenced:
            return
        lacking = None
        for transaction_id, decision in ledger.commits.items():
            disks = ledger.prepared.get(transaction_id, ())
            writers = [n for n in names if n in decision.participants or self._places[n] in disks]
            has = [name for name in writers if transaction_id in cut[name]]
            if has and has != writers:
                self.world.fail(_CHECK, f"{snapshot_id} has {transaction_id} only at {has}.")
            elif has and lacking:
                self.world.fail(_CHECK, f"{snapshot_id} has {transaction_id}, but not {lacking}.")
            elif writers and not has and transaction_id in reported:
                self.world.fail(_CHECK, f"{snapshot_id} lacks {transaction_id}, reported before.")
            elif writers and not has:
                lacking = lacking or transaction_id
