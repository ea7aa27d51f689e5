"""Runs an outside reference script, so that results can be given as ratios within one run."""

import asyncio
import json
import sys
from pathlib import Path

import click

from bench.load import Sample
from bench.repeats import Contender

MODES = ("textbook", "interactive", "one-shot")


def contender(script: Path, mode: str, concurrency: int) -> Contender:
    """The script prints one JSON object, with per_second, p50_ms and p99_ms."""

    async def run(seconds: float) -> Sample:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, script, mode, f"--concurrency={concurrency}", f"--seconds={seconds}"),
            stdout=asyncio.subprocess.PIPE,
        )
        output, _ = await process.communicate()
        if process.returncode:
            raise click.ClickException(f"{script} failed with exit code {process.returncode}.")
        try:
            result = json.loads(output)
            return Sample(result["per_second"], result["p50_ms"], result["p99_ms"])
        except (ValueError, KeyError, TypeError):
            wanted = "one JSON object with per_second, p50_ms and p99_ms"
            raise click.ClickException(f"{script} must print {wanted}.") from None

    # Each run is of new processes, which an earlier one cannot warm.
    return Contender(run, warm_up_s=0)
