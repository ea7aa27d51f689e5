"""Runs contenders in turns, and sums up their repeats."""

import statistics
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import click

from bench.load import Sample

# Runs for so many seconds.
Run = Callable[[float], Awaitable[Sample]]
Results = dict[str, list[Sample]]


class Contender(NamedTuple):
    run: Run
    # If it needs another warm-up than the rest.
    warm_up_s: float | None = None


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])


@dataclass(frozen=True)
class Plan:
    seconds: float
    repeats: int

    async def interleave(self, contenders: Mapping[str, Contender]) -> Results:
        """They take turns, so that a drift in the machine's speed falls on all of them."""
        for name, (run, warm_up_s) in contenders.items():
            if warm_up_s is None:
                warm_up_s = min(self.seconds / 2, 1.0)
            if warm_up_s:
                progress(f"warm-up  {name}")
                await run(warm_up_s)
        results: Results = {name: [] for name in contenders}
        for number in range(1, self.repeats + 1):
            for name, contender in contenders.items():
                results[name].append(sample := await contender.run(self.seconds))
                progress(f"{number} of {self.repeats}   {name}: {sample.per_second:,.0f}/s")
        return results


def progress(text: str) -> None:
    click.echo(text, err=True)


def ratio(ours: list[Sample], theirs: list[Sample], field: str = "per_second") -> Spread:
    """Each repeat is compared with the one that ran beside it."""
    pairs = [(getattr(a, field), getattr(b, field)) for a, b in zip(ours, theirs, strict=True)]
    if not all(base for _, base in pairs):
        raise click.ClickException("A run committed nothing. Give it more --seconds.")
    return Spread.of(value / base for value, base in pairs)


def summarize(results: Results) -> list[dict[str, Any]]:
    """A row of medians for each contender. Counts are totals."""

    def median(samples: list[Sample], field: str) -> float:
        return Spread.of(getattr(sample, field) for sample in samples).median

    rows = []
    for name, samples in results.items():
        rate = Spread.of(sample.per_second for sample in samples)
        rows.append(
            {
                "name": name,
                "per_second": round(rate.median),
                "lowest": round(rate.low),
                "highest": round(rate.high),
                "p50_ms": round(median(samples, "p50_ms"), 2),
                "p99_ms": round(median(samples, "p99_ms"), 2),
                "aborts": sum(sample.aborts for sample in samples),
                "refusals": sum(sample.refusals for sample in samples),
                "repeats": [asdict(sample) for sample in samples],
            }
        )
    return rows
