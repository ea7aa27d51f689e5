"""Between Django's requests and responses, and the HTTP logic that all middleware shares."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest, HttpResponse

from participant_sdk._base.errors import TransactionAborted
from participant_sdk._context.scope import ambient
from participant_sdk.integrations._serving.answers import Headers, Rejected, Response
from participant_sdk.integrations._serving.attempt import Attempt, wait
from participant_sdk.integrations._serving.own import OwnAttempt

# On a request: what its view raised. Django turns that into a response before middleware sees it.
RAISED = "_txcoord_raised"


def run(attempt: Attempt, request: HttpRequest, get_response: Callable[[HttpRequest], Any]) -> Any:
    """Returns the response once it may be sent."""
    response = None
    try:
        try:
            with ambient(attempt.scope):
                response = get_response(request)
                _settle(attempt, response, getattr(request, RAISED, None))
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


def _settle(attempt: Attempt, response: Any, raised: Exception | None) -> None:
    transaction = attempt.scope.transaction
    if raised is not None and transaction is not None and attempt.is_open:
        transaction.fail_with(raised)
        if isinstance(attempt, OwnAttempt):
            # Whatever response an error handler has made of it.
            cause = transaction.error()
            wait(attempt.abort(cause if isinstance(cause, TransactionAborted) else raised))
    _add_headers(response, wait(attempt.start(response.status_code, headers_of(response))))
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
