"""The decision log in one SQLite file."""

import contextlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import aiosqlite
import msgspec

from coordinator.core import (
    MIN_RESERVE_BYTES,
    Decision,
    Entry,
    EpochRecord,
    Findings,
    Heuristic,
    Listing,
    LogWrite,
    Recovered,
    Registration,
    Space,
)
from coordinator.log import LogFull, LogUnusable
from coordinator.log.packing import MAX_PACKED_BYTES
from coordinator.log.sqlite_packing import SHORT_RECORD, WHOLE_RECORD, pack, unpack
from coordinator.log.sqlite_space import PAGES, Pages, room_beside
from txcoord.storage.sqlite import SqliteFile, SqliteFormat, to_json
from txcoord.storage.sqlite_copy import is_being_copied
from txcoord.wire import ids

FILE_NAME = "log.sqlite"
_VERSION_1 = """
    -- The last two are set once the log has moved to PostgreSQL, and must never serve from here.
    create table meta (
        log_id text not null, elapsed_ms integer not null, move_id text, moved_to text
    );
    create table epochs (
        number integer primary key,
        epoch_id text not null unique,
        position integer not null default 0,
        whole integer not null default 1,
        watermark_ms integer not null default 0
    );
    -- `record` is the Decision as written. Only the column's `expires_ms` is current.
    create table decisions (
        transaction_id text primary key,
        operation_id text,
        expires_ms integer,
        record text not null
    );
    create unique index by_operation on decisions (operation_id) where operation_id is not null;
    create index by_expiry on decisions (expires_ms);
    create table participants (name text primary key, record text not null);
    create table heuristics (transaction_id text not null, record text primary key);
    create table entries (
        key text primary key,
        kind text not null,
        expires_ms integer,
        alias text,
        body text not null
    );
    create unique index entries_by_alias on entries (alias) where alias is not null;
    create index entries_by_kind on entries (kind, key);
    create index entries_by_expiry on entries (expires_ms);
"""
# Sagas are stored in a new way, and there are enqueued calls, which an older daemon would overlook.
# Decisions and bodies may be packed.
_VERSION_2 = ""
FORMAT = SqliteFormat(
    (_VERSION_1, _VERSION_2), "decision log", application_id=0x7478636C, can_shrink=True
)

# A trigger runs many statements as one. These are temporary, and so no part of the format.
_PROCEDURES = f"""
create temp view do_open (epoch_id, log_id, restored) as select 0, 0, 0;
create temp trigger on_open instead of insert on do_open begin
    insert into meta select new.log_id, 0, null, null where not exists (select 1 from meta);
    update epochs set whole = 0 where new.restored and number = (select max(number) from epochs);
    insert into epochs (epoch_id) values (new.epoch_id);
end;

create temp view do_confirm (transaction_id, expires_ms) as select 0, 0;
create temp trigger on_confirm instead of insert on do_confirm begin
    update decisions set expires_ms = new.expires_ms where transaction_id = new.transaction_id;
end;

create temp view do_write (
    epoch_id, position, elapsed_ms, decisions, confirmed, participants, heuristics, cleared,
    incomplete, pruned_epochs, entries, packed, bodies
) as select 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0;
create temp trigger on_write instead of insert on do_write begin
    update meta set elapsed_ms = new.elapsed_ms;
    update epochs set position = new.position where epoch_id = new.epoch_id;
    insert into decisions
        select json_extract(value, '$[0]'), json_extract(value, '$[3]'),
            json_extract(value, '$[5]'), {SHORT_RECORD}
        from json_each(new.decisions);
    insert into do_confirm select key, value from json_each(new.confirmed);
    replace into participants
        select json_extract(value, '$[0]'), value from json_each(new.participants);
    replace into heuristics
        select json_extract(value, '$[0]'), value from json_each(new.heuristics);
    delete from heuristics where transaction_id in (select value from json_each(new.cleared));
    update epochs set whole = 0 where epoch_id in (select value from json_each(new.incomplete));
    delete from epochs where epoch_id in (select value from json_each(new.pruned_epochs));
    insert into entries (key, kind, body, expires_ms, alias)
        select json_extract(value, '$[0]'), json_extract(value, '$[1]'),
            json_extract(value, '$[2]'), json_extract(value, '$[3]'), json_extract(value, '$[4]')
        from json_each(new.entries) where true
        on conflict (key) do update set kind = excluded.kind, body = excluded.body,
            expires_ms = excluded.expires_ms, alias = excluded.alias;
    -- A row that shrank in its place would leave a hole in its page.
    delete from entries
        where key in (select json_extract(value, '$[0]') from json_each(new.packed));
    insert into entries (key, kind, expires_ms, alias, body)
        select json_extract(value, '$[0]'), json_extract(value, '$[1]'),
            json_extract(value, '$[2]'), json_extract(value, '$[3]'),
            substr(new.bodies, json_extract(value, '$[4]'), json_extract(value, '$[5]'))
        from json_each(new.packed);
end;

create temp view do_prune (transaction_ids, watermarks, keys) as select 0, 0, 0;
create temp trigger on_prune instead of insert on do_prune begin
    delete from decisions
        where transaction_id in (select value from json_each(new.transaction_ids));
    update epochs set watermark_ms = max(
        watermark_ms, (select value from json_each(new.watermarks) where key = epoch_id)
    ) where epoch_id in (select key from json_each(new.watermarks));
    delete from entries where key in (select value from json_each(new.keys));
end;
"""

