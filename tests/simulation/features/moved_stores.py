"""A store as the run left it at some moment is moved to another disk, through kills and faults.

The disks are the feature's own. Between attempts, and during them, participants try both places.
"""

import asyncio
import contextlib

from participant_sdk import ResourceUnusable
from participant_sdk.state._move_mark import check_usable, take_mark
from participant_sdk.state.moving import move_store
from participant_sdk.state.storage import Changes
from tests.simulation.bridge import BridgedStorage
from tests.simulation.disk import Disk, Fate
from tests.simulation.feature import Feature
from tests.simulation.loop import Process
from tests.simulation.mutation import Mutant
from tests.simulation.storage import SimulatedStorage, StoreData

_CHECK = "a move leaves one store"
_MOVING = "participant_sdk.state.moving"


class _Aside:
    """The world, for disks whose writes are no part of the run's transactions."""

    def __init__(self, world):
        self._world = world

    def __getattr__(self, name):
        return getattr(self._world, name)

    def emit(self, *_):
        pass

    step = emit


class MovedStores(Feature):
    share = 0.04
    counters = ("path: a move was cut short", "path: a store served between two moves")
    mutants = tuple(
        Mutant(name, f"{_MOVING}:{function}", old, new, needs=("MovedStores",))
        for name, function, old, new in (
            ("release a moved store before retiring it", "_move", '"leaving")', '"arrived")'),
            ("keep what an earlier move left", "_prepare", "dict.fromkeys(keys)", "{}"),
            ("move a store without its branches", "_prepare", "dict(target.stored.branches)", "{}"),
        )
    )

    def configure(self):
        self._copies = []
        self.world.on("store writing", self._on_store_writing)

    def _on_store_writing(self, disk, _):
        if isinstance(disk.data, StoreData) and disk.data.values and self.world.chance(0.2):
            self._copies.append(disk.copy())

    async def audit(self):
        if not self._copies:
            return
        world, data = self.world, self.world.random.choice(self._copies)
        source, target = (Disk(_Aside(world), name, StoreData()) for name in ("from", "to"))
        self._is_bridged = {source: world.chance(0.5), target: world.chance(0.5)}
        storage = self._storage(source)
        await storage.open(data.store_id)
        await storage.write(Changes(data.position, data.log, data.branches, [], data.values))
        self._expected = source.copy()
        for _ in range(8):
            await self._attempt(source, target)
            if _is_usable(source) and _is_usable(target):
                world.fail(_CHECK, "Both places can serve.")
        # Until late writes have landed.
        await asyncio.sleep(1)
        if not _has_left(source):
            await move_store("a", self._storage(source), self._storage(target))
        storage = self._storage(target)
        found = vars(take_mark(await storage.open(""))[0])
        found["values"] = await storage.read(await storage.keys("", 1_000))
        is_whole = all(getattr(self._expected, name) == value for name, value in found.items())
        if _is_usable(source) or not (is_whole and _is_usable(target)):
            world.fail(_CHECK, f"The target holds {found}, and should hold {self._expected}.")

    def _storage(self, disk):
        return BridgedStorage(disk, 600) if self._is_bridged[disk] else SimulatedStorage(disk)

    async def _attempt(self, source, target):
        world, mover = self.world, Process(self.world.scheduler, "mover")

        async def move():
            with contextlib.suppress(ResourceUnusable, OSError):
                await move_store("a", self._storage(source), self._storage(target))

        moving = mover.spawn(move())
        await asyncio.sleep(world.spread(2, 100) * target.latency_s)
        if world.chance(0.5):
            world.random.choice((source, target)).next_write = world.random.choice(list(Fate))
            await asyncio.sleep(world.spread(2, 20) * target.latency_s)
        for disk in (source, target):
            disk.heal()
        if world.chance(0.3):
            await self._serve(source)
        if not moving.done():
            world.count("path: a move was cut short")
        mover.kill()
        for disk in (source, target):
            disk.on_kill(mover)

    async def _serve(self, disk):
        """As a participant that was started again, which deletes a key if it is let in."""
        storage = self._storage(disk)
        with contextlib.suppress(ResourceUnusable):
            stored, mark = take_mark(await storage.open(""))
            check_usable(mark, "a")
            deleted = dict.fromkeys(await storage.keys("", 1))
            await storage.write(Changes(stored.position + 1, stored.log, values=deleted))
            self._expected = disk.copy()
            self.world.count("path: a store served between two moves")


def _is_usable(disk):
    mark = take_mark(disk.data)[1]
    return disk.data.position and (mark is None or mark.stage == "arrived")


def _has_left(disk):
    mark = take_mark(disk.data)[1]
    return mark is not None and mark.stage == "left"
