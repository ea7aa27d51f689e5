"""`txcoord serve`."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import structlog
import uvloop
from click.core import ParameterSource

from coordinator.cli.values import Address, Duration
from coordinator.core.settings import Settings
from coordinator.daemon import CannotStart, Daemon
from coordinator.engine import Engine
from coordinator.log import LogUnusable
from coordinator.log.sqlite import SqliteLog
from txcoord.grpc_link import DEFAULT_ADDRESS
from txcoord.limits import MAX_TIMEOUT_S

F = TypeVar("F", bound=Callable[..., Any])

_DEV_TIMEOUT_S = 3600.0
_TIMEOUT = Duration(MAX_TIMEOUT_S)
_COUNT = click.IntRange(min=1)
_LOOPBACK = Address(loopback_only=True)


def _option(flag: str, help: str, *names: str, **keywords: Any) -> Callable[[F], F]:
    variable = "TXCOORD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, help=help, **keywords)


def _duration(flag: str, default: str, help: str, kind: Duration = _TIMEOUT) -> Callable[[F], F]:
    name = flag.removeprefix("--").replace("-", "_") + "_s"
    return _option(flag, help, name, default=default, type=kind)


@click.command()
@_option("--listen", "Where gRPC is served.", default=DEFAULT_ADDRESS, type=_LOOPBACK)
@_option("--http-listen", "Where HTTP is served.", default="127.0.0.1:7421", type=_LOOPBACK)
@_option(
    "--data-dir",
    "The folder of the decision log.  [default: $STATE_DIRECTORY, else ~/.local/state/txcoord]",
    type=click.Path(path_type=Path, readable=False),
)
@_option("--restored", "Declare that the log was put back from a copy.", is_flag=True)
@_option("--dev", "Accept wiped participants, and allow for breakpoints.", is_flag=True)
@_duration("--transaction-timeout", "10s", "From begin until commit is requested.")
@_duration("--prepare-timeout", "20s", "The longest wait for votes.")
@_duration("--ping-interval", "60s", "The longest pause between an in-doubt branch's inquiries.")
@_duration("--confirmation-retry-delay", "30s", "The cap of the back-off between confirmations.")
@_option("--confirmation-retry-limit", "Failures before a commit is stuck.", default=3, type=_COUNT)
@_duration("--retention", "1h", "How long an outcome can be asked for.", Duration())
@_duration("--operation-retention", "24h", "The same, with an operation id.", Duration())
@_option("--max-open", "Open transactions, in all.", default=10_000, type=_COUNT)
@_option("--max-open-per-participant", "The same, on one participant.", default=5000, type=_COUNT)
@_option("--max-sagas", "Unfinished sagas.", default=100_000, type=_COUNT)
@_duration("--grace-period", "5s", "How long open work may take after SIGTERM.")
@_option(
    "--log-format",
    "auto is text on a terminal, and JSON elsewhere.",
    default="auto",
    type=click.Choice(["auto", "json", "text"], case_sensitive=False),
)
@click.pass_context
def serve(
    context: click.Context,
    /,
    listen: str,
    http_listen: str,
    data_dir: Path | None,
    restored: bool,
    grace_period_s: float,
    log_format: str,
    **settings: Any,
) -> None:
    """Run the coordinator. Each option is also a variable: --data-dir is TXCOORD_DATA_DIR."""
    if settings["dev"]:
        for name in ("transaction_timeout_s", "prepare_timeout_s"):
            if context.get_parameter_source(name) is ParameterSource.DEFAULT:
                settings[name] = _DEV_TIMEOUT_S
    _configure_logs(log_format)
    log = SqliteLog((data_dir or _default_data_dir()).expanduser())

    async def run() -> None:
        engine = Engine(log, Settings(**settings), restored=restored)
        await _run_until_signalled(Daemon(engine, listen, http_listen, grace_period_s), str(log))

    try:
        uvloop.run(run())
    except (CannotStart, LogUnusable) as error:
        raise click.ClickException(str(error)) from None


async def _run_until_signalled(daemon: Daemon, log: str) -> None:
    logger, stop = structlog.get_logger(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with daemon:
        # Start-up objects live for good, so the collector need not keep visiting them.
        gc.freeze()
        daemon.running.add_done_callback(lambda _: stop.set())
        logger.info("ready", address=daemon.address, http_address=daemon.http_address, log=log)
        await stop.wait()
        logger.info("stopping")
    logger.info("stopped")


def _default_data_dir() -> Path:
    if folders := os.environ.get("STATE_DIRECTORY"):
        return Path(folders.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "txcoord"


class _Stderr:
    """Drops a line that cannot be written: a full disk or a closed pipe must not stop commits."""

    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{line}\n")

    debug = info = warning = error = critical = msg


def _configure_logs(log_format: str) -> None:
    is_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), repr_native_str=True)
            if is_text
            else structlog.processors.JSONRenderer(),
        ],
        logger_factory=lambda *_: _Stderr(),
    )