_RECORDS = "'[' || coalesce(group_concat(record), '') || ']'"
_DECISIONS = f"'[' || coalesce(group_concat({WHOLE_RECORD}), '') || ']'"
_RECOVER = f"""
select log_id, elapsed_ms,
    (select {_DECISIONS} from decisions where expires_ms is null),
    (select {_RECORDS} from participants),
    (select {_RECORDS} from heuristics)
from meta
"""
_FIND = f"""
select
    (select {_DECISIONS} from decisions where transaction_id in (select value from json_each(?))),
    (select {_DECISIONS} from decisions where operation_id in (select value from json_each(?))),
    (select json_group_object(epoch_id, watermark_ms) from epochs
        where epoch_id in (select value from json_each(?)))
"""
_ENTRY = "key, kind, body, expires_ms, alias"
_FIND_ENTRIES = f"""
select {_ENTRY} from entries where rowid in (
    select rowid from entries where key in (select value from json_each(?1))
    union all
    select rowid from entries where alias in (select value from json_each(?1))
)
"""
_BODIES = f"total(case typeof(body) when 'blob' then {MAX_PACKED_BYTES} else length(body) end)"
_WEIGH = f"""
select (select total(length(record)) from decisions
        where transaction_id in (select value from json_each(?1)))
    + (select total(length(record)) from decisions
        where operation_id in (select value from json_each(?2)))
    + (select {_BODIES} from entries where key in (select value from json_each(?3)))
    + (select {_BODIES} from entries where alias in (select value from json_each(?3)))
"""
_LIST_ENTRIES = """
select key, kind, '', expires_ms, alias from entries
where kind = ? and key < ? order by key desc limit ?
"""
_EXPIRED = """
select
    (select json_group_array(transaction_id) from
        (select transaction_id from decisions where expires_ms <= ?1 order by expires_ms limit ?2)),
    (select json_group_array(key) from
        (select key from entries where expires_ms <= ?1 order by expires_ms limit ?2))
"""

_decisions = msgspec.json.Decoder(list[Decision]).decode


