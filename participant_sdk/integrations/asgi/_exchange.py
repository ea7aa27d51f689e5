"""Hands an ASGI app's messages to the attempt that it runs in."""

from participant_sdk._base.errors import to_abort
from participant_sdk._context.scope import ambient, scope_variable
from participant_sdk.integrations._incoming import cut_short
from participant_sdk.integrations._serving.answers import Rejected, Response
from participant_sdk.integrations._serving.attempt import Attempt
from participant_sdk.integrations.asgi._ending import run_to_end
from participant_sdk.integrations.asgi._types import BODY_TYPES, App, Message, Receive, Scope, Send
from txcoord.wire import limits


class Exchange:
    """Holds a successful response back until its attempt has ended, so that it can still fail.

    With `may_stream`, a long one keeps only its newest chunk, without which it cannot look whole.
    """

    def __init__(self, attempt: Attempt, send: Send, *, may_stream: bool = False) -> None:
        self._attempt = attempt
        self._send = send
        self._may_stream = may_stream
        self._start: Message | None = None
        self._is_streaming = False
        self._is_replaced = False

    async def run(self, app: App, scope: Scope, receive: Receive) -> None:
        try:
            with ambient(self._attempt.scope):
                await run_to_end(app, scope, receive, self._capture)
        except BaseException as error:
            await self._abort(error)
            if self._is_streaming or not (self._is_replaced and isinstance(error, Exception)):
                raise
        else:
            await self._abort(cut_short())

    async def _abort(self, error: BaseException) -> None:
        try:
            await self._attempt.abort(error)
        except Rejected as rejection:
            if not self._is_replaced:
                self._is_replaced = True
                if not self._is_streaming:
                    await answer(self._send, rejection.response)

    async def _capture(self, message: Message) -> None:
        if self._is_replaced:
            return
        try:
            await self._take(message)
        except Rejected as rejection:
            await self._abort(rejection)
            # Into the app, which must not go on to its background tasks. If the status has gone
            # out, the server then breaks the response off.
            if self._is_streaming and rejection.failure:
                raise to_abort(rejection.failure) from None
            raise

    async def _take(self, message: Message) -> None:
        attempt, kind = self._attempt, message["type"]
        if attempt.is_open and kind == "http.response.start":
            headers = [(bytes(name), bytes(value)) for name, value in message.get("headers", ())]
            headers += await attempt.start(int(message["status"]), headers)
            message = {**message, "headers": headers}
            if attempt.is_open:
                self._start = message
                return
        if not (attempt.is_open and kind in BODY_TYPES):
            await self._send(message)
        elif message.get("more_body"):
            await self._take_part(message)
        else:
            if is_plain := kind == "http.response.body":
                attempt.add(message.get("body", b""))
            await attempt.commit()
            await self._release(is_last=is_plain)
            if not is_plain:
                await self._send(message)
            # For the background tasks. Tasks that the handler left behind stay barred.
            scope_variable.set(attempt.scope_after)

    async def _take_part(self, message: Message) -> None:
        if message["type"] != "http.response.body":
            raise RuntimeError(f"A response that is held back cannot use {message['type']}.")
        if chunk := message.get("body"):
            is_long = self._is_streaming or self._attempt.held_bytes > limits.MAX_VALUE_BYTES
            if self._may_stream and is_long:
                self._is_streaming = True
                await self._release(is_last=False)
            self._attempt.add(chunk)

    async def _release(self, *, is_last: bool) -> None:
        start, self._start = self._start, None
        if start is not None:
            await self._send(start)
        left_bytes = self._attempt.held_bytes
        if is_last and not left_bytes:
            await self._send({"type": "http.response.body", "body": b""})
        for chunk in self._attempt.held():
            left_bytes -= len(chunk)
            more_body = bool(left_bytes) or not is_last
            await self._send({"type": "http.response.body", "body": chunk, "more_body": more_body})


async def answer(send: Send, response: Response) -> None:
    start = {"type": "http.response.start", "status": response.status, "headers": response.headers}
    await send(start)
    await send({"type": "http.response.body", "body": response.body})


async def read_body(receive: Receive, max_bytes: int) -> bytes | None:
    """Stops once it has more than `max_bytes`. None if the caller has left."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > max_bytes or not message.get("more_body"):
            return bytes(body)
    return None


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives the body that was read already, and then whatever else comes."""
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return messages.pop() if messages else await receive()

    return receive_again
