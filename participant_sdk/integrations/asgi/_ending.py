"""Makes the last message of a successful response mean that its handler has really finished.

In most frameworks it does. Starlette and FastAPI send it too soon: before the code that follows a
dependency's `yield`, and under `@app.middleware("http")` even for a stream that broke off. So
there it is held until the app returns, or until its first background task is about to start.

Starlette has no hook for that moment, so `BackgroundTask.__call__` is wrapped. Outside the
requests that are run here, it works as before.
"""

import functools
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from participant_sdk._context import scope_variable
from participant_sdk.integrations.asgi._types import BODY_TYPES, App, Message, Receive, Scope, Send

_Task = Callable[[], Awaitable[None]]

_current: ContextVar["_Ending | None"] = ContextVar("txcoord_ending", default=None)


async def run_to_end(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Background tasks run after the last `send`, in the transaction scope that it leaves."""
    if background := sys.modules.get("starlette.background"):
        _wrap(background.BackgroundTask)
    ending = _Ending(scope, receive, send)
    token = _current.set(ending)
    try:
        await app(scope, ending.receive, ending.send)
        await ending.release()
    finally:
        ending.is_over = True
        _current.reset(token)
    if ending.is_sent:
        for task in ending.early_tasks:
            await task()


@functools.cache
def _wrap(task_class: Any) -> None:
    original = task_class.__call__

    @functools.wraps(original)
    async def call(task: object) -> None:
        ending = _current.get()
        if ending is None or ending.is_over:
            await original(task)
        else:
            await ending.run_in_background(functools.partial(original, task))

    task_class.__call__ = call


class _Ending:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.is_over = False
        self.is_sent = False
        # Those that started before the response was complete, as middleware may let them.
        self.early_tasks: list[_Task] = []
        self._scope = scope
        self._receive = receive
        self._send = send
        self._start: Message = {}
        self._last: Message | None = None
        self._caller_has_left = False
        self._scope_after = scope_variable.get()

    async def receive(self) -> Message:
        message = await self._receive()
        self._caller_has_left |= message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        if not _is_last(message):
            await self._send(message)
        elif self._start.get("status", 0) >= 400 or not _is_starlette(self._scope.get("app")):
            await self._send_last(message)
        elif not self._may_be_cut_short():
            self._last = message

    def _may_be_cut_short(self) -> bool:
        """Starlette cancels a stream whose caller leaves, and its middleware then ends the body."""
        names = [bytes(name).lower() for name, _ in self._start.get("headers", ())]
        return self._caller_has_left and b"content-length" not in names

    async def release(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            await self._send_last(last)

    async def _send_last(self, last: Message) -> None:
        await self._send(last)
        self.is_sent = True
        self._scope_after = scope_variable.get()

    async def run_in_background(self, task: _Task) -> None:
        if self._last is not None:
            # FastAPI would finish its dependencies only after the background tasks.
            if dependencies := self._scope.get("fastapi_inner_astack"):
                await dependencies.aclose()
            await self.release()
        if self.is_sent:
            scope_variable.set(self._scope_after)
            await task()
        else:
            self.early_tasks.append(task)


def _is_last(message: Message) -> bool:
    return message["type"] in BODY_TYPES and not message.get("more_body")


def _is_starlette(app: object) -> bool:
    return any(kind.__module__.startswith("starlette.") for kind in type(app).__mro__)
