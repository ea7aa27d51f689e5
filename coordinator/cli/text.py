"""Text for a terminal."""

import json
from collections.abc import Iterable, Sequence

import click
import msgspec
from google.protobuf.message import Message
from rich.console import Console
from rich.table import Table
from rich.text import Text

from coordinator.server.web.pages import to_dict
from txcoord.wire.failures import printable


def safe(text: str, width: int = 2_000) -> str:
    """Users' text, with nothing that a terminal would act on."""
    return printable(text if len(text) <= width else f"{text[: width - 3]}...")


def duration(milliseconds: float) -> str:
    for unit, size_ms in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000)):
        if milliseconds >= size_ms:
            return f"{milliseconds / size_ms:.1f}{unit}"
    return f"{milliseconds:.0f}ms"


def print_facts(facts: dict[str, object]) -> None:
    """Leaves out those that are empty."""
    width = max(map(len, facts)) + 2
    for title, text in facts.items():
        if text:
            click.echo(f"{title + ':':<{width}}{safe(str(text))}")


def print_json(report: Message | dict[str, object]) -> None:
    plain = to_dict(report) if isinstance(report, Message) else msgspec.to_builtins(report)
    click.echo(json.dumps(plain, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        # Text, so that nothing in a name is read as markup.
        table.add_row(*(Text(safe(str(cell))) for cell in row))
    console = Console()
    # Off a terminal nothing is folded, so that each row stays one line for grep.
    Console(width=console.width if console.is_terminal else 10_000).print(table)
