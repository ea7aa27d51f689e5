"""The StateStorage on journaled rows: which row holds what.

meta             the store's id, its position and its log mark
v.NAME, b.NAME   a value, and a branch's record
p.HASH.N         part N of a text that is too long for its row
l.ROW            how many parts that row has. Loaded at start, so that a write need not read
"""

from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

import msgspec

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.resource import LogMark
from participant_sdk.state._journaled import names
from participant_sdk.state._journaled.journal import JournaledRows, span
from participant_sdk.state._journaled.requests import Requests, Unreachable
from participant_sdk.state._journaled.rows import PART_BYTES, Rows, split
from participant_sdk.state.storage import Changes, Stored

T = TypeVar("T")

_META, _VALUE, _BRANCH, _LONG = "meta", "v.", "b.", "l."
_encode = msgspec.msgpack.Encoder().encode


class _Meta(msgspec.Struct, array_like=True):
    store_id: str
    position: int
    log: LogMark


class _Row(msgspec.Struct, array_like=True):
    # None is a branch that was applied.
    text: bytes | None
    parts: int = 0
    # Only if the row's name is cut.
    key: str = ""


class JournaledStorage:
    def __init__(self, rows: Rows, title: str) -> None:
        self._requests = Requests(title)
        self._rows = JournaledRows(rows, self._requests)
        self._store_id = ""
        self._branch_rows: set[str] = set()
        self._part_counts: dict[str, int] = {}

    async def open(self, new_store_id: str) -> Stored:
        return await self._start(self._open(new_store_id))

    async def peek(self, transaction_id: str) -> Stored:
        return await self._start(self._peek(transaction_id))

    async def _start(self, attempt: Awaitable[Stored]) -> Stored:
        is_resuming = self._requests.was_cut_off
        try:
            return await attempt
        except Unreachable as error:
            # A running participant tries again for as long as it takes.
            if is_resuming:
                raise
            self._requests.was_cut_off = False
            raise ResourceUnusable(str(error)) from None

    async def _peek(self, transaction_id: str) -> Stored:
        name = _BRANCH + names.name_of(transaction_id)
        rows = await self._rows.peek([_META, name])
        if _META not in rows:
            return Stored("", 0, LogMark(), {})
        meta = self._decode(_META, rows[_META], _Meta)
        if name in rows and (count := self._decode(name, rows[name], _Row).parts):
            rows |= await self._rows.peek(_part_names(name, count))
        branches = {transaction_id: self._text(name, rows)} if name in rows else {}
        return Stored(meta.store_id, meta.position, meta.log, branches)

    async def _open(self, new_store_id: str) -> Stored:
        await self._rows.open()
        if found := await self._rows.read([_META]):
            meta = self._decode(_META, found[_META], _Meta)
        else:
            meta = _Meta(new_store_id, 0, LogMark())
            await self._rows.write({_META: _encode(meta)}, ())
        self._store_id = meta.store_id
        self._part_counts = {
            name.removeprefix(_LONG): self._decode(name, count, int)
            for name, count in await self._rows.scan(*span(_LONG))
        }
        rows = dict(await self._rows.scan(*span(_BRANCH)))
        self._branch_rows = set(rows)
        if parts := self._parts_of(list(rows)):
            rows |= await self._rows.read(parts)
        branches = {
            self._key(name, rows[name]): self._text(name, rows)
            for name in sorted(self._branch_rows)
        }
        return Stored(meta.store_id, meta.position, meta.log, branches)

    async def write(self, changes: Changes) -> None:
        rows: dict[str, bytes | None] = {
            _META: _encode(_Meta(self._store_id, changes.position, changes.log))
        }
        created = []
        ended = dict.fromkeys(changes.ended)
        for transaction_id, record in changes.branches.items():
            if transaction_id not in ended:
                name = self._set(rows, _BRANCH, transaction_id, record)
                if name not in self._branch_rows:
                    self._branch_rows.add(name)
                    created.append(name)
        for transaction_id in ended:
            if (name := _BRANCH + names.name_of(transaction_id)) in self._branch_rows:
                self._branch_rows.remove(name)
                self._delete(rows, name)
        for key, value in changes.values.items():
            if value is None:
                self._delete(rows, _VALUE + names.name_of(key))
            else:
                self._set(rows, _VALUE, key, value)
        await self._rows.write(rows, created)

    def _delete(self, rows: dict[str, bytes | None], name: str) -> None:
        rows[name] = None
        if count := self._part_counts.pop(name, 0):
            rows.update(dict.fromkeys([_LONG + name, *_part_names(name, count)]))

    def _set(self, rows: dict[str, bytes | None], kind: str, key: str, text: str | None) -> str:
        bare = names.name_of(key)
        name = kind + bare
        self._delete(rows, name)
        row = _Row(None if text is None else text.encode(), key=key if names.is_cut(bare) else "")
        if row.text is not None and len(row.text) > PART_BYTES:
            parts = split(row.text)
            rows.update(zip(_part_names(name, len(parts)), parts, strict=True))
            rows[_LONG + name] = _encode(len(parts))
            row.text, row.parts = b"", len(parts)
            self._part_counts[name] = len(parts)
        rows[name] = _encode(row)
        return name

    async def read(self, keys: Sequence[str]) -> Mapping[str, str]:
        wanted = {_VALUE + names.name_of(key): key for key in keys}
        parts: dict[str, None] = {}
        while True:
            rows = await self._rows.read([*wanted, *parts])
            found = [name for name in wanted if name in rows]
            needed = dict.fromkeys(
                part
                for name in found
                for part in _part_names(name, self._decode(name, rows[name], _Row).parts)
            )
            # A row and its parts must come from one read, or a write could come between them.
            if needed.keys() <= parts.keys():
                break
            parts |= needed
        if not keys:
            await self._requests.send(self._rows.head.give_way)
        return {wanted[name]: self._text(name, rows) or "" for name in found}

    async def keys(self, start: str, limit: int) -> Sequence[str]:
        first, size = _VALUE + names.sorted_part(names.name_of(start)), limit
        while True:
            rows = await self._rows.scan(first, span(_VALUE)[1], size)
            is_all = len(rows) < size
            if not is_all and rows and names.is_cut(last := rows[-1][0].removeprefix(_VALUE)):
                # Cut names that begin alike are in no order, so it takes all of them or none.
                rows = [row for row in rows if row[0] <= _VALUE + names.sorted_part(last)]
            keys = sorted(key for row in rows if (key := self._key(*row)) >= start)
            if is_all or len(keys) >= limit:
                return keys[:limit]
            size *= 4

    async def close(self) -> None:
        await self._rows.close()

    def _parts_of(self, rows: Sequence[str]) -> list[str]:
        return [part for row in rows for part in _part_names(row, self._part_counts.get(row, 0))]

    def _key(self, name: str, data: bytes) -> str:
        return self._decode(name, data, _Row).key or names.key_of(name.partition(".")[2])

    def _text(self, name: str, rows: Mapping[str, bytes]) -> str | None:
        row = self._decode(name, rows[name], _Row)
        if row.text is None:
            return None
        try:
            parts = [rows[part] for part in _part_names(name, row.parts)]
            return b"".join([row.text, *parts]).decode()
        except (KeyError, UnicodeDecodeError):
            raise self._rows.head.damaged(name) from None

    def _decode(self, name: str, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(data, type=kind)
        except msgspec.DecodeError:
            raise self._rows.head.damaged(name) from None


def _part_names(name: str, count: int) -> list[str]:
    return [f"p.{names.digest(name)}.{number}" for number in range(count)]
