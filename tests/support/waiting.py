"""Tests wait on conditions, never for a fixed time."""

import asyncio
import inspect
import time

# Generous, since it only bounds a failure.
PATIENCE_S = 60


async def until(condition, patience_s=PATIENCE_S):
    """Polls a plain or async function, and returns its first true result."""
    deadline_s = time.monotonic() + patience_s
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline_s:
            raise AssertionError(f"Still false after {patience_s} s: {_describe(condition)}")
        await asyncio.sleep(0.01)


def _describe(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
