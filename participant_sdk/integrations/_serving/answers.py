"""A whole response, and those that middleware gives in place of the application's."""

from typing import Self

import msgspec

from participant_sdk.integrations import _failure_header
from txcoord.wire.failures import Failure

Headers = list[tuple[bytes, bytes]]

# An abort says nothing of what the handler did to something that is no participant.
EFFECTS = "Any effects that the request had outside the transaction remain."


class Response(msgspec.Struct):
    """A stored format."""

    status: int
    headers: Headers
    body: bytes = b""
    version: int = 1

    def to_saved(self) -> object:
        return msgspec.json.decode(msgspec.json.encode(self))

    @classmethod
    def replay(cls, saved: object) -> Self:
        response = msgspec.convert(saved, cls)
        response.headers.append((b"idempotent-replayed", b"true"))
        return response


class Rejected(Exception):
    """The middleware answers in place of the application. `failure` is for a joining caller."""

    def __init__(self, status: int, text: str, failure: Failure | None = None) -> None:
        super().__init__(text)
        body = f"{text}\n".encode(errors="replace")
        headers = [
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(body)),
        ]
        if failure is not None:
            headers.append(failure_header(failure))
        elif status in (409, 503):
            headers.append((b"retry-after", b"1"))
        self.failure = failure
        self.response = Response(status, headers, body)


def failure_header(failure: Failure) -> tuple[bytes, bytes]:
    return _failure_header.NAME.encode(), _failure_header.encode(failure).encode()
