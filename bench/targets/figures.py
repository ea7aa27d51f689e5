"""What a row of the targets yields, as it is kept in JSON."""

from dataclasses import dataclass, field
from typing import Any

from bench.load import Sample
from bench.repeats import Results, Spread, ratio, summarize


@dataclass
class Figure:
    what: str
    value: Spread
    # How to print the value, such as "{:.0%}".
    form: str
    # The measurements that it rests on.
    basis: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool | None:
        """None if it has no target."""
        if self.at_least is not None:
            return self.value.median >= self.at_least
        return None if self.at_most is None else self.value.median <= self.at_most


@dataclass
class Row:
    figures: list[Figure] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    audit_faults: list[str] = field(default_factory=list)
    # By file name, what each shows.
    plots: dict[str, str] = field(default_factory=dict)
    # How it was run.
    delays: str = ""
    machine: str = ""
    repeats: int = 0
    seconds: float = 0.0

    def keep(self, results: Results) -> Results:
        self.results += summarize(results)
        return results


def rate(what: str, samples: list[Sample]) -> Figure:
    p50_ms = Spread.of(sample.p50_ms for sample in samples).median
    p99_ms = Spread.of(sample.p99_ms for sample in samples).median
    basis = f"p50 {p50_ms:,.1f} ms, p99 {p99_ms:,.1f} ms"
    return Figure(what, Spread.of(sample.per_second for sample in samples), "{:,.0f}/s", basis)


def share(
    what: str, ours: list[Sample], theirs: list[Sample], at_least: float | None = None
) -> Figure:
    medians = [Spread.of(sample.per_second for sample in side).median for side in (ours, theirs)]
    basis = "{:,.0f}/s against {:,.0f}/s".format(*medians)
    return Figure(what, ratio(ours, theirs), "{:.0%}", basis, at_least)


def growth(what: str, large: list[float], small: list[float], unit: str, at_most: float) -> Figure:
    value = Spread.of(a / b for a, b in zip(large, small, strict=True))
    basis = f"{Spread.of(large).median:,.2f} {unit} against {Spread.of(small).median:,.2f} {unit}"
    return Figure(what, value, "{:.2f}x", basis, at_most=at_most)
