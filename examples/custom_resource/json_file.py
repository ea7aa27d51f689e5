"""A custom resource: a small dictionary in one JSON file, with a lock for each key.

Each durable step replaces the whole file, so a commit and its evidence land together. That blocks
the event loop, which suits a few settings and would not suit a busy store.
"""

import asyncio
import contextlib
import copy
import fcntl
import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from participant_sdk import ResourceUnusable
from participant_sdk.resource import Host, Inventory, LogMark, Wait, Work

VERSION = 1


class JsonFile:
    shared = False

    def __init__(self, folder: str | Path) -> None:
        self._path = Path(folder) / "store.json"
        self._files = contextlib.ExitStack()
        self._stored: dict[str, Any] = {"position": 0}

    # What the application calls

    async def get(self, key: str) -> Any:
        async with self._host.work() as work:
            values = self._snapshots.get(work.transaction_id)
            if values is None:
                await self._lock(work, key)
                values = self._stored["values"] | self._writes.get(work.transaction_id, {})
            return copy.deepcopy(values.get(key))

    async def set(self, key: str, value: Any) -> None:
        async with self._host.work() as work:
            work.check_writable()
            await self._lock(work, key)
            self._writes.setdefault(work.transaction_id, {})[key] = json.loads(json.dumps(value))

    async def _lock(self, work: Work, key: str) -> None:
        if not isinstance(key, str):
            raise TypeError(f"A key is text, not {key!r}.")
        owner = work.transaction_id
        while (holder := self._holders.setdefault(key, owner)) != owner:
            # Reporting its waits is all that a resource does to have deadlocks broken.
            self._waits.append(wait := Wait(owner, [holder], key))
            self._host.report_waits(self._waits)
            try:
                await self._released.wait()
            finally:
                self._waits.remove(wait)
                self._host.report_waits(self._waits)
            work.check()

    def _release(self, transaction_id: str) -> None:
        self._writes.pop(transaction_id, None)
        self._snapshots.pop(transaction_id, None)
        self._holders = {
            k: holder for k, holder in self._holders.items() if holder != transaction_id
        }
        self._released.set()
        self._released = asyncio.Event()

    # The Resource protocol

    @property
    def position(self) -> int:
        return int(self._stored["position"])

    async def open(self, host: Host) -> None:
        self._host = host
        self._writes: dict[str, dict[str, Any]] = {}
        self._snapshots: dict[str, dict[str, Any]] = {}
        self._holders: dict[str, str] = {}
        self._waits: list[Wait] = []
        self._released = asyncio.Event()
        self._own_folder()
        self._stored = self._load()
        self._is_sound = True
        for transaction_id, branch in self._stored["prepared"].items():
            self._holders |= dict.fromkeys(branch["locks"], transaction_id)
        # What a failed write left behind may be readable and yet not on the disk.
        with self._changing():
            pass

    async def scan(self) -> Inventory:
        self._check_sound()
        stored = self._stored
        prepared, applied = list(stored["prepared"]), list(stored["applied"])
        return Inventory(stored["store_id"], LogMark(*stored["log"]), prepared, applied)

    async def bind(self, log: LogMark) -> None:
        with self._changing() as stored:
            stored["log"] = log

    async def prepare(self, transaction_id: str) -> bool:
        if transaction_id not in self._writes:
            return False
        locks = [key for key, holder in self._holders.items() if holder == transaction_id]
        with self._changing() as stored:
            stored["prepared"][transaction_id] = {
                "writes": self._writes[transaction_id],
                "locks": locks,
            }
        return True

    async def commit(self, transaction_ids: Sequence[str]) -> Mapping[str, bool]:
        with self._changing() as stored:
            for transaction_id in transaction_ids:
                if branch := stored["prepared"].pop(transaction_id, None):
                    stored["values"] |= branch["writes"]
                    stored["applied"].append(transaction_id)
        for transaction_id in transaction_ids:
            self._release(transaction_id)
        return {t: t in stored["applied"] for t in transaction_ids}

    async def rollback(self, transaction_id: str) -> None:
        if transaction_id in self._stored["prepared"]:
            with self._changing() as stored:
                del stored["prepared"][transaction_id]
        self._release(transaction_id)

    async def forget(self, transaction_ids: Sequence[str]) -> None:
        with self._changing() as stored:
            stored["applied"] = [t for t in stored["applied"] if t not in transaction_ids]

    async def close(self) -> None:
        self._is_sound = False
        self._files.close()

    # The Snapshots protocol, which is optional

    async def open_snapshot(self, work: Work) -> None:
        pass

    async def take_snapshot(self, transaction_id: str) -> None:
        # Each change makes a new copy, so this one stays as it is.
        self._snapshots[transaction_id] = self._stored["values"]

    # The file

    def _own_folder(self) -> None:
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder = self._open_folder(self._path.parent)
        # The folder's own entry must be durable too.
        os.fsync(self._open_folder(self._path.parent / ".."))
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ResourceUnusable(f"{self._path} is in use. Stop its other owner.") from None

    def _open_folder(self, folder: Path) -> int:
        descriptor = os.open(folder, os.O_RDONLY)
        self._files.callback(os.close, descriptor)
        return descriptor

    def _load(self) -> dict[str, Any]:
        if not self._path.exists():
            identity = {"version": VERSION, "store_id": secrets.token_hex(8), "log": LogMark()}
            return identity | {"position": 0, "values": {}, "prepared": {}, "applied": []}
        with contextlib.suppress(ValueError, KeyError, TypeError):
            stored: dict[str, Any] = json.loads(self._path.read_bytes())
            if stored["version"] == VERSION:
                return stored
        raise ResourceUnusable(f"{self._path} is not a store of format {VERSION}. Restore it.")

    def _check_sound(self) -> None:
        if not self._is_sound:
            raise OSError(f"{self._path} must be opened again.")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, Any]]:
        """Gives a copy to change, which counts only once it is on the disk."""
        self._check_sound()
        stored = copy.deepcopy(self._stored)
        stored["position"] += 1
        if self._host.log.log_id:
            stored["log"] = self._host.log
        yield stored
        draft = self._path.with_suffix(".new")
        try:
            with draft.open("w") as file:
                json.dump(stored, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
            os.fsync(self._folder)
        except OSError as error:
            # The write may have landed. Only reading the file again can tell.
            self._is_sound = False
            self._host.restart(error)
            raise
        self._stored = stored
