"""The table of figures, made from the JSON that `targets` wrote."""

import os
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from bench.targets.figures import Figure, Row
from bench.targets.rows import ROWS

_BEGIN, _END = "<!-- figures -->\n", "<!-- end of figures -->\n"
_VERDICTS = {True: "met", False: "**missed**", None: ""}


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--into",
    "page",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Replace the figures in this Markdown page.",
)
def table(folder: Path, page: Path | None) -> None:
    """Prints the figures that `targets` kept in a folder."""
    paths = [folder / f"{name}{suffix}.json" for suffix in ("", "-delayed") for name in ROWS]
    rows = [_read(path) for path in paths if path.exists()]
    if not rows:
        raise click.ClickException(
            f"{folder} has no figures. Run: python -m bench targets {folder}"
        )
    if page is None:
        click.echo(markdown(rows))
        return
    before, _, rest = page.read_text().partition(_BEGIN)
    _, found, after = rest.partition(_END)
    if not found:
        raise click.ClickException(f"{page} needs the lines {_BEGIN.strip()} and {_END.strip()}.")
    plots = Path(os.path.relpath(folder, page.parent))
    images = [f"\n![{text}]({plots / name})\n" for row in rows for name, text in row.plots.items()]
    page.write_text(f"{before}{_BEGIN}{markdown(rows)}\n{''.join(images)}{_END}{after}")


def _read(path: Path) -> Row:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Row)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{path} is damaged ({error}). Run its row again.") from None


def markdown(rows: Sequence[Row]) -> str:
    lines = [
        "| Figure | Median | Lowest to highest | From | Target | |",
        "|---|---|---|---|---|---|",
    ]
    delays = ""
    for row in rows:
        if row.delays != delays:
            delays = row.delays
            lines.append(f"| **With {delays}** | | | | | |")
        lines += [f"| {' | '.join(_cells(figure, row))} |" for figure in row.figures]
    conditions = dict.fromkeys(
        f"{row.repeats} repeats of {row.seconds:g} s on {row.machine}." for row in rows
    )
    return "\n".join([*lines, "", *conditions])


def _cells(figure: Figure, row: Row) -> list[str]:
    show, (median, low, high) = figure.form.format, figure.value
    target, verdict = "", _VERDICTS[figure.is_met]
    if row.delays:
        # The targets are set for the machine as it is.
        verdict = ""
    elif figure.at_least is not None:
        target = f"at least {show(figure.at_least)}"
    elif figure.at_most is not None:
        target = f"at most {show(figure.at_most)}"
    if row.audit_faults:
        verdict = "**audit failed**"
    spread = f"{show(low)} to {show(high)}" if low != high else ""
    return [figure.what, show(median), spread, figure.basis, target, verdict]
