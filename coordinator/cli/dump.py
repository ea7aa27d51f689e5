"""`txcoord dump`. It loads the SDK and drivers only when it runs."""

import signal
from pathlib import Path

import click

from coordinator.cli.remote import address_option


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.argument("urls", metavar="URL...", nargs=-1, required=True, envvar="DATABASE_URLS")
@address_option
def dump(folder: Path, urls: tuple[str, ...], address: str) -> None:
    """Dump databases and the log, all of one moment.

    It runs pg_dump on each PostgreSQL database. Commits wait only while the moment is fixed.
    DIR must be new or empty. The URLs default to those in $DATABASE_URLS, with spaces between.
    Use that for URLs with passwords, since other users can read a command line.
    """
    from coordinator.cli.databases.dump import write_dump

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    write_dump(folder.expanduser(), urls, address)
