"""Makes the rows that a SQLite log keeps for its retention small.

Rows that were written in full, as by format 1, read the same way.
"""

import zlib
from collections.abc import Iterable

from coordinator.core import Entry

# SQL. A decision is stored without its id, which has a column, and without a tail of defaults.
# That tail cannot be part of a JSON string, where quotes are escaped.
SHORT_RECORD = """replace(substr(value, instr(value, ',')), ',[],null,null,null,true,""]', ']')"""
WHOLE_RECORD = """'["' || transaction_id || '"' || substr(record, instr(record, ','))"""

# A shorter body gains little, and a longer one would hold up the event loop.
_MIN_PACKED_BYTES = 256
MAX_PACKED_BYTES = 4 << 10
# No header, and a window that covers the longest.
_WINDOW_BITS = -13
# How fields that are not set tend to look. It is part of the format, so never change it.
_COMMON = (
    '",false,"",null,1]],false,false,false,null,0,false,0,0,null,false,false]],0,"",[],0,"",'
    '0,null,null,-1,false,false,null,[],"",""]'
)

# Key, kind, body, expiry and alias, as the table has them.
Row = tuple[str, str, str | bytes, int | None, str | None]


def pack(entries: Iterable[Entry]) -> tuple[list[Entry], list[tuple[object, ...]], bytes]:
    """Compresses those that only wait to expire, such as finished sagas.

    Returns the others, and then these, with the start and the length of each body in the bytes.
    """
    plain, bodies = [], bytearray()
    packed: list[tuple[object, ...]] = []
    for entry in entries:
        body = b"" if entry.expires_ms is None else entry.body.encode()
        if not _MIN_PACKED_BYTES <= len(body) <= MAX_PACKED_BYTES:
            plain.append(entry)
            continue
        known = _likely(entry.key, entry.alias)
        packer = zlib.compressobj(wbits=_WINDOW_BITS, memLevel=4, zdict=known)
        body = packer.compress(body) + packer.flush()
        place = (len(bodies) + 1, len(body))
        packed.append((entry.key, entry.kind, entry.expires_ms, entry.alias, *place))
        bodies += body
    return plain, packed, bytes(bodies)


def unpack(row: Row) -> Entry:
    key, kind, body, expires_ms, alias = row
    if isinstance(body, bytes):
        body = zlib.decompressobj(_WINDOW_BITS, _likely(key, alias)).decompress(body).decode()
    return Entry(key, kind, body, expires_ms, alias)


def _likely(key: str, alias: str | None) -> bytes:
    """Text that the body is likely to repeat."""
    return f"{_COMMON}{key}{alias or ''}".encode()
