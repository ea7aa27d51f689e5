"""Runs a WSGI request in its caller's transaction, or in one of its own."""

from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from participant_sdk._participant.participant import Participant
from participant_sdk.integrations._serving import relay
from participant_sdk.integrations._serving.answers import Rejected, Response
from participant_sdk.integrations._serving.attempt import wait
from participant_sdk.integrations._serving.gate import Elsewhere, Gate
from participant_sdk.integrations.wsgi._environ import environ_of, facts_of, read_body
from participant_sdk.integrations.wsgi._exchange import Exchange, answer, relayed_response

_HEADER = "HTTP_TXCOORD_CONTEXT"


class TransactionMiddleware:
    """Runs a request that has the txcoord-context header inside its transaction.

    `atomic_requests=True` gives any other POST, PUT, PATCH or DELETE a transaction of its own,
    with `timeout`. `require_header=True` refuses any other whose method may write. Each may also be
    a function of a WSGI environ.
    """

    def __init__(
        self,
        app: WSGIApplication,
        participant: Participant,
        *,
        atomic_requests: bool | Callable[[WSGIEnvironment], bool] = False,
        timeout: float | None = None,
        require_header: bool | Callable[[WSGIEnvironment], bool] = False,
    ) -> None:
        self.app = app
        self._gate = Gate(
            participant,
            "wsgi",
            lambda facts, body: relay.in_thread(self._serve_relayed, facts, body),
            require_header=require_header,
            atomic_requests=atomic_requests,
            timeout_s=timeout,
        )

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        gate, method, attempt = self._gate, environ["REQUEST_METHOD"], None
        if _HEADER not in environ and not gate.may_apply(method):
            return self.app(environ, start_response)
        # A server joins repeated headers with commas.
        values = environ[_HEADER].split(",") if _HEADER in environ else []
        try:
            try:
                if gate.applies(method, values, environ):
                    attempt = gate.open_blocking(values, f"{method} {environ.get('PATH_INFO', '')}")
            except Elsewhere as elsewhere:
                body = read_body(environ, relay.MAX_BYTES)
                response, changed = wait(gate.relay(elsewhere, facts_of(environ), body))
                environ.update(changed)
                return answer(start_response, response)
        except Rejected as rejection:
            return answer(start_response, rejection.response)
        if attempt is None:
            return self.app(environ, start_response)
        # The header is spent, and forwarding it would abort the transaction.
        environ.pop(_HEADER, None)
        return Exchange(attempt).run(self.app, environ, start_response)

    def _serve_relayed(self, facts: dict[str, Any], body: bytes) -> Response:
        environ = environ_of(facts, body)
        response = relayed_response(self, environ)
        facts.update(facts_of(environ))
        return response
