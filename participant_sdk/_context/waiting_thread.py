"""Runs the application's blocking code for a task, best on the thread that waits for that task."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# For each task that a thread is blocked on: how to give that thread something to run.
waiting: dict[asyncio.Task[Any], Callable[[Callable[[], None]], None]] = {}


async def call(function: Callable[[], T]) -> T:
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            # A future cannot carry StopIteration.
            is_stop = isinstance(error, StopIteration)
            future.set_exception(RuntimeError("It raised StopIteration.") if is_stop else error)
        except BaseException as error:
            future.set_exception(RuntimeError(f"It was ended by {type(error).__name__}."))
            raise

    if give := waiting.get(asyncio.current_task()):  # type: ignore[arg-type]
        give(run)
    else:
        # Not the loop's own threads, which may all be waiting for their commits.
        threading.Thread(target=run, name="txcoord-after-commit").start()
    return await asyncio.shield(asyncio.wrap_future(future))
