"""They are transports because an event hook never learns of a timeout or a broken connection."""

from collections.abc import Iterable
from typing import Any, Self

import httpx

from participant_sdk.integrations.httpx._hop import Hosts, HttpxHop


class TransactionTransport(httpx.BaseTransport):
    """For `httpx.Client(transport=...)`. Set TLS and limits on the inner `transport`.

    Inside a transaction, a request that may write is refused unless it goes to one of `hosts`.
    """

    def __init__(
        self, hosts: str | Iterable[str], transport: httpx.BaseTransport | None = None
    ) -> None:
        self._hosts = Hosts(hosts)
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with HttpxHop(request, self._hosts) as hop:
            return hop.watch(self._transport.handle_request(hop.prepare()))

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def __exit__(self, *ending: Any) -> None:
        self._transport.__exit__(*ending)

    def close(self) -> None:
        self._transport.close()


class AsyncTransactionTransport(httpx.AsyncBaseTransport):
    """The same for `httpx.AsyncClient`."""

    def __init__(
        self, hosts: str | Iterable[str], transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        self._hosts = Hosts(hosts)
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        with HttpxHop(request, self._hosts) as hop:
            return hop.watch(await self._transport.handle_async_request(hop.prepare()))

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *ending: Any) -> None:
        await self._transport.__aexit__(*ending)

    async def aclose(self) -> None:
        await self._transport.aclose()


def hosts_of(transport: object, depth: int = 0) -> list[str]:
    """Ours may be inside another, such as one that retries."""
    if isinstance(transport, TransactionTransport | AsyncTransactionTransport):
        return transport._hosts.names
    if depth > 8 or not isinstance(transport, httpx.BaseTransport | httpx.AsyncBaseTransport):
        return []
    return [name for inner in vars(transport).values() for name in hosts_of(inner, depth + 1)]
