"""Keeps waiting threads from using up a pool that the application did not make (rule 27).

A transaction that async code began takes a thread for each blocking step, from asyncio's pool or
from AnyIO's, which FastAPI uses. Were they all to wait for what it holds, it could not go on. So
while one waits, its pool may run one more. Neither has a public way from a thread to its pool.
"""

import asyncio
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any

MAX_STAND_INS = 512

# Adds this many threads to a pool's limit.
Resize = Callable[[int], None]

_lock = threading.Lock()
_count = 0


def _forget() -> None:
    """A forked child has none of its parent's threads."""
    global _lock, _count
    _lock, _count = threading.Lock(), 0


os.register_at_fork(after_in_child=_forget)


def pool_of_this_thread() -> Resize | None:
    """None unless it is a loop's own executor, or AnyIO's pool."""
    thread: Any = threading.current_thread()
    try:
        if thread.name.startswith(("asyncio_", "uvloop_")) and type(thread._args[0]) is weakref.ref:
            executor: Any = thread._args[0]()
            return partial(_resize_executor, executor, executor._shutdown_lock)
        if thread.name == "AnyIO worker thread" and _anyio_can_grow():
            token = sys.modules["anyio._core._eventloop"].threadlocals.current_token
            loop = getattr(token, "native_token", token)
            return partial(_resize_anyio, loop.call_soon_threadsafe)
    except (AttributeError, ImportError, LookupError, TypeError):
        # It only has such a name.
        pass
    return None


@cache
def _anyio_can_grow() -> bool:
    """In these versions a limit that is raised leaves its waiters queued, and all later ones."""
    return not metadata.version("anyio").startswith(("4.0.", "4.1."))


def are_used_up() -> bool:
    return _count >= MAX_STAND_INS


def stand_in(resize: Resize | None) -> Callable[[], None] | None:
    """From any thread. If the pool has grown, returns what to call when the wait is over."""
    if resize is None or are_used_up():
        return None
    _change(resize, 1)
    return partial(_change, resize, -1)


def _change(resize: Resize, by: int) -> None:
    global _count
    # The loop may have closed, or the system may have no thread left.
    with _lock, contextlib.suppress(RuntimeError):
        _count += by
        resize(by)


def _resize_executor(executor: Any, lock: threading.Lock, by: int) -> None:
    with lock:
        executor._max_workers += by
        # All at once, since a busy executor overcounts its idle threads, and would start none.
        while len(executor._threads) < executor._max_workers and not executor._shutdown:
            executor._adjust_thread_count()


def _resize_anyio(call_on_its_loop: Callable[[Callable[[], object]], object], by: int) -> None:
    from anyio import to_thread

    async def resize() -> None:
        to_thread.current_default_thread_limiter().total_tokens += by

    call_on_its_loop(lambda: asyncio.create_task(resize()))
