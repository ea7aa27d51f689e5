"""`txcoord serve`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import click
import structlog
import uvloop
from click.core import ParameterSource

from coordinator.cli import config, output, preflight, unit
from coordinator.cli.text import print_table
from coordinator.cli.values import ADDRESS_TO_BIND, DURATION, POSTGRES_URL, TIMEOUT, parsed
from coordinator.core import Settings
from coordinator.log import DecisionLog, LogUnusable, whereabouts
from coordinator.log.sqlite import SqliteLog
from coordinator.runtime.engine import Engine
from coordinator.server.bootstrap import read_first_admin
from coordinator.server.certificates import Certificates
from coordinator.server.daemon import CannotStart, Daemon, check_address
from coordinator.server.own_status import VERSION
from coordinator.server.security import Auth, Security
from txcoord.process import systemd
from txcoord.process.collector import calm_collector
from txcoord.storage.database_url import describe_error
from txcoord.wire import credentials
from txcoord.wire.addresses import DEFAULT_ADDRESS

F = TypeVar("F", bound=Callable[..., Any])

_DEV_TIMEOUT_S = 3600.0
# Nobody commits while a leader drains, and a standby is waiting.
_HANDOVER_GRACE_S = 0.25
_MIN_LEASE_S = 0.5
_COUNT = click.IntRange(min=1)
_PATH = click.Path(path_type=Path, readable=False)


def _option(flag: str, help: str, *names: str, **keywords: Any) -> Callable[[F], F]:
    variable = "TXCOORD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, help=help, **keywords)


def _duration(
    flag: str, default: str, help: str, kind: click.ParamType[float] = TIMEOUT
) -> Callable[[F], F]:
    name = flag.removeprefix("--").replace("-", "_") + "_s"
    return _option(flag, help, name, default=default, type=kind)


def _refuse_restored(_: click.Context, __: click.Parameter, is_set: bool) -> None:
    if is_set:
        raise click.UsageError(
            "A restore is not declared by --restored, TXCOORD_RESTORED or the file's `restored`, "
            "which could be left on. Take it out. If the log has just been put back from a copy, "
            "run `txcoord mark-restored DATA_DIR|URL` once, before you start the daemon."
        )


def _collector_url(text: str) -> str:
    with contextlib.suppress(ValueError):
        url = urlsplit(text.strip())
        if url.username is not None:
            raise click.BadParameter("Put credentials in OTEL_EXPORTER_OTLP_HEADERS instead.")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()
    raise click.BadParameter("Give a URL such as http://127.0.0.1:4318.")


def _tracer(
    endpoint: str | None,
) -> Callable[[Engine], contextlib.AbstractAsyncContextManager[None]]:
    """OpenTelemetry is imported only if there is an endpoint."""
    if endpoint is None:
        return lambda _: contextlib.nullcontext()
    try:
        from coordinator.server.tracing import exporting
    except ModuleNotFoundError:
        raise click.UsageError(
            '--otlp-endpoint needs OpenTelemetry. In the txcoord folder, run: pip install ".[otel]"'
        ) from None
    return lambda engine: exporting(engine.stats.traces, endpoint)


@click.command()
@config.config_option
@click.option("--check", is_flag=True, help="Try the options and the log, print them, and exit.")
@_option("--listen", "Where gRPC is served.", default=DEFAULT_ADDRESS, type=ADDRESS_TO_BIND)
@_option("--http-listen", "Where HTTP is served.", default="127.0.0.1:7421", type=ADDRESS_TO_BIND)
@_option(
    "--data-dir",
    "The folder of the decision log.  [default: $STATE_DIRECTORY, else ~/.local/state/txcoord]",
    type=_PATH,
    callback=lambda _, __, folder: (folder or _default_data_dir()).expanduser(),
)
@_option("--log", "Keep the log in PostgreSQL, where daemons can share it.", type=POSTGRES_URL)
@_duration("--lease", "4s", "With --log: how long a silent leader keeps its place.")
@_option(
    "--auth",
    "When callers need tokens. auto is off loopback, or once one has been made.",
    default="auto",
    type=click.Choice([auth.value for auth in Auth], case_sensitive=False),
)
@_option("--admin-token-file", "Holds the first admin token, for a log with none.", type=_PATH)
@_option("--tls-cert", "The certificate chain for both ports, in PEM form.", type=_PATH)
@_option("--tls-key", "Its key.", type=_PATH)
@_option("--tls-client-ca", "gRPC callers need a certificate from this authority.", type=_PATH)
@_option("--allow-plaintext", "Serve off loopback without TLS.", is_flag=True)
@_option(
    "--http-host",
    "A name besides localhost for HTTP on loopback, as behind a proxy. Repeat for more.",
    multiple=True,
    metavar="NAME",
)
@_option("--restored", "", is_flag=True, hidden=True, callback=_refuse_restored)
@_option("--dev", "Accept wiped participants, and allow for breakpoints.", is_flag=True)
@_duration("--transaction-timeout", "10s", "From begin until commit is requested.")
@_duration("--prepare-timeout", "20s", "The longest wait for votes.")
@_duration("--snapshot-hold", "250ms", "The longest that commits wait for a snapshot.")
@_duration("--ping-interval", "60s", "The longest pause between an in-doubt branch's inquiries.")
@_duration("--confirmation-retry-delay", "30s", "The cap of the back-off between confirmations.")
@_option("--confirmation-retry-limit", "Failures before a commit is stuck.", default=3, type=_COUNT)
@_duration("--retention", "1h", "How long an outcome can be asked for.", DURATION)
@_duration("--operation-retention", "24h", "The same, with an operation id.", DURATION)
@_option("--max-open", "Open transactions, in all.", default=10_000, type=_COUNT)
@_option("--max-open-per-participant", "The same, on one participant.", default=5000, type=_COUNT)
@_option(
    "--max-sagas", "Unfinished sagas, and as many enqueued calls.", default=100_000, type=_COUNT
)
@_duration("--grace-period", "5s", "How long open work may take after SIGTERM; 250ms with --log.")
@_option(
    "--otlp-endpoint",
    "Send spans to this OpenTelemetry collector, over OTLP/HTTP.",
    type=parsed("url", _collector_url),
)
@_option(
    "--log-format",
    "auto is text on a terminal, and JSON elsewhere.",
    default="auto",
    type=click.Choice(["auto", "json", "text"], case_sensitive=False),
)
@_option(
    "--log-level",
    "The least grave lines that are written.",
    default="info",
    type=click.Choice(output.LEVELS, case_sensitive=False),
)
@click.pass_context
def serve(
    context: click.Context,
    /,
    listen: str,
    http_listen: str,
    data_dir: Path,
    log: str | None,
    check: bool,
    restored: None,
    grace_period_s: float,
    log_format: str,
    log_level: str,
    otlp_endpoint: str | None,
    **settings: Any,
) -> None:
    """Run the coordinator. Each option is also a variable: --data-dir is TXCOORD_DATA_DIR."""
    if check and config.is_for_unit(context):
        unit.rerun(with_options=True)
    output.configure(log_format, log_level)
    for variable, close in config.misspelt_variables(context.command, credentials.VARIABLES):
        structlog.get_logger().warning("ignored a variable", variable=variable, did_you_mean=close)
    try:
        security = _take_security(settings, data_dir)
        security.auth_at({"--listen": listen, "--http-listen": http_listen}, dev=settings["dev"])
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if settings["dev"]:
        for name in ("transaction_timeout_s", "prepare_timeout_s"):
            if context.get_parameter_source(name) is ParameterSource.DEFAULT:
                settings[name] = _DEV_TIMEOUT_S
    if settings["lease_s"] < _MIN_LEASE_S:
        raise click.UsageError("--lease is under 500ms, which a busy leader could not keep.")
    if log and context.get_parameter_source("grace_period_s") is ParameterSource.DEFAULT:
        grace_period_s = context.params["grace_period_s"] = _HANDOVER_GRACE_S
    traced = _tracer(otlp_endpoint)
    try:
        chosen = _postgres_log(log, data_dir, dev=settings["dev"]) if log else _sqlite_log(data_dir)
    except LogUnusable as error:
        raise click.ClickException(str(error)) from None
    if check:
        try:
            check_address(listen, "--listen", may_be_in_use=True)
            check_address(http_listen, "--http-listen", may_be_in_use=True)
            asyncio.run(chosen.rehearse())
        except Exception as error:
            raise click.ClickException(describe_error(error, log or "")) from None
        print_table(
            ["OPTION", "VALUE", "FROM"], config.describe(context, context.params | settings)
        )
        return

    async def run() -> None:
        engine = Engine(chosen.log, Settings(**settings))
        daemon = Daemon(
            engine, listen, http_listen, grace_period_s, security, has_heartbeat=not settings["dev"]
        )
        async with traced(engine):
            await _run_until_signalled(daemon, str(chosen.log), chosen.on_open)

    try:
        uvloop.run(run())
    except (CannotStart, LogUnusable) as error:
        raise click.ClickException(str(error)) from None


class _ChosenLog(NamedTuple):
    log: DecisionLog
    # Raises what a start would, and changes nothing.
    rehearse: Callable[[], Coroutine[Any, Any, object]]
    on_open: Callable[[], None] = lambda: None


def _sqlite_log(data_dir: Path) -> _ChosenLog:
    whereabouts.check_is_here(data_dir)
    return _ChosenLog(SqliteLog(data_dir), lambda: preflight.check_sqlite_log(data_dir))


def _postgres_log(url: str, data_dir: Path, *, dev: bool) -> _ChosenLog:
    # asyncpg is an extra, which `POSTGRES_URL` has checked for.
    from coordinator.log.postgres import PostgresLog

    log = PostgresLog(url, whereabouts.check_is_elsewhere(data_dir), needs_fsync=not dev)

    def note_whereabouts() -> None:
        # Not fatal, since a daemon on a shared log needs no folder that it can write to.
        try:
            whereabouts.note_elsewhere(data_dir, log.log_id, str(log))
        except OSError as error:
            structlog.get_logger().warning("the data folder cannot name its log", cause=str(error))

    return _ChosenLog(log, log.rehearse, note_whereabouts)


def serve_options(arguments: list[str]) -> dict[str, Any]:
    """What `serve` would make of these arguments, its variables and its file.

    If they are meant for the systemd unit, the whole command runs as that instead.
    """
    context = serve.make_context("serve", arguments)
    if config.is_for_unit(context):
        unit.rerun(with_options=True)
    return context.params


def configured_log(*arguments: str, must_be_url: bool = False) -> str:
    """For a command that names no log: the daemon's --log, or else its data folder."""
    context = serve.make_context("serve", [*unit.options(), *arguments])
    if config.is_for_unit(context):
        if context.get_parameter_source("log") is ParameterSource.ENVIRONMENT:
            raise click.UsageError(
                "TXCOORD_LOG is set, but this would run as txcoord.service, on the log in its own "
                "settings. Unset the variable to mean that log, or give the URL as an argument."
            )
        unit.rerun()
    if must_be_url and not context.params["log"]:
        raise click.UsageError("Give the log's URL, or set `log` in the daemon's TOML file.")
    return str(context.params["log"] or context.params["data_dir"])


