"""Runs a saga's function where it can reach no event loop and no transaction's data.

Either would be used again in every replay, and could answer differently each time.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, cast

from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import Scope, scope_variable
from participant_sdk._participant.flows.history import History

_NO_LOOP = (
    "A saga's function may await only its flow. Use flow.sleep() for asyncio.sleep(), "
    "flow.parallel() for tasks and gather(), flow.wait(timeout=) for timeouts, and flow.step() "
    "for calls and all other I/O."
)
_NO_DATA = "A saga's function may not make calls or use data itself. Do that in a flow.step()."


class _Wall:
    """Stands in for an object. Any use parks the saga, even if the function catches the error."""

    # So that `current_transaction()` is None.
    id = ""

    def __init__(self, history: History, complaint: str) -> None:
        self._history = history
        self._complaint = complaint

    def __getattr__(self, name: str) -> NoReturn:
        self._history.refuse(self._complaint)


class _OneTurnLoop(_Wall):
    """Starts one task, which libraries expect to find, and does nothing else."""

    turn: Callable[[], None] | None = None

    def get_debug(self) -> bool:
        return False

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> None:
        if self.turn is not None:
            self._history.refuse(self._complaint)
        self.turn = lambda: context.run(callback, *arguments)


def context_for(history: History) -> contextvars.Context:
    context = contextvars.copy_context()
    context.run(scope_variable.set, Scope(cast(LocalTransaction, _Wall(history, _NO_DATA))))
    return context


def run(coroutine: Coroutine[Any, Any, Any], history: History) -> Any:
    """To its end, at once, and from outside any task. Returns or raises as it does."""
    endings: list[tuple[Any, BaseException | None]] = []

    async def drive() -> None:
        try:
            coroutine.send(None)
            history.depart(_NO_LOOP)
            with contextlib.suppress(RuntimeError):
                coroutine.close()
            endings.append((None, None))
        except StopIteration as stop:
            endings.append((stop.value, None))
        except BaseException as error:
            endings.append((None, error))

    outer, loop = asyncio._get_running_loop(), _OneTurnLoop(history, _NO_LOOP)
    stand_in = cast(asyncio.AbstractEventLoop, loop)
    asyncio._set_running_loop(stand_in)
    try:
        asyncio.Task(drive(), loop=stand_in)
        cast(Callable[[], None], loop.turn)()
    finally:
        asyncio._set_running_loop(outer)
    [(result, error)] = endings
    if error is not None:
        raise error
    return result
