"""One request on the wire: whether it may be sent, its header, and how its call ends."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import httpx

from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._http import REPEAT_ELSEWHERE, SAFE_METHODS
from participant_sdk.integrations._outgoing import OutgoingCall, check_may_leave
from txcoord.wire.ids import HEADER_NAME

# Keys of a request's extensions, which httpx copies to its redirect.
BUILT_IN = "txcoord_built_in"
_REDIRECTED_CALL = "txcoord_redirected_call"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Hop(contextlib.AbstractContextManager["Hop"]):
    """Each redirect is another, with a header of its own or none."""

    def __init__(self, request: httpx.Request, hosts: "Hosts") -> None:
        self._request = request
        self._hosts = hosts
        self._redirected: OutgoingCall | None = request.extensions.pop(_REDIRECTED_CALL, None)
        self._call: OutgoingCall | None = None

    def prepare(self) -> httpx.Request:
        """The request to send. Raises if it would escape its transaction."""
        request = self._request
        self._check_sender()
        is_named = request.url in self._hosts
        if is_named and ambient_transaction():
            self._call = OutgoingCall()
        elif not is_named and (request.method not in SAFE_METHODS or "upgrade" in request.headers):
            origin = f"{request.url.scheme}://{request.url.netloc.decode()}"
            check_may_leave(request.method, origin, self._hosts.names)
        if self._call is None and (is_named or HEADER_NAME not in request.headers):
            return request
        # A copy, since httpx builds redirects from the original's headers.
        copy = httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions=request.extensions,
        )
        copy.headers.pop(HEADER_NAME, None)
        copy.headers.update(self._call.headers if self._call else {})
        return copy

    def _check_sender(self) -> None:
        """A built request is only a value, which may be sent later or under SUPPRESS."""
        built_in, scope = self._request.extensions.get(BUILT_IN), scope_variable.get()
        if built_in is not None and not built_in.is_closed and scope.parent_id != built_in.id:
            scope.check_inside(built_in)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._redirected is not None:
            self._redirected.end(error)
        if self._call is not None and error is not None:
            self._call.end(error)

    def watch(self, response: httpx.Response) -> httpx.Response:
        call, request = self._call or self._redirected, self._request
        if call is None:
            return response
        if response.is_error:
            # Without the query, which may hold secrets.
            title = f"{request.method} {request.url.netloc.decode()}{request.url.path}"
            cause = response.headers.get(_failure_header.NAME) if self._call else None
            call.fail(f"{title} answered {response.status_code}.", cause)
        elif response.status_code in REPEAT_ELSEWHERE:
            # The call stays open, and stops the commit, unless the redirect is followed.
            request.extensions[_REDIRECTED_CALL] = call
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


class Hosts:
    """Each is `[scheme://]host[:port]`. With no port it means the scheme's usual one."""

    def __init__(self, hosts: str | Iterable[str]) -> None:
        self.names = [str(name).strip() for name in ([hosts] if isinstance(hosts, str) else hosts)]
        self._origins = {origin for name in self.names for origin in _origins(name)}
        if not self._origins:
            raise ValueError('Name the hosts that take part in transactions, like ["orders:8000"].')

    def __contains__(self, url: httpx.URL) -> bool:
        return _origin(url) in self._origins


def _origin(url: httpx.URL) -> tuple[str, bytes, int | None]:
    port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
    return url.scheme, url.raw_host.lower().removesuffix(b"."), port


def _origins(name: str) -> list[tuple[str, bytes, int | None]]:
    texts = [name] if "://" in name else [f"{scheme}://{name}" for scheme in _DEFAULT_PORTS]
    try:
        urls = [httpx.URL(text) for text in texts]
    except httpx.InvalidURL:
        urls = []
    if not urls or not all(_is_origin(url) for url in urls):
        raise ValueError(
            f'{name.rpartition("@")[2]!r} is not a host. Write "orders", "orders:8000" or '
            '"https://orders", with no wildcard, user or path, and list each host on its own.'
        )
    return [_origin(url) for url in urls]


def _is_origin(url: httpx.URL) -> bool:
    return (
        url.scheme in _DEFAULT_PORTS
        and bool(url.host)
        and not set(url.host) & set("*,% ")
        and not url.userinfo
        and url.raw_path == b"/"
        and (url.port is None or 0 < url.port < 1 << 16)
    )
