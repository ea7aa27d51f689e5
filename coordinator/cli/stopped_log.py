"""`txcoord mark-restored` and `move-log`, which change a log while no daemon serves it."""

import asyncio
import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import click
import structlog

from coordinator.cli import unit
from coordinator.cli.serve import configured_log
from coordinator.cli.values import POSTGRES_URL
from coordinator.core import Settings
from coordinator.log import DecisionLog, LogUnusable
from coordinator.log.sqlite import FILE_NAME, SqliteLog
from coordinator.runtime.engine import Engine
from txcoord.storage.database_url import describe_error, without_password


# It is a command and no option, so that it cannot be left on.
@click.command("mark-restored")
@click.argument("log", metavar="[DATA_DIR|URL]", required=False)
def mark_restored(log: str | None) -> None:
    """Declare that a log was put back from a copy. Do it before any daemon starts on that.

    Name the daemon's data folder, or the URL of its --log. The default is the log that `serve`
    would use. A copy that `txcoord backup` made does not need this.
    """
    if log is None:
        log = configured_log()
    elif "://" not in log and unit.is_meant(Path(log)):
        unit.rerun()
    mark = _in_postgres(POSTGRES_URL(log)) if "://" in log else _in_folder(Path(log).expanduser())
    _run(mark, log)
    click.echo(
        f"The log in {without_password(log)} is marked as restored. Start the daemon as "
        "usual, and then follow `txcoord status`."
    )


def _run(change: Coroutine[Any, Any, object], url: str) -> object:
    try:
        return asyncio.run(change)
    except Exception as error:
        raise click.ClickException(" ".join(describe_error(error, url).split())) from None


async def _in_folder(folder: Path) -> None:
    if not os.path.isfile(folder / FILE_NAME):
        raise LogUnusable(
            f"Cannot find {folder / FILE_NAME}. Name the daemon's data folder or the URL of its "
            "--log, and run this as its user or as root."
        )
    await _mark(SqliteLog(folder))


async def _in_postgres(url: str) -> None:
    # asyncpg is an extra, which `POSTGRES_URL` has checked for.
    from coordinator.log.postgres import PostgresLog

    log = PostgresLog(url)
    if not (await log.rehearse()).epoch_id:
        raise LogUnusable(f"{log} holds no decision log. Give the URL that the daemons use.")
    await _mark(log)


async def _mark(log: DecisionLog) -> None:
    """Opens an epoch that serves nobody."""
    silent = structlog.wrap_logger(structlog.ReturnLogger())
    await Engine(log, Settings(), restored=True, logger=silent).start()
    await log.close()


@click.command("move-log")
@click.argument("data_dir", type=click.Path(path_type=Path, file_okay=False))
@click.argument("url", type=POSTGRES_URL, required=False)
def move_log(data_dir: Path, url: str | None) -> None:
    """Move the log of a stopped daemon from DATA_DIR into PostgreSQL, for good.

    URL defaults to the daemon's own --log. If the move is interrupted, run the same command again.
    """
    if url is None:
        url = configured_log(f"--data-dir={data_dir}", must_be_url=True)
    elif unit.is_meant(data_dir):
        unit.rerun()
    # asyncpg is an extra, which `POSTGRES_URL` has checked for.
    from coordinator.log import move

    log_id = _run(move.move_log(data_dir.expanduser(), url), url)
    click.echo(
        f"Log {log_id} is now in {without_password(url)}, and {data_dir} cannot serve again.\n"
        "Start the daemons with --log and that URL."
    )
