"""The state storage seam on a simulated disk. A newer owner fences older ones.

Emits "store opened" (disk, stored), and "store writing" (disk, changes) just before they land.
"""

import asyncio
from dataclasses import dataclass, field

from participant_sdk import ResourceUnusable
from participant_sdk.resource import LogMark
from participant_sdk.state.storage import Stored
from tests.simulation.disk import Fenced


@dataclass
class StoreData:
    store_id: str = ""
    position: int = 0
    log: LogMark = field(default_factory=LogMark)
    branches: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)


class SimulatedStorage:
    def __init__(self, disk):
        self._disk = disk
        self._world = disk.world
        self._owner = None

    async def open(self, new_store_id):
        disk, process = self._disk, asyncio.get_running_loop()

        def take_over():
            owner, data = disk.take_over(process), disk.data
            data.store_id = data.store_id or new_store_id
            # A storage promises no order.
            branches = self._world.random.sample(list(data.branches.items()), len(data.branches))
            stored = Stored(data.store_id, data.position, data.log, dict(branches))
            self._world.note(disk, "is opened by {}: {}", process, stored)
            self._world.emit("store opened", disk, stored)
            return owner, stored

        self._owner, stored = await disk.write(process, "store: open", take_over)
        return stored

    async def write(self, changes):
        def apply(data):
            self._world.note(self._disk, "holds {}", changes)
            self._world.emit("store writing", self._disk, changes)
            data.position, data.log = changes.position, changes.log
            data.branches.update(changes.branches)
            for transaction_id in changes.ended:
                data.branches.pop(transaction_id, None)
            for key, value in changes.values.items():
                if value is None:
                    data.values.pop(key, None)
                else:
                    data.values[key] = value

        prepares = any(changes.branches.values())
        what = "prepare" if prepares else "commit" if changes.branches else "write"
        await self._use(self._disk.write, f"store: {what}", apply)

    async def read(self, keys):
        def look(data):
            return {key: data.values[key] for key in keys if key in data.values}

        return await self._use(self._disk.read, "store: read" if keys else "store: scan", look)

    async def keys(self, start, limit):
        def look(data):
            return sorted(key for key in data.values if key >= start)[:limit]

        return await self._use(self._disk.read, "store: list", look)

    async def close(self):
        self._owner = None

    async def _use(self, operation, step, action):
        disk, owner = self._disk, self._owner
        if owner is None:
            raise RuntimeError("The state store is not open.")

        def fenced():
            if disk.owner is not owner:
                raise Fenced
            return action(disk.data)

        try:
            return await operation(asyncio.get_running_loop(), step, fenced)
        except Fenced:
            self._world.count("path: an old participant was fenced")
            raise ResourceUnusable("Another process has opened the store.") from None
