"""The real KeyValueBridge on a simulated disk, where each single key is a write of its own.

The disk's StoreData still holds what a plain storage would, for the checks. It changes at the
moment when the head is swapped, and the bridge never reads it.
"""

import asyncio

from participant_sdk.state._journaled.rows import HEAD
from participant_sdk.state.bridge import KeyValueBridge
from tests.simulation.storage import SimulatedStorage
from tests.support.key_values import MemoryKeyValues


def small_bridge(store, max_journal_bytes):
    """A short journal makes small writes take the paths of large ones."""
    bridge = KeyValueBridge(store)
    bridge._rows.max_journal_bytes = max_journal_bytes
    return bridge


class _DiskKeyValues(MemoryKeyValues):
    def __init__(self, disk):
        # Kept in the data, so that a copy of the volume has it.
        super().__init__(vars(disk.data).setdefault("key_values", {}))
        self._disk = disk
        # The name of the step that swaps the head, and what follows from that.
        self.swap = ("", None)

    async def reading(self, action):
        return await self._disk.read(asyncio.get_running_loop(), "bridge: read", action)

    async def writing(self, key, action):
        step, on_swap = self.swap if key == HEAD else (f"bridge: row {key[0]}", None)

        def land():
            result = action()
            if result and on_swap:
                on_swap()
            if result and key.startswith("j."):
                self._disk.world.count("path: the bridge staged a journal")
            return result

        return await self._disk.write(asyncio.get_running_loop(), step, land)


class BridgedStorage(SimulatedStorage):
    def __init__(self, disk, max_journal_bytes):
        super().__init__(disk)
        self._store = _DiskKeyValues(disk)
        self._bridge = small_bridge(self._store, max_journal_bytes)
        self.read, self.keys, self.close = self._bridge.read, self._bridge.keys, self._bridge.close

    async def open(self, new_store_id):
        disk, process = self._disk, asyncio.get_running_loop()
        self._store.swap = ("store: open", lambda: disk.take_over(process))
        stored = await self._bridge.open(new_store_id)
        if disk.owning_process is process:
            data = disk.data
            data.store_id = data.store_id or stored.store_id
            if any(getattr(data, name) != value for name, value in vars(stored).items()):
                self._world.fail("the bridge is atomic", f"{disk} opens as {stored}, not {data}.")
            self._world.emit("store opened", disk, stored)
        return stored

    async def write(self, changes):
        self._changes = changes
        await super().write(changes)

    async def _use(self, operation, step, action):
        # Only the first swap commits the write.
        pending = [action]
        self._store.swap = (step, lambda: pending and pending.pop()(self._disk.data))
        await self._bridge.write(self._changes)
