"""Once the faults are over, crowds meet on pools and keys, and must drain cheaply (rule 27)."""

import asyncio
from functools import partial

from participant_sdk import Call, StateStore, TransactionAborted
from tests.simulation.features import sql_replicas
from tests.simulation.mutation import Mutant
from tests.simulation.postgres import READ, Server, SimulatedPostgres

_NEEDS = ("Backlog",)
_CROWD = 40
_CHECK = "a backlog drains"


def _install(participant, resource):
    marks = resource.state("marks", dict) if isinstance(resource, StateStore) else None

    @participant.method(exclusive=marks is not None)
    async def hold(key: str, after_s: float = 0) -> None:
        """Takes the key's lock, or a connection."""
        await asyncio.sleep(after_s)
        if marks is not None:
            await marks[key].read()
        else:
            async with resource.connection() as connection:
                await connection.fetchval(READ, key)


class Backlog(sql_replicas.SqlReplicas):
    share = 0.1
    # Short timeouts and small limits would shed the crowds.
    excludes = (*sql_replicas.SqlReplicas.excludes, "VariedSettings")
    counters = ("path: a backlog drained",)
    mutants = (
        Mutant(
            "let new work take the last connection",
            "participant_sdk._base.places:Places._has_room",
            "if self._is_lending or not kept:",
            "if True:",
            needs=_NEEDS,
        ),
        Mutant(
            "keep quiet about what a transaction holds",
            "coordinator.core.transactions.routing:rank_of",
            "len(transaction.branches)",
            "0",
            needs=_NEEDS,
        ),
        Mutant(
            "start new work however often its kind deadlocks",
            "participant_sdk._base.pacing:Pacing.note_deadlock",
            "window.scale(0.5)",
            "pass",
            needs=_NEEDS,
        ),
        Mutant(
            "retry before the winner has ended",
            "coordinator.core.transactions.winners:Winners.on_query",
            "query.after_winner and",
            "False and",
            needs=_NEEDS,
        ),
        Mutant(
            "abort a block for a one-shot that could yield",
            "coordinator.core.transactions.deadlocks:Deadlocks._break",
            "(_can_yield(t), t.age)",
            "t.age",
            needs=_NEEDS,
        ),
    )

    def add_participants(self):
        names = super().add_participants()
        for name in "pq":
            new = partial(self._new_database, server := Server(self.world, name))
            self._servers[self.cluster.add_participant(name, new)] = server
        for name in "xy":
            self.cluster.add_state_participant(name)
        self.cluster.installers.append(_install)
        return names

    def _new_database(self, server, _):
        return SimulatedPostgres(server, pool_size=4)

    async def audit(self):
        await super().audit()
        async with self.cluster.client(asyncio.get_running_loop()) as self._client:
            for crowd in (self._on_pools, self._on_keys, self._after_a_winner, self._in_one_order):
                self._attempts = 0
                await crowd()
        self.world.count("path: a backlog drained")

    async def _visit(self, names, key="k"):
        self._attempts += 1
        for name in names:
            await self._client.call(name, "hold", key=key)

    async def _cross(self, names, keys=("k",) * _CROWD):
        visits = [partial(self._visit, self.world.random.sample(names, 2), key) for key in keys]
        await asyncio.gather(*map(self._client.run, visits))

    async def _pause(self, crowd):
        process = self.cluster.log_disk.owning_process
        process.freeze()
        self.world.after(0.3, process.thaw)
        await crowd

    async def _on_pools(self):
        for names in ("pq", "qp"):
            await self._client.run(partial(self._visit, names))
        self._attempts = 0
        await self._pause(self._cross("pq", [f"k{n}" for n in range(_CROWD)]))
        if self._attempts > _CROWD:
            self.world.fail(_CHECK, f"Two pools deadlocked {self._attempts - _CROWD} times.")

    async def _on_keys(self):
        """The first crowd is inside before any deadlock. The second must be paced."""
        await self._pause(self._cross("xy"))
        self._attempts = 0
        await self._cross("xy")
        if self._attempts > 1.4 * _CROWD:
            self.world.fail(_CHECK, f"{_CROWD} runs on two keys took {self._attempts} attempts.")

    async def _after_a_winner(self):
        both_hold, is_won = asyncio.Barrier(2), False

        async def cross(first, second):
            nonlocal is_won
            if self._attempts >= 4 and not is_won:
                self.world.fail(_CHECK, "A retry began while its winner was still at work.")
            await self._visit(first)
            if not is_won:
                await both_hold.wait()
            await self._visit(second)
            await asyncio.sleep(0.1)
            is_won = True

        await asyncio.gather(*(self._client.run(partial(cross, *names)) for names in ("xy", "yx")))

    async def _in_one_order(self):
        async def block():
            try:
                async with self._client.transaction():
                    await self._visit("xy")
            except TransactionAborted as abort:
                self.world.fail("one order never deadlocks", str(abort))

        async def repeat(operation):
            for _ in range(4):
                await operation()

        one_shot = partial(self._client.transact, [Call(n, "hold", {"key": "k"}) for n in "xy"])
        await asyncio.gather(*map(repeat, [block, one_shot] * 4))

        # Here the block is the younger of the two.
        late = [Call("x", "hold", {"key": "k", "after_s": 0.4}), Call("y", "hold", {"key": "k"})]
        older = asyncio.create_task(self._client.transact(late))
        await asyncio.sleep(0.2)
        await block()
        await older
