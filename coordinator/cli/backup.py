"""`txcoord backup` and `txcoord restore`."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from coordinator.cli import unit
from coordinator.cli.remote import address_option, ask
from coordinator.log import backup as backups
from coordinator.log.sqlite import FILE_NAME
from txcoord.storage.sqlite_copy import CopyFailed, new_file
from txcoord.v1.operator_pb2 import BackupRequest, BackupResponse

_FOLDER = click.Path(path_type=Path, file_okay=False)


@click.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@address_option
def backup(folder: Path, address: str) -> None:
    """Copy the log of a serving coordinator into DIR, on this machine."""
    path = folder.expanduser() / FILE_NAME
    try:
        with new_file(path) as part:
            copy_log(address, part)
    except CopyFailed as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Wrote {path} ({path.stat().st_size / (1 << 20):,.1f} MiB).")


def copy_log(address: str, path: Path, on_chunk: Callable[[], None] = lambda: None) -> None:
    """By the first chunk, the copy's moment is fixed. Raises CopyFailed."""

    def receive(response: BackupResponse) -> None:
        on_chunk()
        file.write(response.chunk)

    with path.open("wb") as file:
        ask(address, "Backup", BackupRequest(), receive)
    backups.check(path, "The copy")


@click.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.argument("data_dir", type=_FOLDER)
def restore(folder: Path, data_dir: Path) -> None:
    """Put the backup in DIR into DATA_DIR, which must hold no log."""
    data_dir = data_dir.expanduser()
    if unit.is_meant(data_dir):
        unit.make_data_dir()
    try:
        backups.restore(folder.expanduser(), data_dir)
    except CopyFailed as error:
        raise click.ClickException(str(error)) from None
    if os.geteuid() == 0:
        # So that a daemon under a user of its own can open it.
        owner = data_dir.stat()
        os.chown(data_dir / FILE_NAME, owner.st_uid, owner.st_gid, follow_symlinks=False)
    click.echo(
        f"Restored into {data_dir}. Serve from there, and then follow `txcoord status`.\n"
        "Transactions since the backup are unknown to this log, and tokens that were revoked "
        "since then work again."
    )
