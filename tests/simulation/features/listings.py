"""Transactions that list keys while others create and delete them, in two stores of their own.

Each one writes, so the log holds all that commit, in an order in which they could have run alone.
"""

import asyncio
from collections import defaultdict
from functools import partial

from participant_sdk import (
    AbortReason,
    Call,
    TransactionError,
    TransactionOption,
    current_transaction,
)
from tests.simulation.cluster import Node
from tests.simulation.feature import Feature
from tests.simulation.mutation import Mutant

_NAMES = ("shelf1", "shelf2")
_KEYS = ("a1", "a2", "a3", "b1", "b2")
_STORE = "participant_sdk.state._open_store:OpenStore"


class Listings(Feature):
    share = 0.08
    counters = ("listing: committed", "listing: had its own write", "listing: deadlock")
    mutants = (
        Mutant(
            "create a key in a range that another has listed",
            f"{_STORE}.pass_listers",
            "bool(value) == deletes",
            "bool(value) and deletes",
            needs=("Listings",),
        ),
        Mutant(
            "list past a key that is prepared",
            f"{_STORE}._locked_keys",
            "*self.prepared.values(), *self.writes.values()",
            "*self.writes.values(),",
            needs=("Listings",),
        ),
        Mutant(
            "leave the last key of a page unlocked",
            f"{_STORE}._locked_keys",
            "add(work.transaction_id, start, end)",
            "add(work.transaction_id, start, end.removesuffix('\\x01'))",
            needs=("Listings",),
        ),
    )

    def configure(self):
        for name in _NAMES:
            self.cluster.add_state_participant(name)
        self.cluster.installers.append(self._install)
        self.cluster.add(Node(self.cluster, "lister", "client", self._call))
        # By transaction id: what its methods did and saw.
        self._acts = defaultdict(list)
        self._requests_left = self.world.random.randint(10, 25)
        self._one_shots = self.world.random.choice((0.2, 0.9))
        self._callers = {}

    def _install(self, participant, store):
        if participant.name not in _NAMES:
            return
        items = store.state("items", dict)

        def record(*act):
            self._acts[current_transaction().id].append((participant.name, *act))

        @participant.method(TransactionOption.JOIN)
        async def change(key: str, exists: bool) -> None:
            await (items[key].update(len) if exists else items[key].delete())
            record("change", key, exists)

        @participant.method(TransactionOption.JOIN)
        async def page(prefix: str, after: str, limit: int) -> None:
            record("page", prefix, after, limit, await items.keys(prefix, after=after, limit=limit))
            await asyncio.sleep(self.world.random.choice((0, 0, 0.02)))

    def _draw_calls(self):
        choice = self.world.random.choice

        def change():
            return Call(choice(_NAMES), "change", {"key": choice(_KEYS), "exists": choice(odds)})

        def page():
            where = {"prefix": choice(("", "", "a")), "after": choice(("", "", "a1"))}
            return Call(choice(_NAMES), "page", where | {"limit": choice((1, 2, 9))})

        odds = (True, True, False)
        calls = [change(), *(choice((change, page, page))() for _ in range(choice((0, 1, 2, 3))))]
        self.world.random.shuffle(calls)
        return calls

    async def _call(self, process):
        async with self.cluster.client(process) as client:
            self._callers[process] = None
            while not set(_NAMES) <= self.cluster.log_disk.data.registrations.keys():
                await asyncio.sleep(0.02)
            await asyncio.gather(*(self._keep_calling(process, client) for _ in range(4)))
            del self._callers[process]
            await process.terminated.wait()

    async def _keep_calling(self, process, client):
        async def send_each(calls):
            for call in calls:
                await client.send(call)

        while self._requests_left > 0 and not process.terminated.is_set():
            self._requests_left -= 1
            calls, exclusive = self._draw_calls(), self.world.chance(0.1)
            try:
                if self.world.chance(self._one_shots):
                    await client.transact(calls, exclusive=exclusive, attempts=1)
                else:
                    await client.run(partial(send_each, calls), exclusive=exclusive, attempts=1)
            except TransactionError as error:
                if getattr(error, "reason", None) is AbortReason.DEADLOCK:
                    self.world.count("listing: deadlock")
            await asyncio.sleep(self.world.spread(0.001, 0.05))

    async def work(self):
        while self._requests_left > 0:
            await asyncio.sleep(0.05)

    def unsettled(self):
        return (f"{process} awaits an answer" for process in self._callers if process.is_alive)

    def finish(self):
        if self.ledger.history_was_destroyed:
            return
        shelves = {name: {} for name in _NAMES}
        for transaction_id in self.ledger.commits:
            changed = []
            for name, what, *details in self._acts.get(transaction_id, ()):
                if what == "change":
                    key, shelves[name][key] = details
                    changed.append(name)
                    continue
                prefix, after, limit, seen = details
                keys = sorted(key for key, exists in shelves[name].items() if exists)
                expected = [key for key in keys if key.startswith(prefix) and key > after][:limit]
                if seen != expected:
                    self.world.fail(
                        "listings",
                        f"{transaction_id} listed {seen} at {name}, which then held {expected}.",
                    )
                self.world.count("listing: committed")
                if name in changed:
                    self.world.count("listing: had its own write")
