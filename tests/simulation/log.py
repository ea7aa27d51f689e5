"""The decision log seam on a simulated disk. A newer epoch fences older ones.

Emits "log opened" (disk, recovered), "log written" (disk, write), "log pruned" (disk, decision),
and "log refused" (disk, name) for a write that breaks a unique index.
"""

import asyncio
import copy
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from coordinator.core import EpochRecord, Findings, Recovered, Space
from coordinator.log import LogUnusable
from tests.simulation.disk import Fenced
from txcoord.wire import ids


@dataclass
class LogData:
    log_id: str = ""
    elapsed_ms: int = 0
    epochs: dict = field(default_factory=dict)
    watermarks_ms: dict = field(default_factory=dict)
    decisions: dict = field(default_factory=dict)
    registrations: dict = field(default_factory=dict)
    heuristics: dict = field(default_factory=dict)
    entries: dict = field(default_factory=dict)
    # They stay in `epochs` for the checks, and the coordinator is not shown them.
    pruned_epochs: set = field(default_factory=set)
    kept_epochs: int = Recovered.kept_epochs
    space: Space = field(default_factory=Space)

    def raise_watermark(self, epoch_id, watermark_ms):
        self.watermarks_ms[epoch_id] = max(self.watermarks_ms.get(epoch_id, 0), watermark_ms)


