"""What the commands that talk to the daemon share."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from typing import Any

import click
import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich.console import Console
from rich.table import Table
from rich.text import Text

from coordinator.cli.values import Address
from txcoord.grpc_link import DEFAULT_ADDRESS, bind, open_channel
from txcoord.v1 import operator_pb2

_TIMEOUT_S = 10.0
_OPERATOR = operator_pb2.DESCRIPTOR.services_by_name["Operator"]

address_option = click.option(
    "--address",
    envvar="TXCOORD_ADDRESS",
    default=DEFAULT_ADDRESS,
    type=Address(),
    help="The daemon's gRPC address.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def ask(address: str, method: str, request: Message, service: ServiceDescriptor = _OPERATOR) -> Any:
    descriptor = service.methods_by_name[method]

    async def call() -> Any:
        async with open_channel(address) as channel:
            return await bind(channel, descriptor)(request, timeout=_TIMEOUT_S)

    try:
        return asyncio.run(call())
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            message = f"No coordinator is serving at {address}. Is `txcoord serve` running?"
            raise click.ClickException(message) from None
        raise click.ClickException(error.details() or error.code().name) from None


def print_json(message: Message) -> None:
    fields = MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    click.echo(json.dumps(fields, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        # Text, so that nothing in a name is read as markup.
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    # Off a terminal nothing is folded, so that each row stays one line for grep.
    Console(width=console.width if console.is_terminal else 10_000).print(table)