def _take_security(options: dict[str, Any], data_dir: Path) -> Security:
    """Takes its own out of `options`."""
    cert, key, client_ca = map(options.pop, ("tls_cert", "tls_key", "tls_client_ca"))
    if (cert or key or client_ca) and not (cert and key):
        raise ValueError("TLS needs both --tls-cert and --tls-key.")
    certificates = Certificates(cert, key, client_ca) if cert else None
    hosts = tuple(" ".join(options.pop("http_host")).lower().replace(",", " ").split())
    if odd := [name for name in hosts if "/" in name or ":" in name]:
        raise ValueError(f"--http-host {odd[0]!r}: give only the name, with no scheme or port.")
    auth, allow_plaintext = Auth(options.pop("auth")), options.pop("allow_plaintext")
    token_file = options.pop("admin_token_file")
    first_admin = read_first_admin(token_file) if token_file else None
    return Security(auth, certificates, allow_plaintext, hosts, data_dir, first_admin)


async def _run_until_signalled(daemon: Daemon, log: str, on_open: Callable[[], None]) -> None:
    logger, stop = structlog.get_logger(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    had_terminal = sys.stderr.isatty()

    def on_hangup() -> None:
        if had_terminal and not sys.stderr.isatty():
            # Its window was closed, and nobody could stop it with Ctrl-C any more.
            stop.set()
            return
        if daemon.certificates is not None:
            daemon.certificates.refresh()
        logger.info("got SIGHUP; only the TLS files are read again, and the rest needs a restart")

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hangup)
    async with systemd.watchdog(), daemon:
        on_open()
        calm_collector()
        daemon.running.add_done_callback(lambda _: stop.set())
        addresses = {"address": daemon.address, "http_address": daemon.http_address}
        logger.info("ready", **addresses, log=log, version=VERSION)
        if daemon.gate.is_locked_out:
            logger.warning(
                "every caller needs a token, and there is none; run: txcoord token bootstrap"
            )
        if daemon.gate.admits_every_user:
            logger.warning("every local user may run transactions, until tokens are required")
        systemd.notify(f"READY=1\nSTATUS=Serving on {daemon.address}")
        await stop.wait()
        systemd.notify("STOPPING=1")
        logger.info("stopping")
    logger.info("stopped")


def _default_data_dir() -> Path:
    if folders := os.environ.get("STATE_DIRECTORY"):
        return Path(folders.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "txcoord"
