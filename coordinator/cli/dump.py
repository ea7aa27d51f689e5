"""`txcoord dump`. It loads the SDK and drivers only when it runs."""

import os
import signal
import sys
from pathlib import Path

import click

from coordinator.cli.remote import address_option
from txcoord.storage.database_url import without_password

_URLS = "DATABASE_URLS"


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.argument("urls", metavar="URL...", nargs=-1, required=True, envvar=_URLS)
@address_option
def dump(folder: Path, urls: tuple[str, ...], address: str) -> None:
    """Dump databases and the log, all of one moment.

    It runs pg_dump on each PostgreSQL database. Commits wait only while the moment is fixed.
    DIR must be new or empty. The URLs default to those in $DATABASE_URLS, with spaces between.
    """
    _leave_process_list(urls)
    from coordinator.cli.databases.dump import write_dump

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    write_dump(folder.expanduser(), urls, address)


def _leave_process_list(urls: tuple[str, ...]) -> None:
    """A dump may run for hours, so the process starts again with its passwords in a variable."""
    if any(url in sys.orig_argv and without_password(url) != url for url in urls):
        listed = " ".join(url.strip().replace(" ", "%20") for url in urls)
        words = [word for word in sys.orig_argv[1:] if word not in urls]
        os.execve(sys.executable, [sys.executable, *words], {**os.environ, _URLS: listed})
