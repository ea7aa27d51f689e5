"""The WSGI side of the Idempotency-Key header."""

from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from participant_sdk import sync
from participant_sdk._client.client import Client
from participant_sdk.integrations._idempotency.keys import Keys
from participant_sdk.integrations._idempotency.request import check_size
from participant_sdk.integrations._serving.answers import Rejected, Response
from participant_sdk.integrations._serving.attempt import wait
from participant_sdk.integrations.wsgi._environ import read_body, request_of, set_body
from participant_sdk.integrations.wsgi._exchange import Exchange, answer


class IdempotencyMiddleware:
    """Runs a request that has the header in a transaction, which also saves its response.

    `client` is a `sync.Client` or a participant's client, and `caller(environ)` names the
    authenticated user. The other options are those of the ASGI middleware.
    """

    def __init__(
        self,
        app: WSGIApplication,
        client: sync.Client | Client,
        *,
        caller: Callable[[WSGIEnvironment], str | None],
        service: str = "",
        wait: bool = False,
        timeout: float | None = None,
        max_request_bytes: int = 10 << 20,
    ) -> None:
        if not callable(caller):
            raise TypeError("caller must be a function that names the user of a WSGI environ.")
        self.app = app
        self._keys = Keys(client, service, wait, timeout)
        self._caller = caller
        self._max_request_bytes = max_request_bytes

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if "HTTP_IDEMPOTENCY_KEY" not in environ or not (request := request_of(environ)).is_keyed:
            return self.app(environ, start_response)
        try:
            name = self._keys.check(request, self._caller(environ))
            body = read_body(environ, self._max_request_bytes)
            check_size(body, self._max_request_bytes)
            claimed = wait(self._keys.claim(name, request, body))
        except Rejected as rejection:
            return answer(start_response, rejection.response)
        if isinstance(claimed, Response):
            return answer(start_response, claimed)
        set_body(environ, body)
        response = Exchange(claimed).run(self.app, environ, start_response)
        if claimed.joined_nothing:
            self._keys.warn_of_joining_nothing(f"{request.method} {request.path}")
        return response
