"""Transfers, snapshots and plain reads at once, while faults strike one after another."""

import asyncio
import contextlib
from collections import Counter
from random import Random

from participant_sdk import Call, TransactionError
from tests.faults.failover.cluster import FailoverCluster
from tests.faults.failover.nemesis import FAILOVERS, FailoverNemesis
from tests.faults.nursery import Nursery
from tests.faults.snapshots.programs import OPENING_BALANCE, TABLES
from tests.faults.sql.nemesis import SqlNemesis
from tests.support.databases import installed
from tests.support.waiting import until
from throwaway import MariadbServer, PostgresServer

BANKS = ("a", "b")
EVERY_FAULT = [
    *((fault, "the leader") for fault in FAILOVERS),
    *(
        (fault, bank)
        for fault in ("kill", "freeze", "kill database", "kill database at a step")
        for bank in BANKS
    ),
]
_WRITERS = 4
_READERS = 3
_REST_S = 0.02


@contextlib.asynccontextmanager
async def ledger_cluster(folder):
    """Two daemons on a PostgreSQL of their own, and a bank on each kind of server."""
    with contextlib.ExitStack() as stack:
        nursery = stack.enter_context(Nursery(preload=["tests.faults.snapshots.programs"]))
        log, *databases = (
            stack.enter_context(installed(kind)()).create_database()
            for kind in (PostgresServer, PostgresServer, MariadbServer)
        )
        for database in databases:
            database.query(*TABLES)
        cluster = FailoverCluster(
            folder,
            log.url,
            program="tests.faults.snapshots.programs:bank",
            locations={name: each.url for name, each in zip(BANKS, databases, strict=True)},
            hooks=[("tests.faults.programs:redial_quickly",)],
            nursery=nursery,
        )
        cluster.databases = dict(zip(BANKS, databases, strict=True))
        async with cluster:
            yield cluster


class Trial:
    def __init__(self, cluster, seed):
        self.counts = Counter()
        self._cluster, self._client = cluster, cluster.client
        self._random = Random(seed)
        self._is_over = False

    async def run(self, snapshots, faults):
        """Raises AssertionError for a wrong snapshot. The faults are spread over the snapshots."""
        steps = [self._transfer] * _WRITERS + [self._snapshot] * _READERS + [self._read_plainly]
        async with asyncio.TaskGroup() as group:
            for step in steps:
                group.create_task(self._repeat(step))
            for fault, victim in self._random.sample(faults, len(faults)):
                await self._await_more(snapshots // (len(faults) + 1) + 1)
                self._cluster.note(f"fault: {fault}, {victim}")
                nemesis = (FailoverNemesis if fault in FAILOVERS else SqlNemesis)(self._cluster)
                await nemesis.strike(fault, victim, self._random)
                self.counts["faults"] += nemesis.fired.total()
                await self._cluster.attached()
            await self._await_more(snapshots // (len(faults) + 1) + 1)
            await until(lambda: self.counts["plain totals that were wrong"])
            self._is_over = True
        await self._cluster.settle()
        return self.counts

    async def _await_more(self, snapshots):
        """Fails only if there is no progress at all for a long while."""
        counts, key = self.counts, "exact snapshots"
        goal, transfers = counts[key] + snapshots, counts["transfers"]
        while (count := counts[key]) < goal:
            await until(lambda: counts[key] > count)
        await until(lambda: counts["transfers"] > transfers)

    async def _repeat(self, step):
        while not self._is_over:
            try:
                await step()
            except TransactionError:
                self.counts[f"failures of {step.__name__.replace('_', ' ').strip()}"] += 1
            await asyncio.sleep(self._random.uniform(0, _REST_S))

    async def _transfer(self):
        amount = self._random.randint(1, 100)
        moves = zip(BANKS, (amount, -amount), strict=True)
        calls = [Call(bank, "append", {"amount": amount}) for bank, amount in moves]
        if amount % 2:
            await self._client.transact(calls, timeout=5)
        else:
            async with self._client.transaction(timeout=5):
                for call in calls:
                    await self._client.send(call)
        self.counts["transfers"] += 1

    async def _read(self):
        """Whether the total is exact, and how many transfers it has."""
        (first, entries), (second, others) = [
            await self._client.call(bank, "total") for bank in self._random.sample(BANKS, 2)
        ]
        return first + second == 2 * OPENING_BALANCE and entries == others, entries - 1

    async def _snapshot(self):
        reported = self.counts["transfers"]
        async with self._client.snapshot(*BANKS, timeout=10):
            # Checked inside, since a caller may act on what it reads before the block ends.
            is_exact, transfers = await self._read()
            assert is_exact, "A snapshot has a wrong total."
            assert transfers >= reported, f"A snapshot has {transfers} of {reported} transfers."
        self.counts["exact snapshots"] += 1

    async def _read_plainly(self):
        async with self._client.transaction(read_only=True, timeout=5):
            is_exact, _ = await self._read()
        self.counts[f"plain totals that were {'exact' if is_exact else 'wrong'}"] += 1
