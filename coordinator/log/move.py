"""Moves a stopped SQLite log into PostgreSQL.

The copy cannot serve until the source is retired, so at no moment can both. After a crash at any
step, the same command finishes the move.
"""

import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import aiosqlite

from coordinator.log import LogUnusable
from coordinator.log.postgres import schema, statements, stored_body
from coordinator.log.sqlite import FILE_NAME, FORMAT
from coordinator.log.sqlite_packing import WHOLE_RECORD, Row, unpack
from txcoord.storage.database_url import without_password
from txcoord.storage.postgres import Connection, Database
from txcoord.storage.sqlite import open_database

_PAGE_ROWS = 1_000
_SETTINGS = {
    "application_name": "txcoord move-log",
    "statement_timeout": "0",
    "lock_timeout": "10s",
}


class _Table(NamedTuple):
    name: str
    columns: tuple[str, ...]
    source: str
    convert: Callable[[Any], tuple[Any, ...]] = tuple


def _entry_in_bytes(row: Row) -> tuple[Any, ...]:
    try:
        entry = unpack(row)
    except ValueError as error:
        raise LogUnusable(str(error)) from None
    alias = None if entry.alias is None else entry.alias.encode()
    return entry.key.encode(), entry.kind, stored_body(entry), entry.expires_ms, alias


_TABLES = (
    _Table(
        "epochs",
        ("epoch_id", "position", "whole", "watermark_ms"),
        "select epoch_id, position, whole, watermark_ms from epochs order by number",
        lambda row: (row[0], row[1], bool(row[2]), row[3]),
    ),
    _Table(
        "decisions",
        ("transaction_id", "operation_id", "record"),
        f"select transaction_id, cast(operation_id as blob), cast({WHOLE_RECORD} as blob) "
        "from decisions",
    ),
    _Table(
        "unconfirmed",
        ("transaction_id",),
        "select transaction_id from decisions where expires_ms is null",
    ),
    _Table(
        "expiries",
        ("expires_ms", "transaction_id"),
        "select expires_ms, transaction_id from decisions where expires_ms is not null",
    ),
    _Table(
        "participants",
        ("name", "record"),
        "select cast(name as blob), cast(record as blob) from participants",
    ),
    _Table(
        "heuristics",
        ("transaction_id", "record"),
        "select transaction_id, cast(record as blob) from heuristics",
    ),
    _Table(
        "entries",
        ("key", "kind", "body", "expires_ms", "alias"),
        "select key, kind, body, expires_ms, alias from entries",
        _entry_in_bytes,
    ),
)
_STAGE = f"""
update txcoord_log_head head
set log_id = $1, elapsed_ms = $2, move_id = $3, {statements.NOTE_PLACE}, (epoch_id, position) = (
    select epoch_id, position from txcoord_log_epochs order by number desc limit 1
)
"""
_RELEASE = "update txcoord_log_head set move_id = '' where move_id = $1 returning log_id"


async def move_log(folder: Path, url: str) -> str:
    """Returns the log's identity. Raises LogUnusable, or what the databases raise."""
    path, title = folder / FILE_NAME, without_password(url)
    if not path.is_file():
        raise LogUnusable(f"There is no decision log at {path}. Name the daemon's data folder.")
    async with contextlib.AsyncExitStack() as stack:
        source = await open_database(path, FORMAT)
        stack.push_async_callback(source.close)
        rows = list(await source.execute_fetchall("select * from meta"))
        if not rows:
            raise LogUnusable(
                f"The decision log {path} has never served. There is nothing to move."
            )
        [(log_id, elapsed_ms, move_id, moved_to)] = rows
        database = stack.enter_context(
            contextlib.closing(Database(url, _SETTINGS, schema.FORMAT.version))
        )
        await schema.prepare(database, title)
        if not move_id:
            move_id, moved_to = secrets.token_hex(8), title
            async with database.connection() as target, target.transaction():
                await _copy(source, target, log_id, title)
                await target.execute(_STAGE, log_id, elapsed_ms, move_id)
            await _retire(source, move_id, title)
        if not await database.fetch(_RELEASE, move_id):
            [(held, pending)] = await database.fetch("select log_id, move_id from txcoord_log_head")
            if held != log_id or pending:
                raise LogUnusable(f"The decision log {path} has already moved to {moved_to}.")
    return str(log_id)


async def _copy(source: aiosqlite.Connection, target: Connection, log_id: str, title: str) -> None:
    [(held, pending)] = await target.fetch(
        "select log_id, move_id from txcoord_log_head for update"
    )
    if held and not (pending and held == log_id):
        raise LogUnusable(
            f"{title} already holds the decision log {held}. Choose another database or schema."
        )
    for table in _TABLES:
        name = f"txcoord_log_{table.name}"
        # What an earlier attempt left is out of date if the source has served since.
        await target.execute(f"delete from {name}")
        async with source.execute(table.source) as cursor:
            while rows := await cursor.fetchmany(_PAGE_ROWS):
                records = list(map(table.convert, rows))
                await target.copy_records_to_table(name, records=records, columns=table.columns)


async def _retire(source: aiosqlite.Connection, move_id: str, title: str) -> None:
    await source.execute("update meta set move_id = ?, moved_to = ?", (move_id, title))
    # So that the main file says so by itself, should someone copy only that.
    await source.execute("pragma wal_checkpoint(truncate)")
