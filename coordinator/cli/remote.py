"""What the commands that talk to the daemon share."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import grpc
from click.core import ParameterSource
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from coordinator.cli.text import safe
from coordinator.cli.values import ADDRESSES
from txcoord.process.racing import first_success
from txcoord.v1 import monitor_pb2
from txcoord.wire.addresses import DEFAULT_ADDRESS
from txcoord.wire.credentials import Credentials, Tls
from txcoord.wire.grpc_link import bind, connection_fault, is_definite, open_channel

F = TypeVar("F", bound=Callable[..., Any])

NEEDS_ATTENTION = 3

_TIMEOUT_S = 10.0
_STREAM_TIMEOUT_S = 3600.0
_SEARCH_TIMEOUT_S = 3.0
_ABSENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_CHECK = health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name["Check"]
_STATUS = monitor_pb2.DESCRIPTOR.services_by_name["Monitor"].methods_by_name["GetStatus"]

_address_option = click.option(
    "--address",
    envvar="TXCOORD_ADDRESS",
    default=DEFAULT_ADDRESS,
    type=ADDRESSES,
    help="The daemon's gRPC address. Of several, the leader is asked.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None:
        context.meta.setdefault(__name__, {})[option.name] = value


def address_option(command: F) -> F:
    """Adds `--address`, and the options for the token and TLS, which `ask` picks up by itself."""
    file = {"type": click.Path(path_type=Path, readable=False), "metavar": "FILE"}
    options: dict[str, tuple[str, dict[str, Any]]] = {
        # The token itself has no flag, since other users can read a command line.
        "--token-file": ("Holds the token. Or set TXCOORD_TOKEN.", file),
        "--tls/--no-tls": ("[default: TLS off loopback, or with a file below]", {}),
        "--ca-file": ("The authorities that may vouch for the daemon.", file),
        "--cert-file": ("This caller's certificate, for mutual TLS.", file),
        "--key-file": ("Its key.", file),
        "--server-name": ("The name in the daemon's certificate.", {"metavar": "NAME"}),
    }
    for flag, (text, keywords) in reversed(options.items()):
        command = click.option(
            flag, help=text, default=None, expose_value=False, callback=_remember, **keywords
        )(command)
    return _address_option(command)


def run_group(group: click.Context, default: click.Command) -> None:
    """What was typed before a subcommand's name holds for that subcommand too."""
    if group.invoked_subcommand is None:
        group.invoke(default, **group.params)
        return
    given = {
        name: value
        for name, value in group.params.items()
        if group.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    group.default_map = {group.invoked_subcommand: given}


def _credentials() -> Credentials:
    context = click.get_current_context(silent=True)
    given = dict(context.meta.get(__name__, {})) if context else {}
    token, tls = given.pop("token_file", None), given.pop("tls", None)
    try:
        return Credentials(token, Tls(**given) if given and tls is not False else tls)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def ask(
    address: str, method: str, request: Message, receive: Callable[[Any], object] | None = None
) -> Any:
    """For a method that answers with a stream, `receive` is given each response."""
    credentials = _credentials()
    services: Any = request.DESCRIPTOR.file.services_by_name.values()
    [descriptor] = [m for service in services for m in service.methods if m.name == method]

    async def call() -> Any:
        async with open_channel(await _leader(address, credentials), credentials) as channel:
            rpc = bind(channel, descriptor)
            timeout_s = _STREAM_TIMEOUT_S if receive else _TIMEOUT_S
            answer = rpc(request, timeout=timeout_s, metadata=credentials.metadata())
            if receive is None:
                return await answer
            async for response in answer:
                receive(response)
            return None

    try:
        return asyncio.run(call())
    except grpc.aio.AioRpcError as error:
        if error.code() in _ABSENT and not is_definite(error.trailing_metadata()):
            raise _nobody_at(address, _fault(error, address.split(",")[0], credentials)) from None
        raise click.ClickException(safe(error.details() or error.code().name)) from None


async def _leader(addresses: str, credentials: Credentials) -> str:
    """Found by a health check, since a command that was cut off must not be sent again."""
    if "," not in addresses:
        return addresses

    reasons: dict[str, str] = {}

    async def check(address: str) -> str:
        async with open_channel(address, credentials) as channel:
            try:
                request = health_pb2.HealthCheckRequest()
                response = await bind(channel, _CHECK)(request, timeout=_SEARCH_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                raise ConnectionError(_fault(error, address, credentials)) from None
            if response.status == health_pb2.HealthCheckResponse.SERVING:
                return address
            reasons[address] = await _why_not_serving(channel, credentials)
        raise ConnectionError

    try:
        return await first_success(map(check, addresses.split(",")))
    except ExceptionGroup as group:
        if not reasons:
            causes = dict.fromkeys(map(str, group.exceptions))
            raise _nobody_at(addresses, "; ".join(causes)) from None
        each = (f"{a}: {reasons.get(a, 'It cannot be reached.')}" for a in addresses.split(","))
        raise click.ClickException(safe(f"No coordinator is serving. {' '.join(each)}")) from None


async def _why_not_serving(channel: grpc.aio.Channel, credentials: Credentials) -> str:
    """A health check gives no cause, and a refusal does."""
    request, metadata = monitor_pb2.GetStatusRequest(), credentials.metadata()
    try:
        report = await bind(channel, _STATUS)(request, timeout=_SEARCH_TIMEOUT_S, metadata=metadata)
    except grpc.aio.AioRpcError as error:
        if error.code() in _ABSENT and is_definite(error.trailing_metadata()):
            return error.details() or ""
        return "It is running, but is a standby or cannot open its log. Its output says which."
    return "It is stopping." if report.stopping else "It has only just begun to serve. Try again."


def _fault(error: grpc.aio.AioRpcError, address: str, credentials: Credentials) -> str:
    return connection_fault(error.details() or "", credentials.uses_tls(address))


def _nobody_at(address: str, cause: str) -> click.ClickException:
    return click.ClickException(
        f"No coordinator is serving at {address} ({cause}). Is `txcoord serve` running?"
    )


def confirm(consequence: str, yes: bool) -> None:
    """Says what will happen, and goes on only if the operator agrees."""
    click.echo(safe(consequence), err=True)
    if yes:
        return
    try:
        agreed = click.confirm("Go on?", err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise click.ClickException("Nothing was changed. To skip the question, pass --yes.")
