"""Makes the last message of a successful response mean that its handler has really finished.

In most frameworks it does. Starlette and FastAPI send it too soon: before the code that follows a
dependency's `yield`, and under `@app.middleware("http")` even for a stream that broke off. So
there it is held until the app returns, and background tasks are put off until it has been sent.
Where FastAPI's dependencies can be reached, they are ended at the first task instead, so that the
tasks still find the request's uploads open.

Starlette has no hook for that moment, so `BackgroundTask.__call__` is wrapped. Outside the
requests that are run here, it works as before.
"""

import asyncio
import functools
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from typing import Any

from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.integrations.asgi._types import BODY_TYPES, App, Message, Receive, Scope, Send

_Task = Callable[[], Coroutine[Any, Any, None]]

_MAX_LAYERS = 32

_current: ContextVar["_Ending | None"] = ContextVar("txcoord_ending", default=None)


async def run_to_end(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Background tasks run after the last `send`, in the transaction scope that it leaves."""
    if background := sys.modules.get("starlette.background"):
        _wrap(background.BackgroundTask)
    ending = _Ending(app, scope, receive, send)
    token = _current.set(ending)
    try:
        await app(scope, ending.receive, ending.send)
        await ending.release()
    finally:
        ending.is_over = True
        _current.reset(token)
    if ending.is_sent:
        for task, context in ending.put_off:
            context.run(scope_variable.set, ending.scope_after)
            await asyncio.create_task(task(), context=context)


def layers(app: object) -> list[object]:
    """The app, and those that it wraps."""
    apps = [app]
    while len(apps) < _MAX_LAYERS and (inner := getattr(apps[-1], "app", None)) is not None:
        apps.append(inner)
    return apps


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
    def __init__(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        self.is_over = False
        self.is_sent = False
        self.put_off: list[tuple[_Task, Context]] = []
        self._app = app
        self._scope = scope
        self._receive = receive
        self._send = send
        self._start: Message = {}
        self._last: Message | None = None
        self._body_bytes = 0
        self._caller_has_left = False
        self._transaction = ambient_transaction()
        self.scope_after = scope_variable.get()

    async def receive(self) -> Message:
        message = await self._receive()
        self._caller_has_left |= message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        self._body_bytes += len(message.get("body", b""))
        if message["type"] not in BODY_TYPES or message.get("more_body"):
            await self._send(message)
        elif self._start.get("status", 0) >= 400 or self._has_ended() or not self._is_starlette():
            await self._send_last(message)
        elif not self._may_be_cut_short():
            self._last = message

    def _has_ended(self) -> bool:
        """Inner middleware may have put a transaction of its own in this one's place."""
        return self._transaction is not None and self._transaction.is_closed

    def _is_starlette(self) -> bool:
        """It names itself in the scope, but middleware in between may have given it a copy."""
        apps = [self._scope.get("app"), *layers(self._app)]
        kinds = (kind for app in apps for kind in type(app).__mro__)
        return any(kind.__module__ == "starlette.applications" for kind in kinds)

    def _may_be_cut_short(self) -> bool:
        """Starlette cancels a stream whose caller leaves, and its middleware then ends the body."""
        headers = [(bytes(n).lower(), bytes(v)) for n, v in self._start.get("headers", ())]
        is_whole = (b"content-length", b"%d" % self._body_bytes) in headers
        return self._caller_has_left and not is_whole

    async def release(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            await self._send_last(last)

    async def _send_last(self, last: Message) -> None:
        await self._send(last)
        self.is_sent = True
        self.scope_after = scope_variable.get()

    async def run_in_background(self, task: _Task) -> None:
        if self._last is not None and (dependencies := self._scope.get("fastapi_inner_astack")):
            # FastAPI would finish them only after the background tasks.
            await dependencies.aclose()
            await self.release()
        if self.is_sent:
            # A server may hand this request's context on to the next, whose scope is its own.
            if ambient_transaction() is self._transaction:
                scope_variable.set(self.scope_after)
            await task()
        else:
            self.put_off.append((task, copy_context()))
