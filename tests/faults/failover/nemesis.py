"""Faults that strike whoever leads, and last until another daemon has taken over."""

import asyncio

from tests.faults.nemesis import Nemesis
from tests.faults.proxy import DOWN, UP


class FailoverNemesis(Nemesis):
    """Its `kills` are failovers."""

    async def strike(self, fault, _, random):
        cluster = self._cluster
        leader = await cluster.leader()
        cluster.note(f"{leader} leads")
        heal = await FAILOVERS[fault](cluster, leader, random)
        cluster.note(f"{await cluster.leader(besides=leader)} has taken over")
        # Callers either still wait for the old leader when it returns, or have given it up.
        await self._pause(random)
        heal()
        self.kills += 1
        self.fired[fault, "coordinator"] += 1


async def kill(cluster, leader, random):
    cluster.check_alive(leader)
    cluster.kill(leader)
    return lambda: cluster.start(leader)


async def terminate(cluster, leader, random):
    await cluster.stop(leader)
    return lambda: cluster.start(leader)


async def freeze(cluster, leader, random):
    cluster.freeze(leader)
    return lambda: cluster.thaw(leader)


async def cut_database(cluster, leader, random):
    """What the stall held back either arrives late or is lost."""
    proxy = cluster.database_proxies[leader]
    proxy.stall(*random.choice(([UP], [DOWN], [UP, DOWN])))
    # Or the leader might come back through the open direction, and succeed itself.
    await asyncio.sleep(random.uniform(0, 0.1))
    proxy.stall()
    is_lost = random.random() < 0.5

    def heal():
        if is_lost:
            proxy.cut()
        proxy.heal()

    return heal


FAILOVERS = {
    "kill the leader": kill,
    "freeze the leader": freeze,
    "cut the leader's database": cut_database,
    "hand over": terminate,
}


def failovers(random):
    """A schedule with each kind equally often."""
    while True:
        for fault in random.sample(list(FAILOVERS), len(FAILOVERS)):
            yield [(fault, "the leader")]
