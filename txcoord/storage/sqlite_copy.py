"""Copies a SQLite file whose one connection goes on writing, and puts copies in place."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from weakref import WeakSet

import aiosqlite

from txcoord.storage.privacy import make_private

# A backup must not fill a disk that the original needs.
_SPARE_BYTES = 64 << 20

# Awaited as soon as no later commit can get into a copy.
OnCut = Callable[[], Awaitable[object]]

_being_copied: WeakSet[aiosqlite.Connection] = WeakSet()


class CopyFailed(Exception):
    """The message says why, and the original is unharmed."""


def is_being_copied(database: aiosqlite.Connection) -> bool:
    return database in _being_copied


async def copy_live(
    database: aiosqlite.Connection, source: Path, target: Path, on_cut: OnCut | None = None
) -> None:
    """Writes all that is committed by now to `target`, an empty file.

    Commits go to the write-ahead log, and only a checkpoint changes the main file. So with
    checkpoints held off, that file is a snapshot, which is read while commits go on.
    """
    if database in _being_copied:
        raise CopyFailed("Another backup is under way. Try again when it has ended.")
    _being_copied.add(database)
    try:
        [(pages,)] = await database.execute_fetchall("pragma wal_autocheckpoint")
        try:
            await database.execute_fetchall("pragma wal_autocheckpoint = 0")
            [(busy, _, _)] = await database.execute_fetchall("pragma wal_checkpoint")
            if busy:
                raise CopyFailed(f"{source} is busy. Try again.")
            if on_cut is not None:
                await on_cut()
            await asyncio.to_thread(copy_still, source, target, immutable=True)
        finally:
            # Fails if the connection was closed meanwhile, whose checkpoint may have torn the copy.
            await database.execute_fetchall(f"pragma wal_autocheckpoint = {pages}")
    except (sqlite3.Error, ValueError) as error:
        raise CopyFailed(f"{source} was closed or failed while it was copied: {error}.") from None
    finally:
        _being_copied.discard(database)


def copy_still(source: Path, target: Path, *, immutable: bool = False) -> None:
    """Reads through SQLite, since closing a descriptor of our own would drop the file's lock."""
    try:
        needed_bytes = source.stat().st_size + _SPARE_BYTES
        if shutil.disk_usage(target.parent).free < needed_bytes:
            raise CopyFailed(f"The copy needs {needed_bytes >> 20:,} MiB free in {target.parent}.")
        uri = f"{source.absolute().as_uri()}?{'immutable=1' if immutable else 'mode=rw'}"
        with (
            contextlib.closing(sqlite3.connect(uri, uri=True, timeout=0.5)) as original,
            open_copy(target) as copy,
        ):
            # A locked source fails here. `backup` would wait for it for good.
            original.execute("pragma schema_version")
            original.backup(copy)
    except (sqlite3.Error, OSError) as error:
        raise CopyFailed(f"Cannot copy {source}: {error}.") from None


@contextlib.contextmanager
def open_copy(path: Path) -> Iterator[sqlite3.Connection]:
    """For a file that nothing relies on yet, so nothing is synced and no journal is left."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with contextlib.closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as copy:
        copy.executescript("pragma synchronous = off; pragma journal_mode = off;")
        yield copy


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Gives an empty, private file to fill. It gets its name only once it is whole and durable."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A write-ahead log of another file would be played into this one.
        for taken in (path, path.with_name(f"{path.name}-wal")):
            if os.path.lexists(taken):
                raise CopyFailed(f"{taken} exists, and is never replaced. Choose a new folder.")
        part = path.with_name(f"{path.name}-part-{os.urandom(4).hex()}")
        part.touch(mode=0o600, exist_ok=False)
        try:
            make_private(part)
            yield part
            sync(part)
            if os.path.lexists(path):
                raise CopyFailed(f"{path} appeared meanwhile, and is never replaced.")
            part.rename(path)
        finally:
            part.unlink(missing_ok=True)
        sync(path.parent)
        with contextlib.suppress(PermissionError):
            sync(path.absolute().parent.parent)
    except OSError as error:
        raise CopyFailed(f"Cannot write {path}: {error.strerror}.") from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
