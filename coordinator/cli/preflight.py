"""What `serve --check` tries beyond the options. It changes nothing, and a daemon may run."""

import contextlib
import errno
import socket
from pathlib import Path

import click

from coordinator.log import LogUnusable, whereabouts
from coordinator.log.sqlite import FILE_NAME, FORMAT
from txcoord.storage.sqlite import check_database
from txcoord.wire.addresses import split_address


def check_address(address: str, option: str) -> None:
    """A port that is in use passes, since the running daemon may have it."""
    try:
        family, *_, target = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as trial:
            # So that a daemon that starts at this moment gets the port too.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(target)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            message = f"Cannot listen on {address} ({option}): {error.strerror}."
            raise click.ClickException(message) from None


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
