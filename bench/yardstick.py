"""Runs an outside reference script, so that results can be given as ratios within one run."""

import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from bench.load import Sample
from bench.repeats import Contender

MODES = ("textbook", "interactive", "one-shot")


def contender(script: Path, mode: str, concurrency: int) -> Contender:
    """The script prints one JSON object, with per_second, p50_ms and p99_ms."""
    return _contender(script, [mode, f"--concurrency={concurrency}"], ("p50_ms", "p99_ms"))


def on_databases(script: Path, urls: Sequence[str], concurrency: int) -> Contender:
    """The script makes its own tables, and prints one JSON object with per_second."""
    return _contender(
        script, [*urls, "one-trip", f"--concurrency={concurrency}", "--repeats=1"], ()
    )


def _contender(script: Path, arguments: list[str], latencies: Sequence[str]) -> Contender:
    async def run(seconds: float) -> Sample:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, str(script), *arguments, f"--seconds={seconds}"),
            stdout=asyncio.subprocess.PIPE,
        )
        output, _ = await process.communicate()
        if process.returncode:
            raise click.ClickException(f"{script} failed with exit code {process.returncode}.")
        try:
            result = json.loads(output)
            p50_ms, p99_ms = [result[name] for name in latencies] or (0, 0)
            return Sample(result["per_second"], p50_ms, p99_ms)
        except (ValueError, KeyError, TypeError):
            wanted = f"one JSON object with {', '.join(['per_second', *latencies])}"
            raise click.ClickException(f"{script} must print {wanted}.") from None

    # Each run is of new processes, which an earlier one cannot warm.
    return Contender(run, warm_up_s=0)
