"""Turns any key into a short ASCII name of a row. Names sort as the keys' UTF-8 bytes do."""

import hashlib
import re

# A name that would be longer is cut here, and ends in a hash. Such names sort only this far.
_MAX_LENGTH = 400
_ESCAPED = re.compile(rb"[-=_~]([0-9a-f]{2})")


def _escape(byte: int) -> str:
    if bytes([byte]).isalnum():
        return chr(byte)
    # Each mark lies in the same gap between digits and letters as the bytes that it stands for.
    mark = "-" if byte < ord("0") else "=" if byte < ord("A") else "_" if byte < ord("a") else "~"
    return f"{mark}{byte:02x}"


_ESCAPES = [_escape(byte) for byte in range(256)]


def name_of(key: str) -> str:
    name = key.encode().decode("latin-1").translate(_ESCAPES)
    return name if len(name) <= _MAX_LENGTH else f"{sorted_part(name)}.{digest(name)}"


def key_of(name: str) -> str:
    """Only for a name that is not cut."""
    return _ESCAPED.sub(lambda match: bytes([int(match[1], 16)]), name.encode()).decode()


def is_cut(name: str) -> bool:
    return len(name) > _MAX_LENGTH


def sorted_part(name: str) -> str:
    return name[:_MAX_LENGTH]


def digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()
