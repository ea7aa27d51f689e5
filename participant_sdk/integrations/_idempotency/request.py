"""A request's Idempotency-Key, and the digests that are stored for it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from participant_sdk.integrations._http import SAFE_METHODS
from participant_sdk.integrations._idempotency import encodings
from participant_sdk.integrations._serving.answers import Rejected
from txcoord.wire.http_keys import digest

MAX_KEY_BYTES = 255
_MAX_HEADER_BYTES = 8 * MAX_KEY_BYTES

_TEXT = rb'(?:[ !#-\[\]-~]|\\["\\])*'
_PARAMETERS = rb'(?:; *[a-z*][a-z0-9_.*-]*(?:=(?:"%b"|[!#-+\--:<-~]+))?)*' % _TEXT
# A bare key has no parameters: a ";" is part of it.
_KEY = re.compile(rb'"(%b)"%b|([ !#-~]*)' % (_TEXT, _PARAMETERS))


@dataclass(frozen=True, slots=True)
class Request:
    """All but the body."""

    method: str
    path: str
    query: bytes
    headers: Iterable[tuple[bytes, bytes]]
    root_path: str

    def values(self, header: bytes) -> list[bytes]:
        return [value for name, value in self.headers if name.lower() == header]

    @property
    def is_keyed(self) -> bool:
        return self.method not in SAFE_METHODS and bool(self.values(b"idempotency-key"))

    def key(self) -> bytes:
        """The quoted form of the IETF's draft and the bare form name the same key."""
        key, *others = {_parse_key(value) for value in self.values(b"idempotency-key")}
        if others:
            raise Rejected(400, "The request has several different Idempotency-Key headers.")
        if not 0 < len(key) <= MAX_KEY_BYTES:
            raise Rejected(
                400, f"An Idempotency-Key is from 1 to {MAX_KEY_BYTES} printable ASCII characters."
            )
        return key

    def fingerprint(self, body: bytes) -> str:
        """The same for a request that its client has only encoded again."""
        kind, coding = (b",".join(self.values(h)) for h in (b"content-type", b"content-encoding"))
        content = encodings.of_body(kind, coding, body)
        return digest(self.method, self.path, *encodings.of_query(self.query), *content)

    def exact_fingerprint(self, body: bytes) -> str:
        """The one that version 0.1 stored. It has fewer parts, so it equals no `fingerprint`."""
        return digest(self.method, self.path, self.query, body)

    def nameless_fingerprint(self, body: bytes) -> str:
        """The one that version 0.1 stored for an application with no name."""
        hosts = [host.lower() for host in self.values(b"host")]
        address: list[str | bytes] = [*hosts, self.root_path] if hosts else []
        return digest(self.method, self.path, self.query, body, *address)


def check_size(body: bytes, max_bytes: int) -> None:
    if len(body) > max_bytes:
        what = "The body of a request with an Idempotency-Key"
        raise Rejected(413, f"{what} is over the limit of {max_bytes:,} bytes.")


def _parse_key(value: bytes) -> bytes:
    """Empty if it is malformed."""
    match = len(value) <= _MAX_HEADER_BYTES and _KEY.fullmatch(value.strip(b" \t"))
    return (match[2] or re.sub(rb"\\(.)", rb"\1", match[1] or b"")) if match else b""
