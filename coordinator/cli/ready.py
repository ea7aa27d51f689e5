"""`txcoord ready`."""

import http.client
import ssl
from typing import Any

import click
from click.core import ParameterSource
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from coordinator.cli.remote import address_option, ask
from coordinator.cli.serve import serve_options
from txcoord.wire.addresses import join_address, split_address

_TIMEOUT_S = 3.0
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("options", metavar="[SERVE_OPTIONS]...", nargs=-1, type=click.UNPROCESSED)
@address_option
@click.pass_context
def ready(context: click.Context, /, options: tuple[str, ...], address: str) -> None:
    """Exit with 0 if the daemon is ready.

    It finds the daemon on this machine by the same options, variables and file as `serve`, and a
    standby passes too. With the flag --address it asks as a client would, and only a leader passes.
    """
    # The variable is for clients, and a health check must not ask some other daemon.
    if context.get_parameter_source("address") is not ParameterSource.COMMANDLINE:
        click.echo(_local_state(serve_options(list(options))))
    elif options:
        raise click.UsageError(f"--address does not go with {options[0]}. Give one of them.")
    elif ask(address, "Check", HealthCheckRequest()).status == HealthCheckResponse.SERVING:
        click.echo("ready")
    else:
        raise click.ClickException(f"The daemon at {address} stands by, or is not ready.")


def _local_state(settings: dict[str, Any]) -> str:
    host, port = split_address(settings["http_listen"])
    host = _WILDCARDS.get(host, host)
    connection = http.client.HTTPConnection(host, port, timeout=_TIMEOUT_S)
    if settings["tls_cert"]:
        # The certificate is for the name that others use, and this request holds no secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=context)
    try:
        connection.request("GET", "/readyz")
        state = connection.getresponse().read(100).decode(errors="replace").strip()
    except (OSError, http.client.HTTPException) as error:
        raise click.ClickException(f"No answer from {join_address(host, port)}: {error}") from None
    finally:
        connection.close()
    if state not in ("ready", "standby"):
        raise click.ClickException("The daemon is running, but not ready.")
    return state
