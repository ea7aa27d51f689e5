"""Tries several hosts at once, so that a silent one delays nobody."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def first_success(
    attempts: Iterable[Coroutine[Any, Any, T]],
    discard: Callable[[T], Awaitable[object]] | None = None,
    is_final: Callable[[BaseException], bool] = lambda _: False,
) -> T:
    """Cancels the rest, and discards any other result.

    Raises a final error at once. If all fail, raises an ExceptionGroup in the attempts' order.
    """
    tasks = [asyncio.create_task(attempt) for attempt in attempts]
    winner, pending = None, set(tasks)
    try:
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if winner := next(filter(_has_succeeded, tasks), None):
                return winner.result()
            for task in done:
                if (error := task.exception()) and is_final(error):
                    raise error
        errors = [error for task in tasks if isinstance(error := task.exception(), Exception)]
        raise ExceptionGroup("Every attempt failed.", errors)
    finally:
        for task in tasks:
            if task is not winner:
                task.cancel()
                cleanup = asyncio.create_task(_clean_up(task, discard))
                _cleanups.add(cleanup)
                cleanup.add_done_callback(_cleanups.discard)


# Not awaited, since a cancellation during that wait would leak the winner.
_cleanups: set[asyncio.Task[None]] = set()


async def _clean_up(
    task: asyncio.Task[T], discard: Callable[[T], Awaitable[object]] | None
) -> None:
    await asyncio.wait([task])
    if _has_succeeded(task) and discard is not None:
        await discard(task.result())


def _has_succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None
