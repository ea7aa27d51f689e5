"""Reads a WSGI request, and rebuilds one that was relayed."""

import io
import os
import sys
from typing import Any
from wsgiref.types import WSGIEnvironment

from participant_sdk.integrations._idempotency.request import Request
from participant_sdk.integrations._serving.answers import Rejected

# A server's own objects, which frameworks look for and use if they are there.
_SERVERS = ("wsgi.", "gunicorn.", "werkzeug.", "uwsgi.", "waitress.", "mod_wsgi.")
_INHERITED = "txcoord.inherited"


def read_body(environ: WSGIEnvironment, max_bytes: int) -> bytes:
    """Stops once it has more than `max_bytes`. Raises Rejected for one that was cut short."""
    text = environ.get("CONTENT_LENGTH") or ""
    length = int(text) if text.isdecimal() and len(text) < 20 else None
    if length is None and not environ.get("wsgi.input_terminated"):
        return b""
    wanted = max_bytes + 1 if length is None else min(length, max_bytes + 1)
    body = bytearray()
    while len(body) < wanted and (chunk := environ["wsgi.input"].read(wanted - len(body))):
        body += chunk
    if length is not None and len(body) < wanted:
        raise Rejected(400, "The body is shorter than its Content-Length.")
    return bytes(body)


def set_body(environ: WSGIEnvironment, body: bytes) -> None:
    environ.update({"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))})
    environ["wsgi.input_terminated"] = True
    environ.pop("HTTP_TRANSFER_ENCODING", None)


def request_of(environ: WSGIEnvironment) -> Request:
    """As ASGI would describe it, so that a key outlives a change of server."""
    headers = [
        (name.removeprefix("HTTP_").replace("_", "-").lower().encode(), value.encode("latin-1"))
        for name, value in environ.items()
        if name.startswith("HTTP_") or name == "CONTENT_TYPE"
    ]
    root, rest = (
        environ.get(name, "").encode("latin-1").decode(errors="surrogateescape")
        for name in ("SCRIPT_NAME", "PATH_INFO")
    )
    query = environ.get("QUERY_STRING", "").encode("latin-1")
    return Request(environ["REQUEST_METHOD"], root + rest, query, headers, root)


def facts_of(environ: WSGIEnvironment) -> dict[str, object]:
    """Some servers add the process's environment, with its passwords. Only the names travel."""
    facts, inherited = {}, []
    for name, value in environ.items():
        if type(value) is str and os.environ.get(name) == value:
            inherited.append(name)
        elif type(value) in (str, tuple, dict) or not name.startswith(_SERVERS):
            facts[name] = value
    return facts | {_INHERITED: inherited}


def environ_of(facts: dict[str, Any], body: bytes) -> WSGIEnvironment:
    environ = {name: os.environ[name] for name in facts[_INHERITED] if name in os.environ} | facts
    environ |= {
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
    set_body(environ, body)
    return environ
