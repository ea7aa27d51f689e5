"""Closes the ways around a transport, in each client that is given one of ours.

A transport never sees what `mounts=` or `proxy=` routes past it, nor where a request was asked
for, and httpx does not tell it of its client. So the clients' constructors are wrapped. A client
that has none of our transports is left as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import httpx

from participant_sdk._context.scope import ambient_transaction, promised
from participant_sdk.integrations._http import SAFE_METHODS
from participant_sdk.integrations.httpx._hop import BUILT_IN
from participant_sdk.integrations.httpx._transports import (
    AsyncTransactionTransport,
    TransactionTransport,
    hosts_of,
)

# The methods of AsyncClient that may write, and how each finds the HTTP method in its arguments.
_SENDERS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(("post", "put", "patch", "delete"), lambda *_, **__: "POST"),
    "request": lambda method, *_, **__: method,
    "send": lambda request, *_, **__: request.method,
}


def watch_new_clients() -> None:
    _watch(httpx.Client, TransactionTransport)
    _watch(httpx.AsyncClient, AsyncTransactionTransport)


def _watch(client_class: Any, transport_class: Any) -> None:
    original = client_class.__init__

    @functools.wraps(original)
    def initialize(client: Any, *arguments: Any, **keywords: Any) -> None:
        original(client, *arguments, **keywords)
        routes = [client._transport, *client._mounts.values()]
        if hosts := [name for route in routes for name in hosts_of(route)]:
            _cover_routes(client, functools.partial(transport_class, hosts))
            _bind_requests(client)

    client_class.__init__ = initialize


def _cover_routes(client: Any, wrap: Callable[[Any], Any]) -> None:
    def covered(route: Any) -> Any:
        # A mount of None stands for the client's own transport.
        return route if route is None or hosts_of(route) else wrap(route)

    client._transport = covered(client._transport)
    client._mounts = {pattern: covered(route) for pattern, route in client._mounts.items()}


def _bind_requests(client: Any) -> None:
    """Ties a request that may write to the transaction in which it is asked for."""

    def build_request(*arguments: Any, **keywords: Any) -> Any:
        request = type(client).build_request(client, *arguments, **keywords)
        if request.method not in SAFE_METHODS and (transaction := ambient_transaction()):
            request.extensions[BUILT_IN] = transaction
        return request

    def send(name: str, /, *arguments: Any, **keywords: Any) -> Any:
        start = functools.partial(getattr(type(client), name), client, *arguments, **keywords)
        is_safe = _SENDERS[name](*arguments, **keywords).upper() in SAFE_METHODS
        return start() if is_safe else promised(start)

    client.build_request = build_request
    if isinstance(client, httpx.AsyncClient):
        for name in _SENDERS:
            setattr(client, name, _CoroutineFunction(getattr(client, name), send, name))


class _CoroutineFunction:
    """Calls `function` at once, as an `async def` would not, yet passes for the `method`.

    Libraries that retry or mock a function inspect it to learn whether to await it.
    """

    def __init__(self, method: Any, function: Callable[..., Any], name: str) -> None:
        self._method = method
        self._call = functools.partial(function, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_method"), name)
