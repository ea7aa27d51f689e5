"""Runs clean-up as the process exits, while thread pools still work. By `atexit` they do not."""

# The hooks run last first, so this module's must be registered before ours.
import concurrent.futures.thread  # noqa: F401
import contextlib
import os
import threading
from collections.abc import Callable

# Each may remove itself.
callbacks: dict[Callable[[], None], None] = {}


def _run() -> None:
    with contextlib.ExitStack() as stack:
        for callback in list(callbacks):
            stack.callback(callback)


threading._register_atexit(_run)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=callbacks.clear)
