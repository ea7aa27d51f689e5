"""The SQLite file of a decision log or a state store: durable, versioned, with one owner."""

import contextlib
import errno
import logging
import os
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiosqlite
import msgspec

from txcoord.storage.formats import Format, Unusable
from txcoord.storage.privacy import make_private
from txcoord.storage.sqlite_copy import sync

# Only FULL syncs every commit in WAL mode. One exclusive connection avoids the lost commits that
# SQLite before 3.51.3 risks when two connections checkpoint.
_PRAGMAS = """
pragma journal_mode = wal;
pragma synchronous = full;
pragma fullfsync = on;
pragma journal_size_limit = 16777216;
pragma cache_size = -8192;
pragma temp_store = memory;
"""


@dataclass(frozen=True)
class SqliteFormat(Format):
    title: str
    application_id: int
    # Whether a new file is made so that it can give unused pages back.
    can_shrink: bool = False


class _Unlogged(sqlite3.Connection):
    """aiosqlite logs each statement's parameters at debug level, and ours are users' data."""


def _is_about_another_database(record: logging.LogRecord) -> bool:
    call = record.args[0] if isinstance(record.args, tuple) and record.args else None
    owner = getattr(getattr(call, "func", None), "__self__", None)
    return not isinstance(getattr(owner, "_connection", owner), _Unlogged)


logging.getLogger("aiosqlite").addFilter(_is_about_another_database)


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class SqliteFile:
    """A base for what keeps one file open. A permanent fault is raised as `unusable`.

    Each operation should be one statement, with its rows passed as JSON. That costs one thread hop
    and one release of the GIL, where `executemany` would compete for the GIL at every row.
    """

    def __init__(self, path: Path, format: SqliteFormat, unusable: type[Exception]) -> None:
        self.path = path
        self._format = format
        self._unusable = unusable
        self._database: aiosqlite.Connection | None = None

    async def _connect(self, procedures: str) -> None:
        try:
            self._database = await open_database(self.path, self._format)
        except Unusable as error:
            raise self._unusable(str(error)) from None
        except sqlite3.Error as error:
            raise self._explain(error) from None
        await self._database.executescript(procedures)

    async def _run(self, statement: str, *parameters: object) -> Any:
        if self._database is None:
            raise RuntimeError(f"The {self._format.title} is not open.")
        try:
            return await self._database.execute_fetchall(statement, parameters)
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def _explain(self, error: sqlite3.Error) -> Exception:
        diagnosis = _diagnose(error, self.path, self._format)
        return self._unusable(str(diagnosis)) if isinstance(diagnosis, Unusable) else error

    async def close(self) -> None:
        database, self._database = self._database, None
        if database is not None:
            with contextlib.suppress(sqlite3.Error):
                await database.close()


async def open_database(path: Path, format: SqliteFormat) -> aiosqlite.Connection:
    """Creates or migrates the file. Raises Unusable, or sqlite3.Error for a fault that may pass."""
    try:
        _create_privately(path)
        _check_access(path)
    except OSError as error:
        raise Unusable(f"Cannot write the {format.title} {path}: {error.strerror}.") from None
    try:
        await _peek(path, format)
        _make_private(path, format)
        database = await aiosqlite.connect(
            path, isolation_level=None, timeout=0.5, factory=_Unlogged
        )
        try:
            await database.execute("pragma locking_mode = exclusive")
            await _migrate(database, path, format)
        except BaseException:
            await database.close()
            raise
    except sqlite3.Error as error:
        raise _diagnose(error, path, format) from None
    return database


async def check_database(path: Path, format: SqliteFormat) -> None:
    """Raises Unusable for a file that could not be made or opened. Another process may have it."""
    try:
        if path.exists():
            _check_access(path)
            await _peek(path, format)
            return
        folder = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise OSError(errno.EACCES, f"{folder} is no folder that this user may write to")
    except OSError as error:
        raise Unusable(f"Cannot write the {format.title} {path}: {error.strerror}.") from None
    except sqlite3.Error as error:
        raise Unusable(str(_diagnose(error, path, format))) from None


async def _peek(path: Path, format: SqliteFormat) -> None:
    # Closing an ordinary connection would checkpoint a file that is not ours to change.
    async with aiosqlite.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True) as peek:
        await peek.execute("pragma writable_schema = on")  # tolerates a half-done checkpoint
        await _pending(peek, path, format)


def _diagnose(error: sqlite3.Error, path: Path, format: SqliteFormat) -> Exception:
    """Unusable if the error is permanent, else the error itself."""
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY:
            return Unusable(
                f"The {format.title} {path} is already in use. "
                "Stop its other owner, or choose another folder."
            )
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            return Unusable(
                f"The {format.title} {path} is corrupt ({error}). Restore it from a backup."
            )
        case sqlite3.SQLITE_READONLY:
            return Unusable(f"Cannot write the {format.title} {path}: {error}.")
    return error


def _create_privately(path: Path) -> None:
    if path.exists():
        return
    created = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    # SQLite syncs the file's own folder, but not the entries that lead to it.
    for folder in created:
        sync(folder.parent)


def _check_access(path: Path) -> None:
    """SQLite names no cause. Closing a trial descriptor would drop this process's file locks."""
    if not path.is_file():
        raise OSError(errno.EISDIR, "Not a file")
    if not (os.access(path, os.R_OK | os.W_OK) and os.access(path.parent, os.W_OK)):
        raise OSError(errno.EACCES, "This user may not write to it, or to its folder")


def _make_private(path: Path, format: SqliteFormat) -> None:
    try:
        make_private(path)
    except OSError as error:
        raise Unusable(
            f"Cannot make the {format.title} {path} private: {error.strerror}. "
            "It must belong to the user that runs this process."
        ) from None


async def _migrate(database: aiosqlite.Connection, path: Path, format: SqliteFormat) -> None:
    """One transaction. The connection keeps the lock of its first read, so nobody comes between."""
    pending = await _pending(database, path, format)
    if format.can_shrink and not path.stat().st_size:
        await database.execute("pragma auto_vacuum = incremental")
    await database.executescript(_PRAGMAS)
    if pending:
        await database.executescript(
            f"begin; {pending} pragma application_id = {format.application_id};"
            f"pragma user_version = {format.version}; commit; pragma wal_checkpoint;"
        )


async def _pending(database: aiosqlite.Connection, path: Path, format: SqliteFormat) -> str:
    [(application_id,)] = await database.execute_fetchall("pragma application_id")
    [(version,)] = await database.execute_fetchall("pragma user_version")
    [(schema_changes,)] = await database.execute_fetchall("pragma schema_version")
    is_new = not (application_id or version or schema_changes)
    if not is_new and application_id != format.application_id:
        raise Unusable(f"{path} is not a txcoord {format.title}.")
    return format.pending(None if is_new else version, f"The {format.title} {path}")
