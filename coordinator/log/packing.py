"""Compresses the entries that only wait to expire, such as finished sagas."""

import contextlib
import zlib

from coordinator.core import Entry

# A shorter body gains little, and a longer one would hold up the event loop.
_MIN_PACKED_BYTES = 256
# The rest is part of the logs' format, so never change it.
MAX_PACKED_BYTES = 4 << 10
# No header, and a window that covers the longest.
_WINDOW_BITS = -13
# How fields that are not set tend to look.
_COMMON = (
    '",false,"",null,1]],false,false,false,null,0,false,0,0,null,false,false]],0,"",[],0,"",'
    '0,null,null,-1,false,false,null,[],"",""]'
)


def pack_body(entry: Entry) -> bytes | None:
    """None if it is to be stored as it is."""
    body = b"" if entry.expires_ms is None else entry.body.encode()
    if not _MIN_PACKED_BYTES <= len(body) <= MAX_PACKED_BYTES:
        return None
    packer = zlib.compressobj(wbits=_WINDOW_BITS, memLevel=4, zdict=_likely(entry.key, entry.alias))
    return packer.compress(body) + packer.flush()


def unpack_body(key: str, alias: str | None, packed: bytes) -> str:
    """Raises ValueError, and not LogUnusable: one bad entry must not stop the daemon."""
    unpacker = zlib.decompressobj(_WINDOW_BITS, _likely(key, alias))
    with contextlib.suppress(zlib.error, UnicodeDecodeError):
        body = unpacker.decompress(packed, MAX_PACKED_BYTES + 1)
        if unpacker.eof:
            return body.decode()
    raise ValueError(f"The log's entry {key!r} is damaged. Restore the log from a backup.")


def _likely(key: str, alias: str | None) -> bytes:
    """Text that the body is likely to repeat."""
    return f"{_COMMON}{key}{alias or ''}".encode()