class SqliteLog(SqliteFile):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / FILE_NAME, FORMAT, LogUnusable)
        self._epoch_id = ""

    def __str__(self) -> str:
        return str(self.path)

    @property
    def connection(self) -> aiosqlite.Connection | None:
        """For backups, which no other connection could make."""
        return self._database

    async def open(self, epoch_id: str, new_log_id: str, *, restored: bool = False) -> Recovered:
        await self._connect(_PROCEDURES)
        for (moved_to,) in await self._run("select moved_to from meta where move_id is not null"):
            raise LogUnusable(
                f"The decision log {self} has moved to {moved_to}. Serve from there, with --log."
            )
        self._epoch_id = epoch_id
        await self.measure()
        await self._run("insert into do_open values (?, ?, ?)", epoch_id, new_log_id, restored)
        [(log_id, elapsed_ms, unconfirmed, registrations, heuristics)] = await self._run(_RECOVER)
        epochs = await self._run("select epoch_id, position, whole from epochs order by number")
        entries = await self._run(f"select {_ENTRY} from entries where expires_ms is null")
        return Recovered(
            log_id,
            elapsed_ms,
            [EpochRecord(epoch, position, bool(whole)) for epoch, position, whole in epochs],
            _decisions(unconfirmed),
            msgspec.json.decode(registrations, type=list[Registration]),
            msgspec.json.decode(heuristics, type=list[Heuristic]),
            [Entry(*row) for row in sorted(entries)],
        )

    async def write(self, write: LogWrite) -> None:
        plain, packed, bodies = pack(write.entries.values())
        # The exclusive lock is the fence: no newer epoch can exist while this connection does.
        await self._run(
            "insert into do_write values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            self._epoch_id,
            write.position,
            write.elapsed_ms,
            to_json(write.decisions),
            to_json(dict(write.confirmed)),
            to_json(write.registrations),
            to_json(write.heuristics),
            to_json(write.cleared_heuristics),
            to_json(write.incomplete_epochs),
            to_json(write.pruned_epochs),
            to_json(plain),
            to_json(packed),
            bodies,
        )

    async def find(self, transaction_ids: Sequence[str], operation_ids: Sequence[str]) -> Findings:
        epoch_ids = {ids.epoch_of(transaction_id) for transaction_id in transaction_ids}
        [(by_transaction, by_operation, watermarks)] = await self._run(
            _FIND, to_json(transaction_ids), to_json(operation_ids), to_json(epoch_ids)
        )
        return Findings(
            {d.transaction_id: d for d in _decisions(by_transaction)},
            {d.operation_id or "": d for d in _decisions(by_operation)},
            msgspec.json.decode(watermarks),
        )

    async def find_entries(self, names: Sequence[str]) -> list[Entry]:
        return list(map(unpack, await self._run(_FIND_ENTRIES, to_json(names))))

    async def weigh(
        self, transaction_ids: Sequence[str], operation_ids: Sequence[str], names: Sequence[str]
    ) -> int:
        [(size,)] = await self._run(_WEIGH, *map(to_json, (transaction_ids, operation_ids, names)))
        return int(size)

    async def list_entries(self, listing: Listing) -> list[Entry]:
        return [Entry(*row) for row in await self._run(_LIST_ENTRIES, *listing)]

    async def prune(self, elapsed_ms: int, limit: int) -> int:
        [(expired_json, keys_json)] = await self._run(_EXPIRED, elapsed_ms, limit)
        expired = sorted(msgspec.json.decode(expired_json, type=list[str]))
        keys = msgspec.json.decode(keys_json, type=list[str])[: limit - len(expired)]
        if expired or keys:
            watermarks = {ids.epoch_of(t): ids.stamp_of(t) + 1 for t in expired}
            await self._run(
                "insert into do_prune values (?, ?, ?)",
                expired_json,
                to_json(watermarks),
                to_json(keys),
            )
        return len(expired) + len(keys)

    async def shrink(self) -> bool:
        step = (await self._pages()).shrinking(self.path)
        # A step ends with a checkpoint, which would tear a backup.
        if not step or self._database is None or is_being_copied(self._database):
            return False
        await self._database.executescript(step)
        return True

    async def measure(self) -> Space:
        pages = await self._pages()
        await self._run(pages.erasing(self.path))
        return pages.space(self.path)

    async def _pages(self) -> Pages:
        [row] = await self._run(PAGES)
        return Pages(*row)

    def _explain(self, error: sqlite3.Error) -> Exception:
        """SQLite often reports a full disk as a mere I/O error."""
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        with contextlib.suppress(OSError):
            if code == sqlite3.SQLITE_FULL or (
                code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
                and room_beside(self.path) < MIN_RESERVE_BYTES
            ):
                return LogFull(
                    f"The log's disk is full. Make {MIN_RESERVE_BYTES >> 20} MiB of room on it, "
                    "and leave the log's own files alone. The log then prunes by itself."
                )
        return super()._explain(error)
