"""What is left of a query or a body without the choices that its encoder was free to make.

Each result is a list of parts, led by the way in which it was read. Whatever two servers might read
differently is kept byte for byte. Digests of the results are stored, so they must not change.
"""

import json
import re
from email.message import Message
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

K = TypeVar("K", str, bytes)
V = TypeVar("V")

# Parsing blocks the event loop.
_MAX_PARSED_BYTES = 1 << 20
_MAX_PARTS = 10_000
_MAX_TYPE_BYTES = 1024

_FIELD = re.compile(rb"([\w.~*%+\-\[\]!'(),/:@$?]+)=([\w.~*%+\-\[\]!'(),/:@$?]*)")
_STARRED = re.compile(rb"(^|;)\s*\w+\*")
_PART_NAME = re.compile(rb'\r\ncontent-disposition: *form-data; *name="([^"\\\r\n]*)"', re.I)


def of_query(query: bytes) -> list[bytes]:
    fields = _form(query)
    return [b"exact", query] if fields is None else [b"form", fields]


def of_body(content_type: bytes, coding: bytes, body: bytes) -> list[bytes]:
    if coding.lower() == b"gzip" and body.startswith(b"\x1f\x8b"):
        # Without the time at which it was compressed.
        body = body[:4] + body[8:]
    # `Message` takes quadratic time over parameters, and raises for some whose name has a "*".
    if len(content_type) > _MAX_TYPE_BYTES or _STARRED.search(content_type):
        return [b"exact", content_type, coding, body]
    header = Message()
    header["content-type"] = content_type.decode("ascii", errors="backslashreplace")
    kind = header.get_content_type()
    parameters = dict(header.get_params([])[1:])
    boundary = parameters.pop("boundary", None)
    if str(parameters.get("charset")).lower() == "utf-8":
        del parameters["charset"]
    content = None
    if not coding and "charset" not in parameters:
        if kind == "application/json" or kind.endswith("+json"):
            content = _json(body)
        elif kind == "application/x-www-form-urlencoded":
            content = _form(body)
        elif kind == "multipart/form-data" and isinstance(boundary, str):
            content = _multipart(body, boundary.encode())
    if content is None:
        return [b"exact", content_type, coding, body]
    return [b"parsed", ascii([kind, _in_order(list(parameters.items()))]).encode(), content]


def _in_order(fields: list[tuple[K, V]]) -> list[tuple[K, V]]:
    """Where a name repeats, the order may say which values belong together."""
    are_distinct = len({name for name, _ in fields}) == len(fields)
    return sorted(fields, key=lambda field: field[0]) if are_distinct else fields


def _json(body: bytes) -> bytes | None:
    if len(body) > _MAX_PARSED_BYTES:
        return None

    def members(pairs: list[tuple[str, Any]]) -> object:
        return tuple(_in_order(pairs))

    try:
        # A number stays as it was written, since 1 and 1.0 are not the same to every reader.
        value = json.loads(
            body.decode(), object_pairs_hook=members, parse_int=str.encode, parse_float=str.encode
        )
        return ascii(value).encode()
    except (ValueError, RecursionError):
        return None


def _form(text: bytes) -> bytes | None:
    if len(text) > _MAX_PARSED_BYTES:
        return None
    fields = []
    for field in text.split(b"&"):
        if not (match := _FIELD.fullmatch(field)):
            return None
        name, value = (unquote_to_bytes(side.replace(b"+", b" ")) for side in match.groups())
        fields.append((name, value))
    return _joined(fields)


def _multipart(body: bytes, boundary: bytes) -> bytes | None:
    count = body.count(b"--" + boundary)
    if not 0 < count <= _MAX_PARTS:
        return None
    pieces = (b"\r\n" + body).split(b"\r\n--" + boundary)
    if len(pieces) != count + 1 or pieces[0] or pieces[-1] not in (b"--", b"--\r\n"):
        return None
    fields = []
    for part in pieces[1:-1]:
        if not (match := _PART_NAME.search(part.partition(b"\r\n\r\n")[0])):
            return None
        fields.append((match[1], part))
    return _joined(fields)


def _joined(fields: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%d:%b" % (len(side), side) for field in _in_order(fields) for side in field)
