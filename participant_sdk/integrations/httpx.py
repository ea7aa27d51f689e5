"""httpx transports that carry the ambient transaction to the hosts that you name.

They are transports because an event hook never learns of a timeout or a broken connection.
"""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import httpx

from participant_sdk._context import current_transaction
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._hosts import Hosts
from participant_sdk.integrations._outgoing import OutgoingCall
from txcoord.ids import HEADER_NAME

__all__ = ["AsyncTransactionTransport", "TransactionTransport"]

# These mean "not done here: repeat it there".
_REPEAT_ELSEWHERE = (307, 308)
# httpx copies a request's extensions to its redirect.
_REDIRECTED_CALL = "txcoord_redirected_call"


class TransactionTransport(httpx.BaseTransport):
    """For `httpx.Client(transport=...)`. Set TLS, proxies and limits on the inner `transport`."""

    def __init__(
        self, hosts: str | Iterable[str], transport: httpx.BaseTransport | None = None
    ) -> None:
        self._hosts = Hosts(hosts)
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with _Hop(request, self._hosts) as hop:
            return hop.watch(self._transport.handle_request(hop.request))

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
        with _Hop(request, self._hosts) as hop:
            return hop.watch(await self._transport.handle_async_request(hop.request))

    async def aclose(self) -> None:
        await self._transport.aclose()


class _Hop:
    """One request on the wire. Each redirect is another, with a header of its own or none."""

    def __init__(self, request: httpx.Request, hosts: Hosts) -> None:
        self._original = self.request = request
        self._redirected: OutgoingCall | None = request.extensions.pop(_REDIRECTED_CALL, None)
        is_named = request.url in hosts
        self._call = OutgoingCall() if is_named and current_transaction() else None
        if self._call is not None or (not is_named and HEADER_NAME in request.headers):
            # A copy, since httpx builds redirects from the original's headers.
            self.request = httpx.Request(
                request.method,
                request.url,
                headers=request.headers,
                stream=request.stream,
                extensions=request.extensions,
            )
            self.request.headers.pop(HEADER_NAME, None)
            self.request.headers.update(self._call.headers if self._call else {})

    def __enter__(self) -> "_Hop":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._redirected is not None:
            self._redirected.end(error)
        if self._call is not None and error is not None:
            self._call.end(error)

    def watch(self, response: httpx.Response) -> httpx.Response:
        call, request = self._call or self._redirected, self.request
        if call is None:
            return response
        if response.is_error:
            # Without the query, which may hold secrets.
            title = f"{request.method} {request.url.netloc.decode()}{request.url.path}"
            cause = response.headers.get(_failure_header.NAME) if self._call else None
            call.fail(f"{title} answered {response.status_code}.", cause)
        elif response.status_code in _REPEAT_ELSEWHERE:
            # The call stays open, and stops the commit, unless the redirect is followed.
            self._original.extensions[_REDIRECTED_CALL] = call
        elif response.is_closed:
            call.end()
        else:
            response.stream = _Body(response.stream, call)
        if call is self._redirected:
            self._redirected = None
        return response


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Ends the call with the body. A failure to read it dooms the transaction."""

    def __init__(self, stream: Any, call: OutgoingCall) -> None:
        self._stream = stream
        self._call = call

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            # The reader has seen enough. If the service had not finished, its vote says so.
            raise
        except BaseException as error:
            self._call.end(error)
            raise
        self._call.end()

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            yield from self._stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for chunk in self._stream:
                yield chunk

    def close(self) -> None:
        self._call.end()
        self._stream.close()

    async def aclose(self) -> None:
        self._call.end()
        await self._stream.aclose()
