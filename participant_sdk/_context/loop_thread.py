"""Lets blocking code use the SDK, whose work all happens on event loops.

`run` and `entered` work on any loop in another thread. Both carry the ambient transaction along,
and cancel their work if the waiting thread is interrupted, as by Ctrl-C.
"""

import asyncio
import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar, cast

import uvloop

from participant_sdk._base.connection import Connection
from participant_sdk._base.logs import logger
from participant_sdk._base.stand_ins import pool_of_this_thread, stand_in
from participant_sdk._context import waiting_thread
from participant_sdk._context.scope import Scope, ambient, ambient_transaction, scope_variable
from txcoord.process import forking

T = TypeVar("T")

# How long an interrupted thread waits for its cancelled work to clean up.
_CLEAN_UP_S = 2.0
_LOOP_CHECK_S = 0.5
# A thread that waits for longer gets a stand-in.
_BRIEF_S = 0.02

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None

# In a coroutine that a blocking call started: the loop of the caller's thread, and that call.
_blocked: "ContextVar[tuple[asyncio.AbstractEventLoop, BlockingCall[Any]] | None]" = ContextVar(
    "txcoord_blocked", default=None
)


def background_loop() -> asyncio.AbstractEventLoop:
    """The process's one loop for blocking callers. Its thread starts on first use."""
    global _loop
    forking.check()
    with _lock:
        if _loop is None:
            loop = uvloop.new_event_loop()
            loop.set_exception_handler(_report)
            threading.Thread(target=_serve, args=[loop], name="txcoord", daemon=True).start()
            _loop = loop
        return _loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            # One task's exit must not strand every thread that waits on the loop.
            logger.exception("A task tried to end the process.")


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # All loops take turns to deliver gRPC's events. The last one of a closed channel may be for
    # a loop that has since closed too, and nobody waits for it.
    is_stray = str(context.get("exception")) == "Event loop is closed"
    if not (is_stray and "PollerCompletionQueue" in context["message"]):
        loop.default_exception_handler(context)


def _forget_loop() -> None:
    """A forked child has none of its parent's threads."""
    global _lock, _loop
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_loop)


def run(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Blocks until `coroutine` has run on `loop`."""
    with BlockingCall[T](loop) as call:
        call.start(coroutine)
        return call.result()


async def on_loop(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Awaits `coroutine` on `loop`, which may be another thread's. Under `at_once` it blocks."""
    here = asyncio._get_running_loop()
    if here is loop:
        return await coroutine
    if here is None:
        return run(coroutine, loop)
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


def loop_for(connection: Connection) -> asyncio.AbstractEventLoop:
    """Where the running code waits for the coordinator."""
    return asyncio._get_running_loop() or connection.home or background_loop()


def drive(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """`at_once`, unless this thread runs an event loop of its own. Then it is `run`."""
    return at_once(coroutine) if asyncio._get_running_loop() is None else run(coroutine, loop)


def blocked_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that stands still until the running code returns, if there is one."""
    blocked = _blocked.get()
    return blocked[0] if blocked is not None and blocked[1]._is_running else None


def at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs one on this thread. It may wait for an event loop only by `on_loop`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise RuntimeError(f"{coroutine!r} waited for the event loop.")


class AtOnce(Generic[T]):
    """`async with manager`, by `at_once`."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        return at_once(self._manager.__aenter__())

    def __exit__(self, *ending: Any) -> None:
        at_once(self._manager.__aexit__(*ending))


@contextlib.contextmanager
def entered(
    manager: AbstractAsyncContextManager[T], loop: asyncio.AbstractEventLoop
) -> Iterator[T]:
    """`async with manager` on `loop`, around a blocking body that gets the scope it sets up."""

    async def hold() -> None:
        value = await manager.__aenter__()
        try:
            error = await call.hand_over(value)
        except asyncio.CancelledError as cancelled:
            error = cancelled
        # Not raised here: a KeyboardInterrupt would stop the loop.
        await manager.__aexit__(None if error is None else type(error), error, None)

    with BlockingCall[None](loop) as call:
        call.start(hold())
        turn = call.next_turn()
        if turn is None:
            raise RuntimeError("The block ended before it began.")
        try:
            with ambient(turn.scope):
                yield turn.value
        except BaseException as error:
            call.hand_back(turn, error)
            call.result()
            raise
        call.hand_back(turn, None)
        call.result()


class Turn(NamedTuple):
    """A moment at which a coroutine waits for its thread."""

    value: Any
    scope: Scope
    answer: asyncio.Future[Any]


class BlockingCall(contextlib.AbstractContextManager["BlockingCall[T]"], Generic[T]):
    """A coroutine that takes turns with a blocked thread. Leaving the `with` cancels it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._turns: queue.SimpleQueue[Turn | Callable[[], None] | None] = queue.SimpleQueue()
        # Set on the loop, ahead of anything else that this sends there.
        self._task: asyncio.Task[T]
        self._is_running = False

    def __exit__(self, *_: object) -> None:
        if self._is_running and self._can_be_served():
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            with contextlib.suppress(queue.Empty):
                while self._turns.get(timeout=_CLEAN_UP_S) is not None:
                    pass

    def start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        here = asyncio._get_running_loop()

        def begin() -> None:
            if here is not None:
                _blocked.set((here, self))
            self._task = self._loop.create_task(coroutine)
            waiting_thread.waiting[self._task] = self._turns.put
            self._task.add_done_callback(end)

        def end(task: asyncio.Task[T]) -> None:
            del waiting_thread.waiting[task]
            self._turns.put(None)

        try:
            forking.check()
            self._check_thread()
        except RuntimeError:
            coroutine.close()
            raise
        self._is_running = True
        self._loop.call_soon_threadsafe(begin)

    def _can_be_served(self) -> bool:
        return not (self._loop.is_closed() or forking.is_tainted() or sys.is_finalizing())

    def _check_thread(self) -> None:
        transaction = ambient_transaction()
        here = asyncio._get_running_loop()
        if here is self._loop or (transaction is not None and here is transaction.loop):
            raise RuntimeError(
                "This call would block the event loop that has to serve it. In an `async def`, "
                "use the async form, or move the call to asyncio.to_thread()."
            )

    async def hand_over(self, value: object = None) -> Any:
        """For the coroutine: gives the thread a turn, and returns what it hands back."""
        turn = Turn(value, scope_variable.get(), self._loop.create_future())
        self._turns.put(turn)
        return await turn.answer

    def hand_back(self, turn: Turn, answer: object) -> None:
        def resume() -> None:
            if not turn.answer.done():
                turn.answer.set_result(answer)

        forking.check()
        self._loop.call_soon_threadsafe(resume)

    def next_turn(self) -> Turn | None:
        """Blocks until the thread's turn. Once the coroutine has ended: None, or its error."""
        while self._is_running:
            turn = self._wait()
            if turn is None:
                self._is_running = False
            elif callable(turn):
                turn()
            else:
                return turn
        self._task.result()
        return None

    def _wait(self) -> Turn | Callable[[], None] | None:
        end_stand_in, wait_s = None, _BRIEF_S
        try:
            while True:
                try:
                    return self._turns.get(timeout=wait_s)
                except queue.Empty:
                    wait_s = _LOOP_CHECK_S
                if not self._can_be_served():
                    raise RuntimeError("The event loop ended during the call.")
                end_stand_in = end_stand_in or stand_in(pool_of_this_thread())
        finally:
            if end_stand_in is not None:
                end_stand_in()

    def result(self) -> T:
        self.next_turn()
        return self._task.result()
