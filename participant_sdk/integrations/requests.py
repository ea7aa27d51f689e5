"""An adapter for `requests` that carries the ambient transaction to where it is mounted.

An adapter never sees what its session sends to other hosts, and is not told of its session. So two
methods of `Session` are wrapped. A session that has none of our adapters is left as it is.
"""

import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from requests import PreparedRequest, Response, Session
from requests.adapters import HTTPAdapter
from urllib3.util import parse_url

from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction
from participant_sdk.integrations import _failure_header
from participant_sdk.integrations._hop import Hop, check_sender, reading
from participant_sdk.integrations._http import DEFAULT_PORTS, REPEAT_ELSEWHERE, SAFE_METHODS
from participant_sdk.integrations._outgoing import OutgoingCall, check_unnamed
from txcoord.wire.ids import HEADER_NAME

__all__ = ["TransactionAdapter"]


@dataclass
class _Sending:
    """What a session knows of the request that it is sending."""

    request: PreparedRequest
    is_named: bool
    # The call that a 307 or 308 has left open. All the hops of a request share the list.
    redirected: list[OutgoingCall]


_sending: ContextVar[_Sending | None] = ContextVar("txcoord_sending", default=None)
_built_in: WeakKeyDictionary[PreparedRequest, LocalTransaction] = WeakKeyDictionary()


class TransactionAdapter(HTTPAdapter):
    """For `session.mount("http://billing:8000", ...)`. It takes the options of `HTTPAdapter`.

    Inside a transaction, that session refuses a request that may write to any other host.
    """

    def send(self, request: PreparedRequest, *arguments: Any, **options: Any) -> Response:
        sending = _sending.get() or _Sending(request, True, [])
        redirected = sending.redirected
        with Hop(redirected.pop() if redirected else None) as hop:
            sent = request
            if sending.is_named and (headers := hop.headers()):
                # A copy, since redirects are built from the original's headers.
                sent = request.copy()
                sent.headers.update(headers)
            response = super().send(sent, *arguments, **options)
            response.request = request
            # Without the query, which may hold secrets.
            title = f"{request.method} {_origin(request.url)}{parse_url(request.url or '').path}"
            cause = response.headers.get(_failure_header.NAME)
            if call := hop.answered(response.status_code, title, cause):
                if response.status_code in REPEAT_ELSEWHERE:
                    redirected.append(call)
                else:
                    _end_with_body(response, call)
            return response


def _end_with_body(response: Response, call: OutgoingCall) -> None:
    raw: Any = response.raw
    read, stream, close = raw.read, raw.stream, raw.close

    def read_some(*arguments: Any, **options: Any) -> Any:
        with reading(call):
            data = read(*arguments, **options)
        if raw.isclosed():
            call.end()
        return data

    def stream_all(*arguments: Any, **options: Any) -> Iterator[bytes]:
        with reading(call):
            yield from stream(*arguments, **options)
        call.end()

    def close_early() -> None:
        call.end()
        close()

    raw.read, raw.stream, raw.close = read_some, stream_all, close_early


def _origin(url: str | None) -> str:
    parts = parse_url(url or "")
    port = parts.port or DEFAULT_PORTS.get(parts.scheme or "")
    return f"{parts.scheme}://{(parts.host or '').removesuffix('.')}:{port}"


def _hosts(session: Session) -> list[str]:
    hosts = [p for p, a in session.adapters.items() if isinstance(a, TransactionAdapter)]
    for host in hosts:
        if not (host.lower().startswith(("http://", "https://")) and host.partition("://")[2]):
            raise ValueError(
                f"{host!r} is not a host. Mount TransactionAdapter on each host that takes part in "
                'transactions, like "http://orders:8000".'
            )
    return hosts


def _wrap_sessions() -> None:
    prepare, send = Session.prepare_request, Session.send

    @functools.wraps(prepare)
    def prepare_request(session: Session, request: Any) -> PreparedRequest:
        prepared = prepare(session, request)
        transaction = ambient_transaction()
        if transaction and prepared.method not in SAFE_METHODS and _hosts(session):
            _built_in[prepared] = transaction
        return prepared

    @functools.wraps(send)
    def send_request(session: Session, request: PreparedRequest, **options: Any) -> Response:
        if not (isinstance(request, PreparedRequest) and (hosts := _hosts(session))):
            return send(session, request, **options)
        outer = _sending.get()
        # A redirect is a copy, which shares the original's hooks.
        redirected = outer.redirected if outer and outer.request.hooks is request.hooks else []
        token = _sending.set(_Sending(request, _admit(session, request, hosts), redirected))
        try:
            return send(session, request, **options)
        finally:
            _sending.reset(token)

    Session.prepare_request, Session.send = prepare_request, send_request  # type: ignore


def _admit(session: Session, request: PreparedRequest, hosts: list[str]) -> bool:
    """Whether it goes to a host that joins. Raises if it would escape its transaction."""
    check_sender(_built_in.get(request))
    origin = _origin(request.url)
    # A session picks its adapter by prefix, and "http://orders" begins "http://orders.example".
    is_ours = isinstance(session.get_adapter(request.url or ""), TransactionAdapter)
    if is_ours and origin in map(_origin, hosts):
        return True
    check_unnamed(request.method or "", origin, hosts, upgrades="upgrade" in request.headers)
    request.headers.pop(HEADER_NAME, None)
    return False


_wrap_sessions()
