"""Measures a SQLite log and its disk, and gives unused pages back to the file system."""

import os
import resource
from pathlib import Path
from typing import NamedTuple

from coordinator.core import MIN_RESERVE_BYTES, Space

PAGES = """
select page_size, page_count, freelist_count, auto_vacuum
from pragma_page_size, pragma_page_count, pragma_freelist_count, pragma_auto_vacuum
"""
# A rewrite holds up commits, and keeps the new file in memory.
_MAX_REWRITE_BYTES = 64 << 20
_MIN_UNUSED_BYTES = 4 << 20
_MAX_STEP_PAGES = 1024
# SQLite searches its list of unused pages for each that it moves, so a long list means short steps.
_STEP_EFFORT = 200_000_000


class Pages(NamedTuple):
    page_bytes: int
    total: int
    unused: int
    can_shrink: bool

    def space(self, path: Path) -> Space:
        size_bytes = self.total * self.page_bytes
        # The write-ahead log may hold pages that the file has yet to grow by.
        owed_bytes = max(0, size_bytes - path.stat().st_size)
        free_bytes = room_beside(path) + self.unused * self.page_bytes - owed_bytes
        return Space(size_bytes, max(0, free_bytes))

    def erasing(self, path: Path) -> str:
        """The SQL that has freed pages zeroed, unless the journal of that could fill the disk."""
        used_bytes = (self.total - self.unused) * self.page_bytes
        has_room = room_beside(path) > used_bytes + MIN_RESERVE_BYTES
        return f"pragma secure_delete = {'on' if has_room else 'fast'}"

    def shrinking(self, path: Path) -> str:
        """The SQL for one short step, or nothing if none is worth it or has room."""
        unused_bytes = self.unused * self.page_bytes
        used_bytes = self.total * self.page_bytes - unused_bytes
        # A steady load soon uses again what was pruned.
        if unused_bytes < max(_MIN_UNUSED_BYTES, used_bytes // 4):
            return ""
        if self.can_shrink:
            step = max(1, min(_MAX_STEP_PAGES, _STEP_EFFORT // self.unused))
            sql, journal_bytes = f"pragma incremental_vacuum({step});", step * self.page_bytes
        elif used_bytes <= _MAX_REWRITE_BYTES:
            # Only a rewrite can turn this on in a file that was made without it.
            sql, journal_bytes = "pragma auto_vacuum = incremental; vacuum;", used_bytes
        else:
            return ""
        return f"{sql} pragma wal_checkpoint;" if room_beside(path) > 2 * journal_bytes else ""


def room_beside(path: Path) -> int:
    """How far the file can grow."""
    disk = os.statvfs(path.parent)
    free_bytes = disk.f_bavail * disk.f_frsize
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit_bytes != resource.RLIM_INFINITY:
        free_bytes = min(free_bytes, limit_bytes - path.stat().st_size)
    return max(0, free_bytes)
