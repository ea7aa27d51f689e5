"""`txcoord move-log`."""

import asyncio
from pathlib import Path

import click

from coordinator.cli.values import POSTGRES_URL
from txcoord.storage.database_url import describe_error, without_password


@click.command("move-log")
@click.argument("data_dir", type=click.Path(path_type=Path, file_okay=False))
@click.argument("url", envvar="TXCOORD_LOG", type=POSTGRES_URL)
def move_log(data_dir: Path, url: str) -> None:
    """Move the log of a stopped daemon from DATA_DIR into PostgreSQL, for good.

    URL defaults to TXCOORD_LOG. If the move is interrupted, run the same command again.
    """
    # asyncpg is an extra, which `POSTGRES_URL` has checked for.
    from coordinator.log import move

    try:
        log_id = asyncio.run(move.move_log(data_dir.expanduser(), url))
    except Exception as error:
        raise click.ClickException(" ".join(describe_error(error, url).split())) from None
    click.echo(
        f"Log {log_id} is now in {without_password(url)}, and {data_dir} cannot serve again.\n"
        "Start the daemons with --log and that URL."
    )
