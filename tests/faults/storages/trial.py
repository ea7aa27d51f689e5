"""The workload under faults, and the stored size under steady load."""

import asyncio
import functools

from participant_sdk import Call
from tests.faults import trial
from tests.faults.cluster import Cluster
from tests.faults.nemesis import Nemesis

KILL_SERVER = "kill the server"
_FAULTS = ("kill", "kill at a step", "kill in recovery", "freeze")
_NAMES = ("a", "b")
_CALLERS, _KEYS_PER_CALLER = 16, 4
# Every so often a note is too long for one row, and its write for the head.
_LONG_EVERY = 250
# For both stores. A journal may be full or empty, and the keys that it holds may have rows or not.
_SLACK_BYTES, _SLACK_ROWS = 128 << 10, 4 * _CALLERS * _KEYS_PER_CALLER


def faults_for(place):
    return (*_FAULTS, KILL_SERVER) if place.kill else _FAULTS


def make_cluster(folder, place):
    return Cluster(
        folder,
        _NAMES,
        program="tests.faults.storages.programs:participant",
        locations=dict.fromkeys(_NAMES, place.location),
        hooks=[("tests.faults.programs:redial_quickly",)],
    )


class _Nemesis(Nemesis):
    def __init__(self, place, *arguments):
        super().__init__(*arguments)
        self._place = place
        self._server_is_free = asyncio.Lock()

    async def strike(self, fault, name, random):
        if fault != KILL_SERVER:
            await super().strike(fault, name, random)
            return
        async with self._server_is_free:
            await self._place.kill(random.uniform(0, 0.3))
        self.kills += 1
        self.fired[fault, "server"] += 1


async def run_trial(cluster, place, seed, schedule, **limits):
    nemesis_kind = functools.partial(_Nemesis, place)
    return await trial.run_trial(cluster, seed, schedule, nemesis_kind=nemesis_kind, **limits)


async def check_that_it_levels_off(cluster, place, steps, rounds=4):
    """Each transaction creates a key and deletes one, in both stores.

    Returns the rows and bytes after each round, in which each caller takes `steps`.
    """

    async def call(caller, first):
        for step in range(first, first + steps):
            outlives_round = step >= first + steps - _KEYS_PER_CALLER
            is_long = (step * _CALLERS + caller) % _LONG_EVERY == 0 and not outlives_round
            note = {"old": f"{caller}/{step - _KEYS_PER_CALLER}", "new": f"{caller}/{step}"}
            note["size_bytes"] = 70_000 if is_long else 200
            await cluster.client.transact([Call(n, "replace", note) for n in _NAMES], timeout=60)

    sizes = []
    for number in range(rounds):
        await asyncio.gather(*(call(caller, number * steps) for caller in range(_CALLERS)))
        await cluster.settle()
        rows = await place.row_sizes()
        sizes.append((len(rows), sum(rows)))
    (first_rows, first_bytes), (rows, size_bytes) = sizes[0], sizes[-1]
    is_level = rows <= first_rows + _SLACK_ROWS and size_bytes <= first_bytes + _SLACK_BYTES
    assert is_level, f"The stores keep growing. Their rows and bytes: {sizes}"
    return sizes
