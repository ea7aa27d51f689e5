"""State storage in one SQLite file.

Each operation is one statement, with its rows passed as JSON. That costs one thread hop and one
release of the GIL, where `executemany` would compete for the GIL at every row.
"""

import asyncio
import contextlib
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import aiosqlite
import msgspec

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.resource import LogMark
from participant_sdk.state.storage import Changes, Stored
from txcoord.storage.sqlite import Format, Unusable, diagnose, open_database
from txcoord.storage.sqlite_copy import CopyFailed, copy_live, new_file

FILE_NAME = "state.sqlite"
FORMAT = Format(
    "state store",
    application_id=0x74786373,
    version=1,
    schema="""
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
    """,
)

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


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class SqliteStorage:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._database: aiosqlite.Connection | None = None

    async def open(self, new_store_id: str) -> Stored:
        try:
            self._database = await open_database(self._path, FORMAT)
            await self._database.executescript(_PROCEDURES)
        except Unusable as error:
            raise ResourceUnusable(str(error)) from None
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
            _json(changes.branches),
            _json(changes.ended),
            _json(changes.values),
            _json([key for key, value in changes.values.items() if value is None]),
        )

    async def read(self, keys: Sequence[str]) -> Mapping[str, str]:
        [(values,)] = await self._run(_READ, _json(keys))
        return msgspec.json.decode(values, type=dict[str, str])

    async def keys(self, start: str, limit: int) -> Sequence[str]:
        statement = "select key from entries where key >= ? order by key limit ?"
        return [key for (key,) in await self._run(statement, start, limit)]

    async def backup(self, folder: Path) -> None:
        if self._database is None:
            raise CopyFailed("The state store is not open. Try again.")
        with contextlib.ExitStack() as stack:
            part = stack.enter_context(new_file(folder / FILE_NAME))
            await copy_live(self._database, self._path, part)
            # This syncs the copy, which takes a while.
            await asyncio.to_thread(stack.pop_all().close)

    async def close(self) -> None:
        database, self._database = self._database, None
        if database is not None:
            with contextlib.suppress(sqlite3.Error):
                await database.close()

    async def _run(self, statement: str, *parameters: object) -> Any:
        if self._database is None:
            raise RuntimeError("The state store is not open.")
        try:
            return await self._database.execute_fetchall(statement, parameters)
        except sqlite3.Error as error:
            if isinstance(diagnosis := diagnose(error, self._path, FORMAT), Unusable):
                raise ResourceUnusable(str(diagnosis)) from None
            raise
