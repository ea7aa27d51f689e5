"""A store with early release against a naive twin: one lock, held from begin to decision.

The script plays the coordinator, and knows only what the store tells it. Decisions reach the store
in any order, also across restarts. Whatever commits must have seen what the twin would show it.
"""

import asyncio
from collections import Counter
from random import Random
from types import SimpleNamespace
from unittest import mock

from participant_sdk._base.metrics import ParticipantMetrics
from participant_sdk.resource import LogMark
from participant_sdk.state import _chains
from participant_sdk.state._chains import Chains
from participant_sdk.state._open_store import OpenStore
from participant_sdk.state._waiting import LockSettings
from participant_sdk.state.storage import Stored
from tests.support.waiting import until

KEYS = "xyz"
METRICS = ParticipantMetrics("twin")


class Memory:
    def __init__(self):
        self.branches, self.values = {}, {}

    async def write(self, changes):
        self.branches.update(changes.branches)
        for transaction_id in changes.ended:
            del self.branches[transaction_id]
        self.values.update(changes.values)

    async def read(self, keys):
        return {key: self.values[key] for key in keys if key in self.values}


class Run:
    """One transaction, which is also its `Work`."""

    def __init__(self, turn, random):
        self.transaction_id, self.turn, self.rank = f"t{turn}", turn, 0
        self.may_follow = random.random() < 0.85
        self.steps = [
            (random.choice(KEYS), random.choice(("read", "read", "write", "write", "lock")))
            for _ in range(random.randint(1, 2))
        ]
        self.seen, self.predecessors = [], {}
        self.has_voted = False

    def follow(self, predecessors):
        for predecessor, uses in predecessors.items():
            self.predecessors[predecessor] = uses or self.predecessors.get(predecessor, False)

    def check(self):
        pass

    async def work(self, store, random):
        for key, kind in self.steps:
            for _ in range(random.choice((0, 0, 5))):
                await asyncio.sleep(0)
            value = store.peek(self, key, kind != "read")
            if value is None:
                value = await store.fetch(self, key, kind != "read")
            self.seen.append(value)
            if kind == "write":
                store.write(self.transaction_id, key, f"{value} {self.transaction_id}")
        self.wrote = await store.prepare(self.transaction_id)
        self.has_voted = True


class Script:
    def __init__(self, seed, counts):
        self.random, self.counts, self.storage = Random(seed), counts, Memory()
        self.undecided, self.tasks, self.untold, self.outcomes, self.twin = {}, {}, [], {}, {}
        self.unacknowledged = []
        self.open()

    def open(self):
        host = SimpleNamespace(
            name="twin",
            metrics=METRICS,
            relaxed=True,
            log=LogMark(),
            abort=lambda transaction_id, _: self.tasks[transaction_id].cancel(),
            report_waits=lambda _: None,
        )
        branches = self.random.sample([*self.storage.branches.items()], len(self.storage.branches))
        stored = Stored("store", 0, LogMark(), dict(branches))
        self.store = OpenStore(self.storage, stored, host, LockSettings(60, 60, 2, True), 1000)

    def begin(self):
        run = Run(len(self.tasks) + 1, self.random)
        self.undecided[run.transaction_id] = run
        self.tasks[run.transaction_id] = asyncio.create_task(run.work(self.store, self.random))

    def commit(self):
        ready = [
            run
            for run in self.undecided.values()
            if run.has_voted
            and all(t in self.outcomes for t in run.predecessors)
            and all(self.outcomes[t] for t, uses in run.predecessors.items() if uses)
        ]
        if not ready:
            return
        run = self.random.choice(ready)
        for (key, kind), seen in zip(run.steps, run.seen, strict=True):
            assert seen == self.twin.get(key, "")
            if kind == "write":
                self.twin[key] = f"{seen} {run.transaction_id}"
        self.counts.update(
            "used" if uses else "passed a reader" for uses in run.predecessors.values()
        )
        self._decide(run, True)

    def abort(self):
        if self.undecided:
            self._decide(self.random.choice(list(self.undecided.values())), False)

    def _decide(self, run, commits):
        del self.undecided[run.transaction_id]
        self.outcomes[run.transaction_id] = commits
        self.untold.append(run)

    async def tell(self):
        run = self.untold.pop(self.random.randrange(len(self.untold)))
        self.tasks[run.transaction_id].cancel()
        if self.outcomes[run.transaction_id] and run.wrote:
            committing = asyncio.create_task(self.store.commit([run.transaction_id]))
            await asyncio.sleep(0)
            await self.store.journal.flush()
            if run.transaction_id not in await committing:
                self.counts["held back"] += 1
                self.unacknowledged.append(run)
        else:
            self.store.rollback(run.transaction_id)

    async def restart(self):
        while self.undecided:
            self.abort()
        for task in self.tasks.values():
            task.cancel()
        await self.store.close()
        self.open()
        self.untold += self.unacknowledged
        self.unacknowledged = []

    async def play(self):
        for _ in range(100):
            step = self.random.choices("bcatr", (8, 10, 1, 5, 0.4))[0]
            if step == "r":
                await self.restart()
            elif step == "t" and self.untold:
                await self.tell()
            elif step != "t":
                {"b": self.begin, "c": self.commit, "a": self.abort}[step]()
            for _ in range(self.random.randrange(6)):
                await asyncio.sleep(0)
        while self.undecided:
            self.abort()
        while self.untold:
            await self.tell()
        await self.store.close()


