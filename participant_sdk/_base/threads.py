"""Gets a call onto an event loop, from any thread."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any


def run_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *given: Any) -> None:
    """At once if this is that loop's thread. Otherwise soon, unless the loop has closed."""
    if asyncio._get_running_loop() is loop:
        function(*given)
    else:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(function, *given)
