"""What `serve --check` tries beyond the options. It changes nothing, and a daemon may run."""

import contextlib
from pathlib import Path

from coordinator.log import LogUnusable, whereabouts
from coordinator.log.sqlite import FILE_NAME, FORMAT
from txcoord.storage.sqlite import check_database


async def check_sqlite_log(folder: Path) -> None:
    """Raises Unusable or LogUnusable."""
    await check_database(folder / FILE_NAME, FORMAT)
    moved = None
    with contextlib.suppress(LogUnusable):
        moved = whereabouts.check_is_elsewhere(folder)
    if moved:
        raise LogUnusable(
            f"The decision log {moved.witness} has moved to {moved.title}. Give that as --log."
        )