class SimulatedLog:
    def __init__(self, disk):
        self._disk = disk
        self._world = disk.world
        self._owner = None
        self._epoch_id = ""

    async def open(self, epoch_id, new_log_id, *, restored=False):
        return await self._open(epoch_id, new_log_id, restored, lambda: None)

    async def _open(self, epoch_id, new_log_id, restored, precondition):
        disk, process = self._disk, asyncio.get_running_loop()

        def begin_epoch():
            precondition()
            owner, data = disk.take_over(process), disk.data
            data.log_id = data.log_id or new_log_id
            if restored and data.epochs:
                next(reversed(data.epochs.values())).whole = False
            data.epochs[epoch_id] = EpochRecord(epoch_id)
            recovered = Recovered(
                data.log_id,
                data.elapsed_ms,
                _copies(e for e in data.epochs.values() if e.epoch_id not in data.pruned_epochs),
                _copies(d for d in data.decisions.values() if d.expires_ms is None),
                _copies(data.registrations.values()),
                list(data.heuristics),
                [e for _, e in sorted(data.entries.items()) if e.expires_ms is None],
                kept_epochs=data.kept_epochs,
            )
            # A log promises no order.
            self._world.random.shuffle(recovered.unconfirmed)
            self._world.note(disk, "begins epoch {} for {}", epoch_id, process)
            self._world.emit("log opened", disk, recovered)
            return owner, recovered

        self._owner, recovered = await disk.write(process, "log: open", begin_epoch)
        self._epoch_id = epoch_id
        return recovered

    async def write(self, write):
        epoch_id = self._epoch_id

        def apply(data):
            self._check_unique(data, write)
            data.elapsed_ms = write.elapsed_ms
            data.epochs[epoch_id].position = write.position
            for decision in write.decisions:
                data.decisions[decision.transaction_id] = copy.copy(decision)
            for transaction_id, expires_ms in write.confirmed:
                if transaction_id in data.decisions:
                    data.decisions[transaction_id].expires_ms = expires_ms
            data.registrations.update((r.name, copy.copy(r)) for r in write.registrations)
            data.heuristics.update(dict.fromkeys(write.heuristics))
            for heuristic in list(data.heuristics):
                if heuristic.transaction_id in write.cleared_heuristics:
                    del data.heuristics[heuristic]
            for incomplete in write.incomplete_epochs:
                data.epochs[incomplete].whole = False
            data.pruned_epochs.update(write.pruned_epochs)
            data.entries.update(write.entries)
            self._world.note(self._disk, "holds {}", _Brief(write))
            self._world.emit("log written", self._disk, write)

        what = "decision" if write.decisions else "confirmation" if write.confirmed else "write"
        await self._change(f"log: {what}", apply)

    def _check_unique(self, data, write):
        decisions = [*data.decisions.values(), *write.decisions] if write.decisions else ()
        entries = (data.entries | write.entries).values() if write.entries else ()
        for names in (
            [decision.transaction_id for decision in decisions],
            [decision.operation_id for decision in decisions if decision.operation_id],
            [entry.alias for entry in entries if entry.alias],
        ):
            if len(set(names)) < len(names):
                [(name, _)] = Counter(names).most_common(1)
                self._world.emit("log refused", self._disk, name)
                raise OSError(f"{name} is already in the log")

    async def find(self, transaction_ids, operation_ids):
        def look():
            data = self._disk.data
            found = data.decisions
            wanted = found.values() if operation_ids else ()
            return Findings(
                {t: copy.copy(found[t]) for t in transaction_ids if t in found},
                {d.operation_id: copy.copy(d) for d in wanted if d.operation_id in operation_ids},
                {
                    epoch_id: data.watermarks_ms.get(epoch_id, 0)
                    for epoch_id in map(ids.epoch_of, transaction_ids)
                },
            )

        return await self._read("log: find", look)

    async def find_entries(self, names):
        def look():
            return [
                e for e in self._disk.data.entries.values() if e.key in names or e.alias in names
            ]

        return await self._read("log: find entries", look)

    async def weigh(self, transaction_ids, operation_ids, names):
        def look():
            data = self._disk.data
            found = [e.body for e in data.entries.values() if e.key in names or e.alias in names]
            for d in data.decisions.values():
                if d.transaction_id in transaction_ids or d.operation_id in operation_ids:
                    found.append(str(d))
            return sum(map(len, found))

        return await self._read("log: weigh", look)

    async def shrink(self):
        return False

    async def measure(self):
        return self._disk.data.space

    async def list_entries(self, listing):
        def look():
            entries = sorted(self._disk.data.entries.items(), reverse=True)
            found = [e for key, e in entries if e.kind == listing.kind and key < listing.before_key]
            return [replace(entry, body="") for entry in found[: listing.limit]]

        return await self._read("log: list entries", look)

    async def prune(self, elapsed_ms, limit):
        def expired(table, limit):
            found = [r for r in table.values() if r.expires_ms is not None]
            found = [record for record in found if record.expires_ms <= elapsed_ms]
            return sorted(found, key=lambda record: record.expires_ms)[:limit]

        def look():
            decisions = expired(self._disk.data.decisions, limit)
            return decisions, expired(self._disk.data.entries, limit - len(decisions))

        def delete(data):
            for entry in entries:
                del data.entries[entry.key]
            for decision in decisions:
                transaction_id = decision.transaction_id
                del data.decisions[transaction_id]
                data.raise_watermark(ids.epoch_of(transaction_id), ids.stamp_of(transaction_id) + 1)
                self._world.note(self._disk, "prunes {}", transaction_id)
                self._world.emit("log pruned", self._disk, decision)

        decisions, entries = await self._read("log: look for expired", look)
        if decisions or entries:
            await self._change("log: prune", delete)
        return len(decisions) + len(entries)

    async def close(self):
        self._owner = None

    def _opened(self):
        if self._owner is None:
            raise RuntimeError("The log is not open.")
        return self._owner

    async def _read(self, step, action):
        self._opened()
        return await self._disk.read(asyncio.get_running_loop(), step, action)

    async def _change(self, step, change):
        disk, owner = self._disk, self._opened()

        def fenced():
            if disk.owner is not owner:
                raise Fenced
            change(disk.data)

        try:
            await disk.write(asyncio.get_running_loop(), step, fenced)
        except Fenced:
            raise self._deposed(step) from None

    def _deposed(self, step):
        self._world.count("path: an old coordinator was fenced")
        return LogUnusable("Another coordinator has opened the log.")


def _copies(records):
    return [copy.copy(record) for record in records]


class _Brief:
    def __init__(self, write):
        self._write = write

    def __str__(self):
        return " ".join(f"{name}={value}" for name, value in vars(self._write).items() if value)
