"""The lock table against a naive twin, and against what its users rely on."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from participant_sdk.state._locks import LockTable
from tests.integration.properties import examples

OWNERS = "ABCDEF"
TURNS = dict(zip(OWNERS, (1, 2, 3, 3, 4, 5), strict=True))
# An owner, a key or None to release, and whether it wants exclusive access.
STEPS = [
    (owner, key, exclusive)
    for owner in OWNERS
    for key, exclusive in [*[("x", False)] * 3, *[(k, e) for k in "xy" for e in (False, True)]]
] + [(owner, None, False) for owner in OWNERS * 2]
scripts = given(st.integers(1, 4), st.lists(st.sampled_from(STEPS), min_size=12, max_size=50))


class NaiveLock:
    """Queues every request, then grants one at a time until nobody else may have it."""

    def __init__(self, group_size):
        self.group_size = group_size
        self.holders, self.queue, self.admitted = {}, {}, 0

    def ask(self, owner, exclusive):
        if owner in self.holders and self.holders[owner] >= exclusive:
            return
        line = list(self.queue)
        self.queue[owner] = self.queue.get(owner, False) or exclusive
        if exclusive and owner not in line:
            place = len(line)
            while place and self._yields_to(line[place - 1], owner):
                place -= 1
            self.queue = {o: self.queue[o] for o in (*line[:place], owner, *line[place:])}
        if owner in self.holders:
            self.queue = {owner: True} | self.queue
        self._settle()

    def _yields_to(self, waiter, writer):
        return TURNS[waiter] > TURNS[writer] and waiter not in self.holders

    def release(self, owner):
        self.holders.pop(owner, None)
        self.queue.pop(owner, None)
        if not self.holders:
            self.admitted = 0
        self._settle()

    def _settle(self):
        while owner := next(filter(self._may_have, self.queue), None):
            self.holders[owner] = self.queue.pop(owner)
            self.admitted += 1

    def _may_have(self, owner):
        ahead = list(self.queue)[: list(self.queue).index(owner)]
        if self.queue[owner]:
            return not ahead and set(self.holders) <= {owner}
        if any(self.holders.values()) or any(other in self.holders for other in ahead):
            return False
        return self.admitted < self.group_size or not any(self.queue[other] for other in ahead)


def holders(table, key):
    lock = table.locks.get(key)
    return dict.fromkeys(lock.holders, lock.exclusive) if lock else {}


def waits(table):
    return [(owner, key) for key, lock in table.locks.items() for owner in lock.queue or ()]


def play(table, step):
    owner, key, exclusive = step
    return (
        table.release(owner) if key is None else table.acquire(owner, key, exclusive, TURNS[owner])
    )


@examples(200)
@scripts
def test_grants_match_the_naive_twin(group_size, steps):
    table, twins = LockTable(group_size), {key: NaiveLock(group_size) for key in "xy"}
    for step in steps + [(owner, None, False) for owner in OWNERS]:
        owner, key, exclusive = step
        waited = {(o, k) for k, twin in twins.items() for o in twin.queue if o != owner}
        answer = play(table, step)
        if key is None:
            for twin in twins.values():
                twin.release(owner)
            assert sorted(answer) == sorted((o, k) for o, k in waited if o not in twins[k].queue)
        else:
            twins[key].ask(owner, exclusive)
            assert answer == (twins[key].holders.get(owner, -1) >= exclusive)
        for key, twin in twins.items():
            assert holders(table, key) == twin.holders
            assert len(twin.holders) == 1 or not any(twin.holders.values())
            assert [o for o, k in waits(table) if k == key] == list(twin.queue)
    assert table.locks == table.keys == {}


@examples(200)
@scripts
@example(1, [("A", "x", False), ("B", "x", True), ("C", "x", False), ("A", None, False)])
def test_nobody_gets_a_lock_before_all_its_reported_blockers_have_ended(group_size, steps):
    table, reported = LockTable(group_size), defaultdict(set)
    for step in steps:
        play(table, step)
        if step[1] is None:
            ended = step[0]
            reported = defaultdict(
                set, {wait: them - {ended} for wait, them in reported.items() if wait[0] != ended}
            )
        for wait in set(reported) - set(waits(table)):
            assert not reported.pop(wait)
        for wait in waits(table):
            reported[wait].update(table.blockers(*wait))


@examples(200)
@scripts
def test_whenever_all_who_remain_wait_the_blockers_show_a_cycle(group_size, steps):
    table = LockTable(group_size)
    for step in steps:
        play(table, step)
    while table.keys:
        graph = defaultdict(list)
        for owner, key in waits(table):
            graph[owner] += table.blockers(owner, key)
        if running := [owner for owner in table.keys if owner not in graph]:
            table.release(running[0])
            continue
        with pytest.raises(CycleError) as deadlock:
            TopologicalSorter(graph).prepare()
        table.release(deadlock.value.args[1][0])


@pytest.mark.parametrize("group_size", [1, 2, 20])
def test_a_waiting_writer_gets_its_turn_after_one_group_of_readers(group_size):
    table = LockTable(group_size)
    assert table.acquire("reader 0", "x", False)
    assert not table.acquire("writer", "x", True)
    admitted = [n for n in range(50) if table.acquire(f"reader {n}", "x", False)]
    assert admitted == list(range(group_size))
    assert [grant for n in admitted for grant in table.release(f"reader {n}")] == [("writer", "x")]
    assert len(table.release("writer")) == 50 - group_size


def test_waiting_writers_are_served_oldest_first():
    table = LockTable(20)
    for turn in (9, 4, 2, 3, 1):
        table.acquire(f"writer {turn}", "x", True, turn)
    served = [table.release(f"writer {turn}") for turn in (9, 1, 2, 3)]
    assert served == [[(f"writer {turn}", "x")] for turn in (1, 2, 3, 4)]
