"""The head: the one row that names the owner and holds the journal. Swapping it commits a write."""

import re
import secrets
from typing import Any

import msgspec

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.state._journaled.requests import Requests
from participant_sdk.state._journaled.rows import HEAD, Conflict, Item, Rows

# Of the head and of every other row. The head's first line gives it.
FORMAT = 1
_FIRST_LINE = re.compile(rb"txcoord state (\d{1,9})\n")
# Names an owner that writes so often that a newer process cannot swap the head.
_EVICTED = "evicted"


class Contents(msgspec.Struct, frozen=True):
    owner: str = ""
    # Counts the swaps.
    position: int = 0
    journal: bytes = b""
    # A journal that is too long for the head is in this many rows of its own.
    parts: int = 0

    def encode(self) -> bytes:
        return b"txcoord state %d\n" % FORMAT + msgspec.msgpack.encode(self)


class Head:
    def __init__(self, rows: Rows, requests: Requests) -> None:
        self._rows = rows
        self._requests = requests
        # Starts each `owner` that this object writes.
        self._holder = secrets.token_hex(8)
        self.contents = Contents()
        self._version: Any = None

    async def peek(self) -> Contents:
        return self._decode(await self._rows.get(HEAD))

    async def take(self) -> None:
        await self._requests.send(self._take)
        self._requests.was_cut_off = False

    async def _take(self) -> None:
        owner = f"{self._holder}/{secrets.token_hex(8)}"
        item = await self._rows.get(HEAD)
        if item is None and not self._requests.was_cut_off and not await self._rows.is_vacant():
            # Another process may have made the store since.
            item = await self._rows.get(HEAD)
            if item is None:
                raise self._foreign()
        found = self._decode(item)
        if self._requests.was_cut_off and not found.owner.startswith(self._holder):
            self._requests.was_cut_off = False
            raise self._deposed()
        taken = Contents(owner, found.position + 1, found.journal, found.parts)
        version = await self._rows.put(HEAD, taken.encode(), item and item.version)
        if version is None:
            if item is not None:
                notice = await self._rows.get(_EVICTED)
                await self._rows.put(_EVICTED, found.owner.encode(), notice and notice.version)
            raise Conflict
        self.contents, self._version = taken, version

    async def swap(self, journal: bytes = b"", parts: int = 0) -> None:
        contents = Contents(self.contents.owner, self.contents.position + 1, journal, parts)
        self._version = await self._requests.send(self._swap, contents.encode())
        self.contents = contents

    async def _swap(self, value: bytes) -> Any:
        version = await self._rows.put(HEAD, value, self._version)
        if version is not None:
            return version
        # An earlier try may have landed, though it reported an error.
        item = await self._rows.get(HEAD)
        if item is None or item.value != value:
            raise self._deposed()
        return item.version

    async def fence(self) -> Any:
        known, item = self.contents, await self._rows.get(HEAD)
        found = self._decode(item)
        # The position reveals a server that came back without writes that it had acknowledged.
        if item is None or found.owner != known.owner or found.position < known.position:
            raise self._deposed()
        return item.version

    async def refresh(self) -> None:
        """After writing other rows, which may give the head a new version."""
        self._version = await self._requests.send(self.fence)

    async def give_way(self) -> None:
        """Raises if a newer process is waiting for this one to stop writing."""
        notice = await self._rows.get(_EVICTED)
        if notice is not None and notice.value == self.contents.owner.encode():
            raise self._deposed()

    def _decode(self, item: Item | None) -> Contents:
        if item is None:
            return Contents()
        line = _FIRST_LINE.match(item.value)
        if line is None:
            raise self._foreign()
        if (found := int(line[1])) != FORMAT:
            raise ResourceUnusable(
                f"{self._requests.title} has format {found}, and this release reads format "
                f"{FORMAT}. Use a txcoord that knows format version {found}."
            )
        try:
            return msgspec.msgpack.decode(item.value[line.end() :], type=Contents)
        except msgspec.DecodeError:
            raise self.damaged(HEAD) from None

    def damaged(self, name: str) -> ResourceUnusable:
        return ResourceUnusable(
            f"{self._requests.title} is damaged: {name[:80]!r} is missing, or is not what txcoord "
            "wrote. Restore it from a backup, and let nothing else change or expire its data."
        )

    def _foreign(self) -> ResourceUnusable:
        return ResourceUnusable(
            f"{self._requests.title} cannot start: that place holds other data. Give it an empty "
            "one."
        )

    def _deposed(self) -> ResourceUnusable:
        return ResourceUnusable(
            f"{self._requests.title} no longer belongs to this process: another has opened it, or "
            "the server went back to an older copy. Run one process for each participant name."
        )
