"""Makes the rows that a SQLite log keeps for its retention small.

Rows that were written in full, as by format 1, read the same way.
"""

from collections.abc import Iterable

from coordinator.core import Entry
from coordinator.log.packing import pack_body, unpack_body

# SQL. A decision is stored without its id, which has a column, and without a tail of defaults.
# That tail cannot be part of a JSON string, where quotes are escaped.
SHORT_RECORD = """replace(substr(value, instr(value, ',')), ',[],null,null,null,true,""]', ']')"""
WHOLE_RECORD = """'["' || transaction_id || '"' || substr(record, instr(record, ','))"""

# Key, kind, body, expiry and alias, as the table has them.
Row = tuple[str, str, str | bytes, int | None, str | None]


def pack(entries: Iterable[Entry]) -> tuple[list[Entry], list[tuple[object, ...]], bytes]:
    """The plain ones, and then the packed, with each body's start and length in the bytes."""
    plain, bodies = [], bytearray()
    packed: list[tuple[object, ...]] = []
    for entry in entries:
        if (body := pack_body(entry)) is None:
            plain.append(entry)
            continue
        place = (len(bodies) + 1, len(body))
        packed.append((entry.key, entry.kind, entry.expires_ms, entry.alias, *place))
        bodies += body
    return plain, packed, bytes(bodies)


def unpack(row: Row) -> Entry:
    key, kind, body, expires_ms, alias = row
    if isinstance(body, bytes):
        body = unpack_body(key, alias, body)
    return Entry(key, kind, body, expires_ms, alias)
