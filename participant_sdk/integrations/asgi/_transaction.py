"""Runs an ASGI request in its caller's transaction, or in one of its own."""

from collections.abc import Callable

from participant_sdk._context.scope import ambient_transaction
from participant_sdk._participant.participant import Participant
from participant_sdk.integrations._incoming import fresh_scope
from participant_sdk.integrations._serving import relay
from participant_sdk.integrations._serving.answers import Rejected
from participant_sdk.integrations._serving.gate import Elsewhere, Gate
from participant_sdk.integrations.asgi._exchange import Exchange, answer, read_body
from participant_sdk.integrations.asgi._relaying import Replica, kind_of, put
from participant_sdk.integrations.asgi._types import App, Receive, Scope, Send
from txcoord.wire import ids

_HEADER = ids.HEADER_NAME.encode()


class TransactionMiddleware:
    """Runs a request that has the txcoord-context header inside its transaction.

    `atomic_requests=True` gives any other POST, PUT, PATCH or DELETE a transaction of its own,
    with `timeout`. `require_header=True` refuses any other whose method may write. Each may also be
    a function of an ASGI scope. Background tasks are not part of the transaction.
    """

    def __init__(
        self,
        app: App,
        participant: Participant,
        *,
        atomic_requests: bool | Callable[[Scope], bool] = False,
        timeout: float | None = None,
        require_header: bool | Callable[[Scope], bool] = False,
    ) -> None:
        self.app = app
        self._replica = Replica(self)
        self._gate = Gate(
            participant,
            kind_of(app),
            self._replica.serve,
            require_header=require_header,
            atomic_requests=atomic_requests,
            timeout_s=timeout,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._replica.observe(scope)
        values = []
        for name, value in scope.get("headers", ()):
            if name.lower() == _HEADER:
                values.append(value.decode("latin-1"))
        if not (values or ambient_transaction() or self._gate.may_apply(scope.get("method", ""))):
            return await self.app(scope, receive, send)
        with fresh_scope():
            if scope["type"] == "http":
                return await self._serve(scope, values, receive, send)
            if not values:
                return await self.app(scope, receive, send)
        reason = "A WebSocket cannot join a transaction."
        return await send({"type": "websocket.close", "code": 1008, "reason": reason})

    async def _serve(self, scope: Scope, values: list[str], receive: Receive, send: Send) -> None:
        gate, attempt = self._gate, None
        try:
            if gate.applies(scope["method"], values, scope):
                attempt = await gate.open(values, f"{scope['method']} {scope['path']}")
        except Rejected as rejection:
            return await answer(send, rejection.response)
        except Elsewhere as elsewhere:
            if (body := await read_body(receive, relay.MAX_BYTES)) is not None:
                response, changed = await gate.relay(elsewhere, self._replica.facts(scope), body)
                put(changed, scope)
                await answer(send, response)
            return None
        if attempt is None:
            return await self.app(scope, receive, send)
        # The header is spent, and forwarding it would abort the transaction.
        scope["headers"] = [header for header in scope["headers"] if header[0].lower() != _HEADER]
        return await Exchange(attempt, send, may_stream=bool(values)).run(self.app, scope, receive)
