"""Runs an outside reference script, so that results can be given as ratios within one run."""

import asyncio
import json
import sys
from pathlib import Path


async def measure(script: Path, mode: str, concurrency: int, seconds: float) -> dict[str, float]:
    """The script prints one JSON object, with per_second, p50_ms and p99_ms."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, script, mode, f"--concurrency={concurrency}", f"--seconds={seconds}"),
        stdout=asyncio.subprocess.PIPE,
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise RuntimeError(f"{script} failed with exit code {process.returncode}.")
    result: dict[str, float] = json.loads(output)
    return result
