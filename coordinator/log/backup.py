"""Backups of a SQLite log. Each copy says itself that its newest epoch is incomplete (rule 4)."""

import asyncio
import os
import sqlite3
import tempfile
from pathlib import Path
from typing import BinaryIO

import aiosqlite

from coordinator.log.sqlite import FILE_NAME, FORMAT, SqliteLog
from txcoord.storage.formats import Unusable
from txcoord.storage.sqlite import to_json
from txcoord.storage.sqlite_copy import (
    CopyFailed,
    OnCut,
    copy_live,
    copy_still,
    new_file,
    open_copy,
)

_SCRATCH_PREFIX = f"{FILE_NAME}-backup-"
_SETTLE_POLLS = 40
_SETTLE_POLL_S = 0.05
_MARK_INCOMPLETE = "update epochs set whole = 0 where number = (select max(number) from epochs)"
_CONFIRMED = """
select expires_ms, transaction_id from decisions
where expires_ms is not null and transaction_id in (select value from json_each(?))
"""


async def snapshot(log: SqliteLog, on_cut: OnCut | None = None) -> BinaryIO:
    """A copy in a file with no name, for the caller to read and close. One at a time."""
    if (database := log.connection) is None:
        raise CopyFailed("The log is not open. Try again.")
    try:
        for leftover in log.path.parent.glob(f"{_SCRATCH_PREFIX}*"):
            leftover.unlink(missing_ok=True)
        with tempfile.NamedTemporaryFile(prefix=_SCRATCH_PREFIX, dir=log.path.parent) as file:
            scratch = Path(file.name)
            await copy_live(database, log.path, scratch, on_cut)
            confirmed = await _confirmed_since(database, scratch)
            await asyncio.to_thread(_finish, scratch, confirmed)
            return scratch.open("rb")
    except (OSError, sqlite3.Error, ValueError) as error:
        raise CopyFailed(f"Cannot copy {log.path}: {error}.") from None


async def _confirmed_since(database: aiosqlite.Connection, copy: Path) -> list[sqlite3.Row]:
    """Gives the copy's unconfirmed commits a moment to be acknowledged.

    Their participants then drop the evidence. A restored log that asked again would take each for
    a heuristic outcome.
    """
    unconfirmed = await asyncio.to_thread(_unconfirmed, copy)
    listed = to_json(unconfirmed)
    for _ in range(_SETTLE_POLLS):
        confirmed = list(await database.execute_fetchall(_CONFIRMED, [listed]))
        if len(confirmed) == len(unconfirmed):
            break
        await asyncio.sleep(_SETTLE_POLL_S)
    return confirmed


def _unconfirmed(path: Path) -> list[str]:
    with open_copy(path) as copy:
        rows = copy.execute("select transaction_id from decisions where expires_ms is null")
        return [transaction_id for (transaction_id,) in rows]


def _finish(path: Path, confirmed: list[sqlite3.Row]) -> None:
    with open_copy(path) as copy:
        copy.execute(_MARK_INCOMPLETE)
        copy.executemany("update decisions set expires_ms = ? where transaction_id = ?", confirmed)


def restore(backup_folder: Path, data_folder: Path) -> None:
    """Marks the copy again, as it may be a plain copy of a data folder, or have been served."""
    source = backup_folder / FILE_NAME
    if not os.path.isfile(source):
        raise CopyFailed(f"Cannot find {source}. Name a folder that `txcoord backup` wrote.")
    with new_file(data_folder / FILE_NAME) as part:
        # With no write-ahead log beside it, a backup can be read from a read-only disk.
        copy_still(source, part, immutable=not source.with_name(f"{FILE_NAME}-wal").exists())
        check(part, str(source))
        _finish(part, [])


def check(path: Path, origin: str) -> None:
    """An older format passes. It is migrated when it is served."""
    try:
        with open_copy(path) as copy:
            application_id, version, verdict = (
                copy.execute(f"pragma {name}").fetchone()[0]
                for name in ("application_id", "user_version", "quick_check(1)")
            )
        if application_id != FORMAT.application_id:
            raise CopyFailed(f"{origin} is not a txcoord {FORMAT.title}.")
        FORMAT.pending(version, origin)
    except sqlite3.Error as error:
        raise CopyFailed(f"{origin} is damaged: {error}.") from None
    except Unusable as error:
        raise CopyFailed(str(error)) from None
    if verdict != "ok":
        raise CopyFailed(f"{origin} is damaged: {' '.join(verdict.split())}.")
