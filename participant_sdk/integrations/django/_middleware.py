"""Middleware for atomic requests, for joining a caller's transaction, and for Idempotency-Key."""

import abc
import functools
import io
from collections.abc import Callable
from typing import Any, cast

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.core.handlers.wsgi import WSGIHandler
from django.db import connections
from django.urls import Resolver404, resolve

from participant_sdk.integrations._http import SAFE_METHODS
from participant_sdk.integrations._idempotency.keys import Keys
from participant_sdk.integrations._idempotency.request import check_size
from participant_sdk.integrations._incoming import fresh_scope
from participant_sdk.integrations._serving import relay
from participant_sdk.integrations._serving.answers import Rejected, Response
from participant_sdk.integrations._serving.attempt import wait
from participant_sdk.integrations._serving.gate import Elsewhere, Gate
from participant_sdk.integrations.django import _exchange, _participants, _settings, _testing
from participant_sdk.integrations.django._engine import Engine
from participant_sdk.integrations.wsgi._environ import environ_of, facts_of, request_of
from participant_sdk.integrations.wsgi._exchange import relayed_response

_HEADER = "HTTP_TXCOORD_CONTEXT"
_MAX_KEYED_BYTES = 10 << 20

GetResponse = Callable[[Any], Any]


class _Middleware(abc.ABC):
    """A request that needs no transaction passes straight through, also under ASGI."""

    sync_capable = async_capable = True

    def __init__(self, get_response: GetResponse) -> None:
        # Where "default" is on a stock engine, nothing has loaded txcoord before this.
        _participants.start()
        self._alias = next(iter(_settings.aliases()))
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        if not self._concerns(request):
            return self._get_response(request)
        if self._is_async:
            return sync_to_async(self._answer)(request, async_to_sync(self._get_response))
        return self._answer(request, self._get_response)

    def process_exception(self, request: Any, exception: Exception) -> Any:
        return _exchange.fail(request, exception)

    def _answer(self, request: Any, get_response: GetResponse) -> Any:
        if not _testing.allows(self._alias):
            return get_response(request)
        for alias in _testing.databases:
            # A TestCase's own transaction must set its savepoint before a request joins it.
            cast(Engine, connections[alias]).inside()
        try:
            with fresh_scope():
                return self._serve(request, get_response)
        except Rejected as rejection:
            return _exchange.to_django(rejection.response)

    @abc.abstractmethod
    def _concerns(self, request: Any) -> bool: ...

    @abc.abstractmethod
    def _serve(self, request: Any, get_response: GetResponse) -> Any: ...


class TransactionMiddleware(_Middleware):
    """Runs a request that has the txcoord-context header inside its transaction.

    With TXCOORD["ATOMIC_REQUESTS"], any other POST, PUT, PATCH or DELETE gets one of its own.
    """

    def __init__(self, get_response: GetResponse) -> None:
        super().__init__(get_response)
        self._is_atomic = bool(_settings.option("ATOMIC_REQUESTS"))
        self._required = _settings.option("REQUIRE_HEADER") or False
        timeout_s = _settings.option("TIMEOUT")
        self._gate = _gate(self._alias, self._is_atomic, self._required, timeout_s)

    def _concerns(self, request: Any) -> bool:
        if _HEADER in request.META or callable(self._required):
            return True
        return (self._is_atomic or self._required) and request.method not in SAFE_METHODS

    def _serve(self, request: Any, get_response: GetResponse) -> Any:
        gate, method = self._gate, request.method
        # A server joins repeated headers with commas.
        values = request.META[_HEADER].split(",") if _HEADER in request.META else []
        if not gate.applies(method, values, request):
            return get_response(request)
        _participants.started(self._alias)
        try:
            attempt = gate.open_blocking(values, f"{method} {request.path}")
        except Elsewhere as elsewhere:
            facts, body = facts_of(_exchange.environ_of(request)), _read(request, relay.MAX_BYTES)
            return _exchange.to_django(wait(gate.relay(elsewhere, facts, body))[0])
        # The header is spent, and forwarding it would abort the transaction.
        request.META.pop(_HEADER, None)
        vars(request).pop("headers", None)
        return _exchange.run(attempt, request, get_response)


class IdempotencyMiddleware(_Middleware):
    """Runs a request that has the header in a transaction, which also saves its response."""

    def __init__(self, get_response: GetResponse) -> None:
        super().__init__(get_response)
        service = _settings.option("SERVICE") or connections.settings[self._alias]["PARTICIPANT"]
        waits, timeout_s = bool(_settings.option("WAIT")), _settings.option("TIMEOUT")
        self._keys = Keys(_participants.client(), service, waits, timeout_s)
        self._caller = _settings.option("CALLER") or _signed_in_user

    def _concerns(self, request: Any) -> bool:
        return "HTTP_IDEMPOTENCY_KEY" in request.META and request.method not in SAFE_METHODS

    def _serve(self, request: Any, get_response: GetResponse) -> Any:
        keyed = request_of(_exchange.environ_of(request))
        name = self._keys.check(keyed, self._caller(request))
        body = _read(request, _MAX_KEYED_BYTES)
        check_size(body, _MAX_KEYED_BYTES)
        claimed = wait(self._keys.claim(name, keyed, body))
        if isinstance(claimed, Response):
            return _exchange.to_django(claimed)
        response = _exchange.run(claimed, request, get_response)
        if claimed.joined_nothing and not _testing.is_running():
            route = request.resolver_match.route if request.resolver_match else request.path
            self._keys.warn_of_joining_nothing(f"{request.method} {route}")
        return response


def _signed_in_user(request: Any) -> str | None:
    return str(request.user.pk) if request.user.is_authenticated else None


def _read(request: Any, max_bytes: int) -> bytes:
    """Not `request.body`, whose limit does not count uploads. The view can still read it all."""
    if request._read_started:
        return bytes(request.body)
    body = bytes(request.read(max_bytes + 1))
    request._stream, request._read_started = io.BytesIO(body), False
    return body


def _wants_transaction(request: Any) -> bool:
    """A view opts out by Django's own decorator, `transaction.non_atomic_requests`."""
    try:
        view = resolve(request.path_info, getattr(request, "urlconf", None)).func
    except Resolver404:
        return True
    return set(_settings.aliases()).isdisjoint(getattr(view, "_non_atomic_requests", ()))


@functools.cache
def _gate(alias: str, is_atomic: bool, required: Any, timeout_s: float | None) -> Gate:
    """Shared by the process's handlers, of which the one for relayed requests is made later."""
    return Gate(
        _participants.participant(alias),
        "django",
        lambda facts, body: relay.in_thread(_serve_relayed, environ_of(facts, body)),
        require_header=required,
        atomic_requests=is_atomic and _wants_transaction,
        timeout_s=timeout_s,
    )


_handler = functools.cache(WSGIHandler)


def _serve_relayed(environ: dict[str, Any]) -> Response:
    """Through all the middleware, since what that adds to a request cannot be sent along."""
    return relayed_response(_handler(), environ)
