"""Takes a request's scope to the replica that has the branch, and stands in for a server there."""

import asyncio
from typing import Any

from participant_sdk._base.logs import logger
from participant_sdk._context.loop_thread import on_loop
from participant_sdk.integrations._serving import relay
from participant_sdk.integrations._serving.answers import Response
from participant_sdk.integrations.asgi._ending import layers
from participant_sdk.integrations.asgi._exchange import replaying
from participant_sdk.integrations.asgi._types import App, Message, Scope
from txcoord.wire.http_keys import digest

# These belong to the process, or the framework sets them again.
_NOT_COPIED = ("app", "router", "route", "endpoint", "extensions", "state")
_FRAMEWORKS = ("fastapi", "starlette")
_STATE = "state:"


def kind_of(app: App) -> str:
    """Tells apart the apps of a process. Starlette may build their middleware in any order."""
    routes = [route for layer in layers(app) for route in getattr(layer, "routes", ())]
    # Only the first few, so that a release which adds a route can still talk to the last.
    paths = [getattr(route, "path", "") for route in routes[:5]]
    return f"asgi/{digest(*paths)[:8]}"


def put(facts: dict[str, Any], scope: Scope) -> None:
    for name, value in facts.items():
        place = scope.setdefault("state", {}) if name.startswith(_STATE) else scope
        place[name.removeprefix(_STATE)] = value


class Replica:
    """This process's side of relaying, for one middleware."""

    def __init__(self, middleware: App) -> None:
        self._middleware = middleware
        self._loop: asyncio.AbstractEventLoop | None = None
        self._outer: dict[str, Any] = {}
        self._lifespan_state: dict[str, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def observe(self, scope: Scope) -> None:
        """Learns what the server and the outer framework give each request."""
        if scope["type"] == "lifespan":
            self._lifespan_state = scope.get("state", {})
        elif self._loop is not None and not self._loop.is_closed():
            return
        self._loop = asyncio.get_running_loop()
        self._outer = {name: scope[name] for name in ("app", "router") if name in scope}

    def facts(self, scope: Scope) -> dict[str, object]:
        facts = {
            name: value
            for name, value in scope.items()
            if name not in _NOT_COPIED and not name.startswith(_FRAMEWORKS)
        }
        for name, value in scope.get("state", {}).items():
            if self._lifespan_state.get(name, self) is not value:
                facts[_STATE + name] = value
        return facts

    async def serve(self, facts: dict[str, Any], body: bytes) -> Response:
        scope: Scope = {**self._outer, "state": dict(self._lifespan_state)}
        put(facts, scope)
        response = await on_loop(self._serve(scope, body), self._loop or asyncio.get_running_loop())
        facts.update(self.facts(scope))
        return response

    async def _serve(self, scope: Scope, body: bytes) -> Response:
        """Returns with the response, while background tasks go on."""
        response, chunks = Response(0, []), bytearray()
        answered: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

        async def disconnect() -> Message:
            await asyncio.wait([answered])
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                response.status = int(message["status"])
                response.headers = [(bytes(n), bytes(v)) for n, v in message.get("headers", ())]
            elif not answered.done():
                chunks.extend(message.get("body", b""))
                relay.check_size(len(chunks))
                if not message.get("more_body"):
                    response.body = bytes(chunks)
                    answered.set_result(response)

        async def run() -> None:
            try:
                await self._middleware(scope, replaying(body, disconnect), send)
            except Exception as error:
                if answered.done():
                    logger.exception("A relayed request failed.")
                else:
                    answered.set_exception(error)
            finally:
                if not answered.done():
                    answered.set_exception(RuntimeError("The app left its response incomplete."))

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        return await answered
