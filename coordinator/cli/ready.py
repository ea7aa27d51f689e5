"""`txcoord ready`."""

import http.client
import ssl

import click

from coordinator.cli.serve import serve_options
from txcoord.wire.addresses import join_address, split_address

_TIMEOUT_S = 3.0
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def ready(options: tuple[str, ...]) -> None:
    """Exit with 0 if the daemon on this machine is ready or stands by. A container's health check.

    It finds the daemon by the same OPTIONS, variables and file as `serve`.
    """
    settings = serve_options(list(options))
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
    click.echo(state)
