"""Joins an HTTP request to the transaction in its txcoord-context header."""

from collections.abc import Callable

from participant_sdk._base.errors import to_abort
from participant_sdk._context.scope import ambient_transaction
from participant_sdk._participant.joining import Joining
from participant_sdk._participant.participant import Participant
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._http import SAFE_METHODS, plain_text
from participant_sdk.integrations._incoming import Fault, NotJoined, fresh_scope, joined
from participant_sdk.integrations.asgi._ending import run_to_end
from participant_sdk.integrations.asgi._types import BODY_TYPES, App, Message, Receive, Scope, Send
from txcoord.wire import ids, limits
from txcoord.wire.failures import Failure

_HEADER = ids.HEADER_NAME.encode()
_MAX_HELD_BYTES = limits.MAX_VALUE_BYTES


class TransactionMiddleware:
    """Runs a request that has the header inside its transaction, and any other as it is.

    `require_header=True` refuses any other whose method may write. It may also be a function that
    says so for an ASGI scope. Background tasks are not part of the call.
    """

    def __init__(
        self,
        app: App,
        participant: Participant,
        *,
        require_header: bool | Callable[[Scope], bool] = False,
    ) -> None:
        self.app = app
        self._participant = participant
        self._require_header = require_header

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with fresh_scope():
            await self._serve(scope, receive, send)

    def _needs_header(self, scope: Scope) -> bool:
        required = self._require_header
        if not required or scope["type"] != "http" or ambient_transaction():
            return False
        return required(scope) if callable(required) else scope["method"] not in SAFE_METHODS

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = list(scope.get("headers", ()))
        values = [value.decode("latin-1") for name, value in headers if name.lower() == _HEADER]
        if not (values or self._needs_header(scope)):
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            reason = "A WebSocket cannot join a transaction."
            return await send({"type": "websocket.close", "code": 1008, "reason": reason})
        # The header is spent, and forwarding it would abort the transaction.
        scope["headers"] = [header for header in headers if header[0].lower() != _HEADER]
        try:
            async with joined(self._participant, values) as call:
                title = f"{scope['method']} {scope['path']} at {self._participant.name}"
                await run_to_end(self.app, scope, receive, _Response(call, send, title).send)
        except NotJoined as refusal:
            await _send_error(send, refusal.fault, str(refusal), refusal.failure)
        return None


class _Response:
    """Holds a successful response back until the call has finished, so that it can still fail."""

    def __init__(self, call: Joining, send: Send, title: str) -> None:
        self._call = call
        self._send = send
        self._title = title
        self._start: Message | None = None
        self._body = bytearray()
        self._is_settled = False
        self._is_replaced = False

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if self._is_replaced:
            return
        if self._is_settled or kind not in ("http.response.start", *BODY_TYPES):
            await self._send(message)
        elif kind == "http.response.start":
            await self._on_start(message)
        elif not message.get("more_body"):
            await self._on_last(message)
        elif kind != "http.response.body":
            await self._release()
            await self._send(message)
        elif chunk := message.get("body"):
            # Even a long response keeps its newest bytes, without which it cannot look complete.
            if len(self._body) > _MAX_HELD_BYTES or self._start is None:
                await self._release()
            self._body += chunk

    async def _on_start(self, start: Message) -> None:
        if start["status"] < 400:
            self._start = start
            return
        self._is_settled = True
        if failure := await self._call.fail(f"{self._title} answered {start['status']}."):
            start = {**start, "headers": [*start.get("headers", ()), _header(failure)]}
        await self._send(start)

    async def _on_last(self, last: Message) -> None:
        failure = await self._call.finish()
        self._is_settled = True
        if failure is None:
            await self._release()
            await self._send(last)
            return
        self._is_replaced = True
        if self._start is None:
            # The status has gone out. The server breaks off a response whose app raises.
            raise to_abort(failure)
        text = f"The transaction aborted: {to_abort(failure).reason.name}."
        await _send_error(self._send, Fault.ABORTED, text, failure)

    async def _release(self) -> None:
        start, body = self._start, bytes(self._body)
        self._start, self._body = None, bytearray()
        if start is not None:
            await self._send(start)
        if body:
            await self._send({"type": "http.response.body", "body": body, "more_body": True})


def _header(failure: Failure) -> tuple[bytes, bytes]:
    return _failure_header.NAME.encode(), _failure_header.encode(failure).encode()


async def _send_error(send: Send, fault: Fault, text: str, failure: Failure) -> None:
    headers, body = plain_text(text)
    headers.append(_header(failure))
    await send({"type": "http.response.start", "status": fault.value, "headers": headers})
    await send({"type": "http.response.body", "body": body})
