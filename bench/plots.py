"""The plots. Matplotlib is slow to import, so it waits until one is drawn."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from bench.load import Sample
from bench.repeats import Spread

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_latency(curves: Mapping[str, Sequence[list[Sample]]], file: Path | BinaryIO) -> None:
    """Each point is one load's repeats. An open loop stands at the rate that it was offered."""
    from matplotlib.ticker import LogLocator

    panels = _panels(2)
    latency, commits = panels
    for number, (name, points) in enumerate(curves.items()):
        color = f"C{number}"
        loads = [Spread.of(s.offered_per_second or s.per_second for s in p).median for p in points]
        p50s = [Spread.of(s.p50_ms for s in point) for point in points]
        p99s = [Spread.of(s.p99_ms for s in point) for point in points]
        _line(latency, loads, p50s, f"{name}, p50", "-", color)
        _line(latency, loads, p99s, f"{name}, p99", "--", color)
        rates = [Spread.of(s.per_second for s in point) for point in points]
        _line(commits, loads, rates, name, "-", color)
    latency.set(yscale="log", ylabel="Latency of commits, ms")
    latency.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    latency.yaxis.set_major_formatter("{x:,g}")
    latency.minorticks_off()
    commits.set(ylabel="Commits a second", ylim=(0, None))
    _save(panels, "Load, transactions a second", file)


def plot_memory(times_s: Sequence[float], sizes_mib: Mapping[str, list[float]], file: Path) -> None:
    [panel] = _panels(1)
    for name, sizes in sizes_mib.items():
        panel.plot(times_s, sizes, label=name)
    panel.set(ylabel="Resident memory, MiB", ylim=(0, 1.3 * max(map(max, sizes_mib.values()))))
    _save([panel], "Seconds under load", file)


def _panels(count: int) -> list["Axes"]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    return [figure.add_subplot(1, count, number + 1) for number in range(count)]


def _line(
    panel: "Axes", x: list[float], y: list[Spread], label: str, style: str, color: str
) -> None:
    bars = [[s.median - s.low for s in y], [s.high - s.median for s in y]]
    medians = [spread.median for spread in y]
    panel.errorbar(x, medians, bars, fmt=f"o{style}", ms=4, label=label, color=color)


def _save(panels: list["Axes"], x_label: str, file: Path | BinaryIO) -> None:
    for panel in panels:
        panel.set(xlabel=x_label, xlim=(0, None))
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small")
    figure = panels[0].get_figure(root=True)
    if figure is not None:
        figure.savefig(file, format="png", dpi=100)
