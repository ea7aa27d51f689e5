"""Any number of the benchmark's banks in one process."""

import asyncio
import resource
import signal
from collections.abc import Sequence
from pathlib import Path

import click
import uvloop

from bench.moves import offer_follow_ups
from coordinator.cli.demo.bank import make_bank
from participant_sdk import PermissionDenied, ResourceUnusable, StateStore
from txcoord.process.collector import WITH_APPLICATION_CODE, calm_collector

# Each bank holds a socket and a few files.
_FILES_PER_BANK = 8


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, required=True)
def banks(folder: Path, names: tuple[str, ...]) -> None:
    """Serves banks, such as bench-1 and bench-2, to the coordinator in TXCOORD_ADDRESS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + _FILES_PER_BANK * len(names)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    try:
        uvloop.run(_serve(folder, names))
    except (PermissionDenied, ResourceUnusable, ValueError) as error:
        raise click.ClickException(str(error)) from None


async def _serve(folder: Path, names: Sequence[str]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    running = []
    try:
        for name in names:
            bank = make_bank(name, StateStore(folder / name))
            offer_follow_ups(bank, bank._methods["change"].function)
            running.append(await bank.__aenter__())
        # As `Participant.run` does.
        calm_collector(WITH_APPLICATION_CODE)
        click.echo(f"Serving {len(names)} of the benchmark's banks. Ctrl-C stops.", err=True)
        await stop.wait()
    finally:
        await asyncio.gather(*(bank.__aexit__() for bank in running))


if __name__ == "__main__":
    banks()
