"""The response that is saved for a key, and those that are given in place of the application's."""

from typing import Self

import msgspec

from participant_sdk._base.errors import TransactionAborted, TransactionError
from participant_sdk.integrations._http import plain_text

# Headers and body together. In base64 that stays well within the limit of a stored result.
MAX_RESPONSE_BYTES = 512 << 10
REPEAT = "Repeat the request with the same Idempotency-Key."
# An abort says nothing of what the handler did to something that is no participant.
EFFECTS = "Any effects that the request had outside the transaction remain."


class Response(msgspec.Struct):
    """A stored format."""

    status: int
    headers: list[tuple[bytes, bytes]]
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
    """The middleware answers in place of the application."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        headers, body = plain_text(text)
        if status in (409, 503):
            headers.append((b"retry-after", b"1"))
        self.response = Response(status, headers, body)


def not_committed(error: TransactionError) -> Rejected:
    if not isinstance(error, TransactionAborted):
        return Rejected(503, f"The request may or may not have taken effect. {REPEAT}")
    text = f"The transaction aborted: {error.reason.name}. {EFFECTS}"
    return Rejected(503, f"{text} {REPEAT}") if error.retryable else Rejected(500, text)
