"""State storage in one SQLite file."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.resource import LogMark
from participant_sdk.state.storage import Changes, Stored
from txcoord.storage.sqlite import SqliteFile, SqliteFormat, to_json
from txcoord.storage.sqlite_copy import CopyFailed, copy_live, new_file

FILE_NAME = "state.sqlite"
_VERSION_1 = """
    create table meta (
        store_id text not null,
        position integer not null default 0,
        log_id text not null default '',
        log_epoch_id text not null default '',
        log_position integer not null default 0,
        openings integer not null default 0
    );
    -- The key is "<state>/<key>", and the value is JSON.
    create table entries (key text primary key, value text not null) without rowid;
    -- A null record is the evidence that the branch was applied.
    create table branches (transaction_id text primary key, record text) without rowid;
"""
FORMAT = SqliteFormat((_VERSION_1,), "state store", application_id=0x74786373)

# A trigger runs many statements as one. It is temporary, and so no part of the format.
_PROCEDURES = """
create temp view do_write (
    position, log_id, log_epoch_id, log_position, branches, ended, entries, deleted
) as select 0, 0, 0, 0, 0, 0, 0, 0;
create temp trigger on_write instead of insert on do_write begin
    update meta set position = new.position, log_id = new.log_id,
        log_epoch_id = new.log_epoch_id, log_position = new.log_position;
    replace into branches select key, value from json_each(new.branches);
    delete from branches where transaction_id in (select value from json_each(new.ended));
    replace into entries select key, value from json_each(new.entries) where value is not null;
    delete from entries where key in (select value from json_each(new.deleted));
end;
"""
_READ = """
select json_group_object(key, value) from entries where key in (select value from json_each(?))
"""


class SqliteStorage(SqliteFile):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / FILE_NAME, FORMAT, ResourceUnusable)

    async def open(self, new_store_id: str) -> Stored:
        await self._connect(_PROCEDURES)
        await self._run(
            "insert into meta (store_id) select ? where not exists (select 1 from meta)",
            new_store_id,
        )
        # A write that failed may be readable yet not synced. This one syncs it.
        await self._run("update meta set openings = openings + 1")
        [(store_id, position, *log)] = await self._run(
            "select store_id, position, log_id, log_epoch_id, log_position from meta"
        )
        branches = dict(await self._run("select transaction_id, record from branches"))
        return Stored(store_id, position, LogMark(*log), branches)

    async def write(self, changes: Changes) -> None:
        await self._run(
            "insert into do_write values (?, ?, ?, ?, ?, ?, ?, ?)",
            changes.position,
            *changes.log,
            to_json(changes.branches),
            to_json(changes.ended),
            to_json(changes.values),
            to_json([key for key, value in changes.values.items() if value is None]),
        )

    async def read(self, keys: Sequence[str]) -> Mapping[str, str]:
        [(values,)] = await self._run(_READ, to_json(keys))
        return msgspec.json.decode(values, type=dict[str, str])

    async def keys(self, start: str, limit: int) -> Sequence[str]:
        statement = "select key from entries where key >= ? order by key limit ?"
        return [key for (key,) in await self._run(statement, start, limit)]

    async def backup(self, folder: Path) -> None:
        if self._database is None:
            raise CopyFailed("The state store is not open. Try again.")
        with contextlib.ExitStack() as stack:
            part = stack.enter_context(new_file(folder / FILE_NAME))
            await copy_live(self._database, self.path, part)
            # This syncs the copy, which takes a while.
            await asyncio.to_thread(stack.pop_all().close)
