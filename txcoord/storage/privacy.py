"""Keeps data folders and files private to their owner."""

import contextlib
import os
import stat
from pathlib import Path

_OURS = ("*.sqlite", "*.sqlite-*", "bootstrap-*", "lost+found")
_OTHERS_BITS = 0o077


def make_private(file: Path) -> None:
    """Closes a file, the files that SQLite keeps beside it, and its folder. Raises OSError.

    A folder that also serves something else, such as /tmp or a home, stays as it is.
    """
    for suffix in ("", "-wal", "-shm", "-journal"):
        with contextlib.suppress(FileNotFoundError):
            _close(file.with_name(file.name + suffix))
    folder = file.parent
    status = folder.stat()
    if (
        status.st_uid == os.geteuid()
        and not status.st_mode & stat.S_ISVTX
        and all(any(map(entry.match, _OURS)) for entry in folder.iterdir())
    ):
        _close(folder)


def _close(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & _OTHERS_BITS:
        path.chmod(mode & ~_OTHERS_BITS)
