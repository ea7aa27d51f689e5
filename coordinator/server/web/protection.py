"""Middleware that covers every route, so that a new page needs no check of its own."""

import contextlib
import logging
from collections.abc import Collection

from aiohttp import BasicAuth, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from coordinator.core import RULES
from coordinator.server.gate import Gate
from coordinator.server.local_users import Connection
from txcoord.wire.addresses import is_loopback
from txcoord.wire.failures import Refused, reasons

# A route may set its own in place of any of these.
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# A browser asks its user, and keeps the answer for this port alone. A cookie would also go to
# every other server on the same host.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="txcoord: give a token as the password"'}
# The status page asks by itself, since a browser's prompt cannot say why, or be asked for again.
_SILENT_CHALLENGE = {"WWW-Authenticate": "Bearer"}

# aiohttp quotes the line that it could not parse, which may be the one with the token.
server_logger = logging.getLogger("coordinator.web")
server_logger.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


def protect(app: web.Application, gate: Gate, hosts: Collection[str] | None) -> None:
    """`hosts` are the names accepted besides loopback's own. None accepts every name."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if hosts is not None:
            _check_host(request, hosts)
        method = "GET" if request.method == "HEAD" else request.method
        resource = request.match_info.route.resource
        action = f"{method} {resource.canonical if resource else ''}"
        if method != "GET":
            text = "These pages are read-only. To change something, use the txcoord command.\n"
            raise web.HTTPMethodNotAllowed(method, ("GET", "HEAD"), text=text)
        if action not in RULES:
            action = method
        elif RULES[action].is_public:
            return await handler(request)
        try:
            who = gate.admit(_token(request), action, lambda: _connection(request))
            async with gate.while_welcome(who):
                return await handler(request)
        except Refused as refusal:
            if request.writer.output_size and request.transport is not None:
                # A response that is under way can only be cut off.
                request.transport.close()
            raise _error(refusal, request.path) from None

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)

    app.middlewares.insert(0, check)
    app.on_response_prepare.append(add_headers)


def _check_host(request: web.Request, hosts: Collection[str]) -> None:
    """A page on any site can point its own name at 127.0.0.1, but cannot hide that name."""
    host = request.headers.get("Host", "localhost").strip().lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not (is_loopback(name) or name in hosts):
        raise web.HTTPMisdirectedRequest(
            text="This host name is not served. Use localhost, or add it with --http-host.\n"
        )


def _connection(request: web.Request) -> Connection:
    caller, daemon = request.get_extra_info("peername"), request.get_extra_info("sockname")
    if not (caller and daemon):
        raise ConnectionError("it has hung up")
    return Connection(caller[:2], daemon[:2])


def _token(request: web.Request) -> str | None:
    header = request.headers.get("Authorization")
    if header is None:
        return None
    scheme, _, value = header.strip().partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    with contextlib.suppress(ValueError):
        login = BasicAuth.decode(header)
        return str(login.password or login.login).strip()
    return ""


def _error(refusal: Refused, path: str) -> web.HTTPException:
    text = f"{refusal}\n"
    match refusal.failure.reason:
        case reasons.REASON_UNAUTHENTICATED:
            challenge = _SILENT_CHALLENGE if path.endswith(".json") else _CHALLENGE
            return web.HTTPUnauthorized(text=text, headers=challenge)
        case reasons.REASON_PERMISSION_DENIED:
            return web.HTTPForbidden(text=text)
    return web.HTTPServiceUnavailable(text=text)
