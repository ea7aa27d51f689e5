"""The ASGI side of the Idempotency-Key header."""

import inspect
from collections.abc import Awaitable, Callable

from participant_sdk._client.client import Client
from participant_sdk._context.scope import TOP, scope_variable
from participant_sdk.integrations._idempotency.answers import Rejected, Response
from participant_sdk.integrations._idempotency.keys import Attempt, Keys
from participant_sdk.integrations._idempotency.request import Request
from participant_sdk.integrations._incoming import fresh_scope
from participant_sdk.integrations.asgi._ending import run_to_end
from participant_sdk.integrations.asgi._types import App, Message, Receive, Scope, Send

# With these an app could answer in ways that cannot be saved.
_UNSAVABLE = "http.response."


class IdempotencyMiddleware:
    """Runs a request that has the header in a transaction, which also saves its response.

    `caller(scope)` names the authenticated user, to whom the key then belongs. `service` keeps
    apart applications that share a coordinator, and is required unless `client` is a participant's,
    whose name it then is. With `wait`, a repeat waits for the first request and is not answered
    with 409. `timeout` is the transaction's.
    """

    def __init__(
        self,
        app: App,
        client: Client,
        *,
        caller: Callable[[Scope], str | Awaitable[str | None] | None],
        service: str = "",
        wait: bool = False,
        timeout: float | None = None,
        max_request_bytes: int = 10 << 20,
    ) -> None:
        if not callable(caller):
            raise TypeError("caller must be a function that names the user of an ASGI scope.")
        self.app = app
        self._keys = Keys(client, service, wait, timeout)
        self._caller = caller
        self._max_request_bytes = max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with fresh_scope():
            if scope["type"] == "http" and (request := _request(scope)).is_keyed:
                await self._once(request, scope, receive, send)
            else:
                await self.app(scope, receive, send)

    async def _once(self, request: Request, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            caller = self._caller(scope)
            if inspect.isawaitable(caller):
                caller = await caller
            name = self._keys.check(request, caller)
            body = await self._read_body(receive)
            if body is None:
                return
            claimed = await self._keys.claim(name, request, body)
        except Rejected as rejection:
            await _answer(send, rejection.response)
            return
        if isinstance(claimed, Response):
            await _answer(send, claimed)
            return
        try:
            await _Exchange(claimed, body, receive, send).run(self.app, scope)
        finally:
            if claimed.joined_nothing:
                self._keys.warn_of_joining_nothing(_route(scope))

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the caller has left."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._max_request_bytes:
                what = "The body of a request with an Idempotency-Key"
                limit = self._max_request_bytes
                raise Rejected(413, f"{what} is over the limit of {limit:,} bytes.")
            if not message.get("more_body"):
                return bytes(body)
        return None


class _Exchange:
    """Runs the app in the attempt's transaction, and hands its messages to the attempt."""

    def __init__(self, attempt: Attempt, body: bytes, receive: Receive, send: Send) -> None:
        self._attempt = attempt
        self._body: bytes | None = body
        self._receive = receive
        self._send = send
        self._is_replaced = False

    async def run(self, app: App, scope: Scope) -> None:
        extensions = scope.get("extensions") or {}
        scope["extensions"] = {k: v for k, v in extensions.items() if not k.startswith(_UNSAVABLE)}
        scope_variable.set(self._attempt.scope)
        try:
            await run_to_end(app, scope, self._receive_body, self._capture)
        except BaseException as error:
            try:
                await self._attempt.abort(error)
            except Rejected as rejection:
                await self._replace(rejection)
            if not (self._is_replaced and isinstance(error, Exception)):
                raise
        else:
            await self._attempt.abort(RuntimeError("The app left its response incomplete."))

    async def _receive_body(self) -> Message:
        body, self._body = self._body, None
        return await self._receive() if body is None else {"type": "http.request", "body": body}

    async def _capture(self, message: Message) -> None:
        if self._is_replaced:
            return
        try:
            await self._take(message)
        except Rejected as rejection:
            await self._replace(rejection)
            # Into the app, which must not go on to its background tasks.
            raise

    async def _take(self, message: Message) -> None:
        attempt, kind = self._attempt, message["type"]
        if attempt.is_open and kind == "http.response.start":
            headers = [(bytes(name), bytes(value)) for name, value in message.get("headers", ())]
            await attempt.start(int(message["status"]), headers)
        if not attempt.is_open:
            await self._send(message)
        elif kind == "http.response.body":
            await attempt.add(message.get("body", b""))
            if not message.get("more_body"):
                await _answer(self._send, await attempt.commit())
                if attempt.has_committed:
                    # For the background tasks. Tasks that the handler left behind stay barred.
                    scope_variable.set(TOP)

    async def _replace(self, rejection: Rejected) -> None:
        self._is_replaced = True
        await _answer(self._send, rejection.response)


def _request(scope: Scope) -> Request:
    query, root_path = scope.get("query_string") or b"", scope.get("root_path") or ""
    return Request(scope["method"], scope["path"], query, scope.get("headers", ()), root_path)


def _route(scope: Scope) -> str:
    """Starlette's router leaves the route, and so the pattern of the path, in the scope."""
    return f"{scope['method']} {getattr(scope.get('route'), 'path', scope['path'])}"


async def _answer(send: Send, response: Response) -> None:
    start = {"type": "http.response.start", "status": response.status, "headers": response.headers}
    await send(start)
    await send({"type": "http.response.body", "body": response.body})
