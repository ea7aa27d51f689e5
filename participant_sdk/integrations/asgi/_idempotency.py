"""The ASGI side of the Idempotency-Key header."""

import inspect
from collections.abc import Awaitable, Callable

from participant_sdk._client.client import Client
from participant_sdk._context.scope import ambient_transaction
from participant_sdk.integrations._http import SAFE_METHODS
from participant_sdk.integrations._idempotency.keys import Keys
from participant_sdk.integrations._idempotency.request import Request, check_size
from participant_sdk.integrations._incoming import fresh_scope
from participant_sdk.integrations._serving.answers import Rejected, Response
from participant_sdk.integrations.asgi._exchange import Exchange, answer, read_body, replaying
from participant_sdk.integrations.asgi._types import App, Receive, Scope, Send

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
        may_write = scope.get("method", "GET") not in SAFE_METHODS
        if not (may_write or ambient_transaction()):
            return await self.app(scope, receive, send)
        with fresh_scope():
            if may_write and (request := _request(scope)).is_keyed:
                return await self._once(request, scope, receive, send)
            return await self.app(scope, receive, send)

    async def _once(self, request: Request, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            caller = self._caller(scope)
            if inspect.isawaitable(caller):
                caller = await caller
            name = self._keys.check(request, caller)
            body = await read_body(receive, self._max_request_bytes)
            if body is None:
                return
            check_size(body, self._max_request_bytes)
            claimed = await self._keys.claim(name, request, body)
        except Rejected as rejection:
            await answer(send, rejection.response)
            return
        if isinstance(claimed, Response):
            await answer(send, claimed)
            return
        try:
            extensions = scope.get("extensions") or {}
            scope["extensions"] = {
                name: value for name, value in extensions.items() if not name.startswith(_UNSAVABLE)
            }
            await Exchange(claimed, send).run(self.app, scope, replaying(body, receive))
        finally:
            if claimed.joined_nothing:
                self._keys.warn_of_joining_nothing(_route(scope))


def _request(scope: Scope) -> Request:
    query, root_path = scope.get("query_string") or b"", scope.get("root_path") or ""
    return Request(scope["method"], scope["path"], query, scope.get("headers", ()), root_path)


def _route(scope: Scope) -> str:
    """Starlette's router leaves the route, and so the pattern of the path, in the scope."""
    return f"{scope['method']} {getattr(scope.get('route'), 'path', scope['path'])}"
