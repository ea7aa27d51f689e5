"""A hop, in httpx's terms."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import httpx

from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._hop import Hop, check_sender, reading
from participant_sdk.integrations._http import DEFAULT_PORTS, REPEAT_ELSEWHERE
from participant_sdk.integrations._outgoing import OutgoingCall, check_unnamed
from txcoord.wire.ids import HEADER_NAME

# Keys of a request's extensions, which httpx copies to its redirect.
BUILT_IN = "txcoord_built_in"
_REDIRECTED_CALL = "txcoord_redirected_call"


class HttpxHop(Hop):
    def __init__(self, request: httpx.Request, hosts: "Hosts") -> None:
        super().__init__(request.extensions.pop(_REDIRECTED_CALL, None))
        self._request = request
        self._hosts = hosts

    def prepare(self) -> httpx.Request:
        """The request to send. Raises if it would escape its transaction."""
        request = self._request
        check_sender(request.extensions.get(BUILT_IN))
        is_named = request.url in self._hosts
        if not is_named:
            origin = f"{request.url.scheme}://{request.url.netloc.decode()}"
            upgrades = "upgrade" in request.headers
            check_unnamed(request.method, origin, self._hosts.names, upgrades=upgrades)
        headers = self.headers() if is_named else {}
        if not headers and (is_named or HEADER_NAME not in request.headers):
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
        copy.headers.update(headers)
        return copy

    def watch(self, response: httpx.Response) -> httpx.Response:
        request, status = self._request, response.status_code
        # Without the query, which may hold secrets.
        title = f"{request.method} {request.url.netloc.decode()}{request.url.path}"
        if call := self.answered(status, title, response.headers.get(_failure_header.NAME)):
            if status in REPEAT_ELSEWHERE:
                request.extensions[_REDIRECTED_CALL] = call
            elif response.is_closed:
                call.end()
            else:
                response.stream = _Body(response.stream, call)
        return response


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Ends the call with the body."""

    def __init__(self, stream: Any, call: OutgoingCall) -> None:
        self._stream = stream
        self._call = call

    def __iter__(self) -> Iterator[bytes]:
        with reading(self._call):
            yield from self._stream
        self._call.end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with reading(self._call):
            async for chunk in self._stream:
                yield chunk
        self._call.end()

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
    port = DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
    return url.scheme, url.raw_host.lower().removesuffix(b"."), port


def _origins(name: str) -> list[tuple[str, bytes, int | None]]:
    texts = [name] if "://" in name else [f"{scheme}://{name}" for scheme in DEFAULT_PORTS]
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
        url.scheme in DEFAULT_PORTS
        and bool(url.host)
        and not set(url.host) & set("*,% ")
        and not url.userinfo
        and url.raw_path == b"/"
        and (url.port is None or 0 < url.port < 1 << 16)
    )