async def test_whatever_commits_saw_what_plain_locking_would_show():
    counts = Counter()
    for seed in range(300):
        script = Script(seed, counts)
        await script.play()
        assert script.storage.values == script.twin
        locks = script.store.locks
        assert not (
            locks.table.locks or locks.waits or locks.chains.by_key or locks.chains.predecessors
        )
    assert min(counts[path] for path in ("used", "passed a reader", "held back")) > 20, counts


async def line_up(count, steps):
    """One-shots that wait for a key which an ordinary transaction holds."""
    random, store = Random(0), Script(0, Counter()).store
    holder, *runs = [Run(turn, random) for turn in range(1, count + 2)]
    holder.may_follow = False
    store.peek(holder, "x", True)
    await store.fetch(holder, "x", True)

    async def work(run):
        run.may_follow = True
        value = await store.fetch(run, "x", True)
        for _ in range(steps):
            await asyncio.sleep(0)
        store.write(run.transaction_id, "x", value + "+")
        await store.prepare(run.transaction_id)

    tasks = [asyncio.create_task(work(run)) for run in runs]
    await until(lambda: len(store.locks.waits) == count)
    store.rollback(holder.transaction_id)
    return store, asyncio.gather(*tasks)


async def test_a_line_of_one_shots_moves_by_many_in_one_turn_of_the_loop():
    store, line = await line_up(1000, steps=0)
    turns = 0
    while not line.done():
        await asyncio.sleep(0)
        turns += 1
    assert turns < 50
    assert store.locks.chains.value("x") == "+" * 1000
    await store.close()


async def test_a_slow_line_is_not_woken_for_nothing_again_and_again():
    store, line = await line_up(200, steps=2)
    with mock.patch.object(store.locks, "try_acquire", wraps=store.locks.try_acquire) as asked:
        await line
    assert asked.call_count < 4 * 200
    assert store.locks.chains.value("x") == "+" * 200
    await store.close()


def extend(chains, first, most):
    """Adds writers of one key until one has to wait, and returns how many got in."""
    for turn in range(first, first + most):
        predecessors = chains.try_pass(f"t{turn}", turn, "x", True)
        if predecessors is None:
            return turn - first
        assert len(predecessors) <= 1
        chains.add(f"t{turn}", turn, {"x": True}, {"x": str(turn)})
    return most


def test_a_chain_is_bounded_and_each_writer_follows_only_the_last():
    assert extend(Chains(), 1, 10_000) == _chains.MAX_WRITERS


def test_a_cascade_halves_the_chain_and_commits_let_it_grow_again():
    chains = Chains()
    extend(chains, 1, 16)
    for turn in range(1, 17):
        chains.doom(f"t{turn}")
        chains.remove(f"t{turn}", committed=False)
    assert extend(chains, 100, 99) == 8
    for turn in range(100, 108):
        chains.remove(f"t{turn}", committed=True)
    assert extend(chains, 200, 99) == 10


def test_nobody_passes_a_branch_whose_predecessor_has_aborted():
    chains = Chains()
    extend(chains, 1, 1)
    chains.try_pass("t2", 2, "x", False)
    chains.add("t2", 2, {"x": False, "y": True}, {"y": "2"})
    chains.doom("t1")
    assert chains.try_pass("t3", 3, "y", False) is None


def test_a_predecessor_is_named_once_however_often_its_key_is_used():
    chains = Chains()
    chains.add("t1", 1, {"x": False, "y": True}, {"y": "1"})
    asked = [chains.try_pass("t2", 2, key, True) for key in "xxyyx"]
    assert asked == [{"t1": False}, {}, {"t1": True}, {}, {}]
