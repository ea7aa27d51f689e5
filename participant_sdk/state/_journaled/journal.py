"""Makes a write of any number of rows atomic, by putting it in the head first.

The journal is the changes that may not have reached their rows. Readers lay it over the rows. It
is applied when it is full, and by each new owner, so a small write is one request. Only what is
in the journal is ever applied, so a new owner writes every row that an old one may be writing.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import msgspec

from participant_sdk.state._journaled.head import Contents, Head
from participant_sdk.state._journaled.requests import Requests
from participant_sdk.state._journaled.rows import PART_BYTES, Conflict, Rows, RowValues, split

_MAX_GROUP_BYTES = 1 << 20
_MAX_PAGE = 1000
_STAGED = "j."

_Changes = dict[str, bytes | None]
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Changes).decode


class JournaledRows:
    """One `write` at a time, with reads beside it. After a write fails, open it again."""

    max_journal_bytes = PART_BYTES

    def __init__(self, rows: Rows, requests: Requests) -> None:
        self._rows = rows
        self._send = requests.send
        self.head = Head(rows, requests)
        self._is_open = False
        self._journal: _Changes = {}
        # Rows that exist only in the journal. Deleting one leaves nothing to apply.
        self._unapplied: set[str] = set()
        # For each running read, by id(): the journal as it was, and all that was written since.
        self._views: dict[int, _Changes] = {}

    async def open(self) -> None:
        await self._send(self._connect)
        await self.head.take()
        self._is_open, self._journal = True, {}
        staged = dict(await self.scan(*span(_STAGED)))
        self._journal = self._journal_in(self.head.contents, staged)
        await self._apply()
        # Even if nothing is staged, so that a missing permission shows at the start.
        await self._unstage(staged or _staged_names(1))

    def _journal_in(self, contents: Contents, staged: RowValues) -> _Changes:
        try:
            parts = [staged[name] or b"" for name in _staged_names(contents.parts)]
            return _decode(contents.journal + b"".join(parts) or _encode({}))
        except (KeyError, msgspec.DecodeError):
            raise self.head.damaged("the journal") from None

    async def peek(self, names: Sequence[str]) -> dict[str, bytes]:
        """Reads without becoming the owner. If there is one, the rows may differ in age."""
        await self._send(self._connect)
        return await self._send(self._peek, names)

    async def _peek(self, names: Sequence[str]) -> dict[str, bytes]:
        contents = await self.head.peek()
        if not contents.owner:
            return {}
        rows = dict(await self._rows.read([*names, *_staged_names(contents.parts)]))
        if contents.parts and await self.head.peek() != contents:
            raise Conflict
        rows |= self._journal_in(contents, rows)
        return {name: value for name in names if (value := rows.get(name)) is not None}

    async def _connect(self) -> None:
        await self._rows.close()
        await self._rows.open()

    async def close(self) -> None:
        self._is_open = False
        await self._rows.close()

    async def write(self, changes: RowValues, created: Collection[str]) -> None:
        """`created` names rows of `changes` that are known not to exist yet."""
        self._check_open()
        journal = self._journal | dict(changes)
        dropped = {name for name in self._unapplied if journal[name] is None}
        for name in dropped:
            del journal[name]
        data = _encode(journal)
        if len(data) > self.max_journal_bytes:
            await self._apply()
            journal = dict(changes)
            data = _encode(journal)
        staged: _Changes = {}
        if len(data) > self.max_journal_bytes:
            parts = split(data)
            staged.update(zip(_staged_names(len(parts)), parts, strict=True))
            await self._write_rows(staged)
            await self.head.swap(parts=len(parts))
        else:
            await self.head.swap(data)
        self._unapplied -= dropped
        self._unapplied.update(name for name in created if name not in self._journal)
        self._journal = journal
        for view in self._views.values():
            view.update(changes)
        if staged:
            await self._apply()
            await self._unstage(staged)

    async def _apply(self) -> None:
        self._unapplied = set()
        await self._write_rows(self._journal)
        self._journal = {}

    async def _unstage(self, names: Collection[str]) -> None:
        await self.head.swap()
        await self._write_rows(dict.fromkeys(names))

    async def _write_rows(self, rows: RowValues) -> None:
        for group in _groups(rows, self._rows.group_size):
            await self._send(self._rows.write, group, self.head.contents.position, self.head.fence)
        if rows:
            await self.head.refresh()

    async def read(self, names: Sequence[str]) -> dict[str, bytes]:
        """Those that exist, as they all were at one moment."""
        found: _Changes = {}
        with self._view() as view:
            unknown = dict.fromkeys(name for name in names if name not in view)
            for group in _groups(unknown, self._rows.group_size):
                found.update(await self._send(self._rows.read, list(group)))
            found.update(view)
        await self._send(self.head.fence)
        return {name: value for name in names if (value := found.get(name)) is not None}

    async def scan(self, start: str, end: str, limit: int = 1 << 62) -> list[tuple[str, bytes]]:
        """The first rows from `start` to before `end`, as they all were at one moment."""
        found: _Changes = {}
        rows: list[tuple[str, bytes]] = []
        reached, size = start, limit
        with self._view() as view:
            while reached < end and len(rows) < limit:
                page = await self._send(self._rows.scan, reached, end, min(size, _MAX_PAGE))
                # Names are made of characters that come after this one.
                reached, size = max(page) + "!" if page else end, min(2 * size, _MAX_PAGE)
                found.update(page)
                if reached == end or len(found) + len(view) >= limit:
                    found.update(row for row in view.items() if start <= row[0] < reached)
                    rows = [(name, value) for name, value in found.items() if value is not None]
        await self._send(self.head.fence)
        return sorted(rows)[:limit]

    @contextlib.contextmanager
    def _view(self) -> Iterator[_Changes]:
        self._check_open()
        view = dict(self._journal)
        self._views[id(view)] = view
        try:
            yield view
        finally:
            del self._views[id(view)]

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("The state store is not open.")


def span(prefix: str) -> tuple[str, str]:
    """The start and the end of the names with a prefix like "v."."""
    return prefix, prefix.replace(".", "0")


def _staged_names(count: int) -> list[str]:
    return [f"{_STAGED}{number}" for number in range(count)]


def _groups(rows: RowValues, max_rows: int) -> Iterator[RowValues]:
    group: _Changes = {}
    size_bytes = 0
    for name, value in rows.items():
        group[name] = value
        size_bytes += len(value or b"")
        if len(group) == max_rows or size_bytes >= _MAX_GROUP_BYTES:
            yield group
            group, size_bytes = {}, 0
    if group:
        yield group
