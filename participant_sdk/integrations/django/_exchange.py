"""Between Django's requests and responses, and the HTTP logic that all middleware shares."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest, HttpResponse

from participant_sdk._base.errors import TransactionAborted
from participant_sdk._context.scope import TOP, ambient, scope_variable
from participant_sdk.integrations._serving.answers import Headers, Rejected, Response
from participant_sdk.integrations._serving.attempt import Attempt, wait
from participant_sdk.integrations._serving.own import OwnAttempt

_ATTEMPT = "_txcoord_attempt"


def run(attempt: Attempt, request: HttpRequest, get_response: Callable[[HttpRequest], Any]) -> Any:
    """Returns the response once it may be sent."""
    response = None
    setattr(request, _ATTEMPT, attempt)
    try:
        try:
            with ambient(attempt.scope):
                response = get_response(request)
                _settle(attempt, response)
            if attempt.is_open:
                wait(attempt.commit())
                if response.streaming:
                    held = attempt.held()
                    response.streaming_content = _each(held) if response.is_async else held
        except BaseException as error:
            wait(attempt.abort(error))
            raise
    except Rejected as rejection:
        answer: Any = to_django(rejection.response)
        # Such as the file of a FileResponse.
        answer._resource_closers += getattr(response, "_resource_closers", [])
        return answer
    return response


def fail(request: HttpRequest, raised: Exception) -> HttpResponse | None:
    """Takes what the view raised, before Django or other middleware makes a response of it."""
    attempt: Attempt | None = getattr(request, _ATTEMPT, None)
    if attempt is None or not attempt.is_open or attempt.scope.transaction is None:
        return None
    attempt.scope.transaction.fail_with(raised)
    if isinstance(attempt, OwnAttempt):
        cause = attempt.scope.transaction.error()
        # As under Django's ATOMIC_REQUESTS, error pages and error logs come after the rollback.
        scope_variable.set(TOP)
        try:
            wait(attempt.abort(cause if isinstance(cause, TransactionAborted) else raised))
        except Rejected as rejection:
            return to_django(rejection.response)
    return None


def _settle(attempt: Attempt, response: Any) -> None:
    _add_headers(response, attempt.start_blocking(response.status_code, headers_of(response)))
    if not attempt.is_open:
        return
    if not response.streaming:
        attempt.add(response.content)
    elif response.is_async:
        async_to_sync(_hold)(attempt, response.streaming_content)
    else:
        for chunk in response.streaming_content:
            attempt.add(chunk)


async def _hold(attempt: Attempt, chunks: AsyncIterator[bytes]) -> None:
    async for chunk in chunks:
        attempt.add(chunk)


async def _each(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


def headers_of(response: Any) -> Headers:
    cookies = [("Set-Cookie", cookie.OutputString()) for cookie in response.cookies.values()]
    return [(n.encode(), v.encode("latin-1")) for n, v in (*response.items(), *cookies)]


def to_django(response: Response) -> HttpResponse:
    answer = HttpResponse(response.body, status=response.status)
    del answer["Content-Type"]
    _add_headers(answer, response.headers)
    return answer


def _add_headers(response: Any, headers: Headers) -> None:
    for name, value in headers:
        if name.lower() == b"set-cookie":
            response.cookies.load(value.decode("latin-1"))
        else:
            response[name.decode()] = value.decode("latin-1")


def environ_of(request: Any) -> dict[str, Any]:
    """Its plain values, as a WSGI server would give them, also under an ASGI server."""
    environ = {name: value for name, value in request.META.items() if isinstance(value, str | int)}
    script = request.path.removesuffix(request.path_info)
    for name, text in (("SCRIPT_NAME", script), ("PATH_INFO", request.path_info)):
        environ[name] = text.encode().decode("latin-1")
    if hasattr(request, "scope"):
        environ["QUERY_STRING"] = request.META["QUERY_STRING"].encode().decode("latin-1")
    return environ | {"wsgi.url_scheme": request._get_scheme()}
