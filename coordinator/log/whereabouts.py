"""Keeps a daemon from starting on another log than the one that its data folder belongs to.

That would be a new, empty log: it knows no decision, and it admits callers with no token.
"""

import contextlib
import os
import shlex
import sqlite3
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from coordinator.log import LogUnusable
from coordinator.log.sqlite import FILE_NAME

_NOTE_NAME = "log-elsewhere.json"


class Elsewhere(NamedTuple):
    """A log in PostgreSQL, as a data folder remembers it."""

    log_id: str
    # Its URL, without the password.
    title: str
    # The file that says so.
    witness: Path


class _Note(msgspec.Struct, tag_field="version", tag=1):
    log_id: str
    title: str


def check_is_here(folder: Path) -> None:
    """For a start without `--log`. Raises LogUnusable. A log that has moved says so by itself."""
    if noted := _noted(folder):
        raise LogUnusable(
            f"The daemon of {folder} keeps its decision log in {noted.title}. Serve from there, "
            f"with --log. To give that log up, delete {noted.witness}."
        )


def check_is_elsewhere(folder: Path) -> Elsewhere | None:
    """For a start with `--log`. Returns the log that must be there. Raises LogUnusable."""
    path = folder / FILE_NAME
    if not os.path.exists(path):
        return _noted(folder)
    # A move ends with a checkpoint, so this needs neither the lock nor the write-ahead log.
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)
        ) as log,
    ):
        for log_id, title in log.execute("select log_id, moved_to from meta where move_id <> ''"):
            return Elsewhere(log_id, title, path)
    raise LogUnusable(
        f"The decision log {path} has not been moved, so --log would leave its decisions and "
        f"tokens behind. Run `txcoord move-log {shlex.quote(str(folder))} URL` first. If that log "
        "is not this deployment's, give another --data-dir."
    )


def note_elsewhere(folder: Path, log_id: str, title: str) -> None:
    """Raises OSError."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        with open(draft := Path(drafts, _NOTE_NAME), "wb") as file:
            file.write(msgspec.json.encode(_Note(log_id, title)))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / _NOTE_NAME)


def _noted(folder: Path) -> Elsewhere | None:
    path = folder / _NOTE_NAME
    if not os.path.exists(path):
        return None
    try:
        note = msgspec.json.decode(path.read_bytes(), type=_Note)
    except (OSError, ValueError) as error:
        raise LogUnusable(
            f"Cannot read {path}, which names the decision log: {error}. "
            "Check that --log is right, and then delete the file."
        ) from None
    return Elsewhere(note.log_id, note.title, path)
