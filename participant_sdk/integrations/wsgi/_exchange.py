"""Hands a WSGI app's response to the attempt that it runs in."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from http.client import responses
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from participant_sdk._context.scope import ambient
from participant_sdk.integrations._serving import relay
from participant_sdk.integrations._serving.answers import Headers, Rejected, Response
from participant_sdk.integrations._serving.attempt import Attempt, wait


class Exchange:
    """Runs the app to the end of a successful response, and is then the response that is sent.

    The server closes it afterwards, so what the app does on `close()` is outside the transaction.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._status = ""
        self._headers: list[tuple[str, str]] = []
        self._has_begun = False
        self._result: Iterable[bytes] = ()
        self._rest: Iterator[bytes] = iter(())
        self._passed: list[bytes] = []
        self._ready: Iterable[bytes] = ()

    def run(
        self, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        try:
            try:
                self._settle(app, environ)
            except Rejected as rejection:
                self._rest, self._ready = iter(()), answer(start_response, rejection.response)
            else:
                start_response(self._status, self._headers)
        except BaseException:
            self.close()
            raise
        return self

    def _settle(self, app: WSGIApplication, environ: WSGIEnvironment) -> None:
        attempt = self._attempt
        try:
            with ambient(attempt.scope):
                self._result = app(environ, self._start_response)
                self._rest = iter(self._result)
                for chunk in self._rest:
                    self._write(chunk)
                    if self._has_begun and not attempt.is_open:
                        break
                self._begin()
            if attempt.is_open:
                wait(attempt.commit())
        except BaseException as error:
            wait(attempt.abort(error))
            raise
        self._ready = self._passed or attempt.held()

    def _start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        # Until the body begins, an error handler may start again.
        if exc_info and self._has_begun:
            raise exc_info[1].with_traceback(exc_info[2])
        self._status, self._headers = status, list(headers)
        return self._write

    def _write(self, chunk: bytes) -> None:
        if chunk:
            self._begin()
            (self._attempt.add if self._attempt.is_open else self._passed.append)(chunk)

    def _begin(self) -> None:
        if self._has_begun:
            return
        if not self._status:
            raise RuntimeError("The app answered without calling start_response().")
        self._has_begun = True
        added = self._attempt.start_blocking(int(self._status[:3]), _to_bytes(self._headers))
        self._headers += _to_text(added)

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain(self._ready, iter(self._next, None))

    def _next(self) -> bytes | None:
        with ambient(self._attempt.scope_after):
            return next(self._rest, None)

    def close(self) -> None:
        if close := getattr(self._result, "close", None):
            with ambient(self._attempt.scope_after):
                close()


def answer(start_response: StartResponse, response: Response) -> list[bytes]:
    status = f"{response.status} {responses.get(response.status, 'Unknown')}"
    start_response(status, _to_text(response.headers))
    return [response.body]


def relayed_response(app: WSGIApplication, environ: WSGIEnvironment) -> Response:
    """Runs the app as a server would, and keeps its whole response for another replica."""
    response, body = Response(0, []), bytearray()

    def start_response(status: str, headers: list[tuple[str, str]], _: Any = None) -> Any:
        response.status, response.headers = int(status[:3]), _to_bytes(headers)

    result = app(environ, start_response)
    try:
        for chunk in result:
            body += chunk
            relay.check_size(len(body))
    finally:
        if close := getattr(result, "close", None):
            close()
    response.body = bytes(body)
    return response


def _to_bytes(headers: list[tuple[str, str]]) -> Headers:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def _to_text(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
