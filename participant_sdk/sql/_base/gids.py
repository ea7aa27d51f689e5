"""The names that branches go by in a database server.

A server has one namespace for all of its databases, so each name carries the id of a store: one
participant name on one database. Whatever does not parse here is not ours.
"""

import re
from typing import NamedTuple, Self

from txcoord.wire import ids

_PREFIX = "txcoord:1:"
_GID = re.compile(rf"{_PREFIX}([0-9a-f]{{16}}):(.*)", re.DOTALL)
_XA_FORMAT = 1


class Gid(NamedTuple):
    """Both parts are hex digits and dashes, so they need no escaping."""

    store_id: str
    transaction_id: str

    def __str__(self) -> str:
        """For PREPARE TRANSACTION."""
        return f"{_PREFIX}{self.store_id}:{self.transaction_id}"

    @property
    def xid(self) -> str:
        """For XA statements, quotes included."""
        return f"'{self.transaction_id}','{_PREFIX}{self.store_id}'"

    @property
    def label(self) -> str:
        """The application_name of a PostgreSQL branch at work, which has room for 63 bytes."""
        return f"txc:{self.store_id[:8]}:{self.transaction_id}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _GID.fullmatch(text)
        return cls(match[1], match[2]) if match and ids.is_transaction_id(match[2]) else None

    @classmethod
    def parse_xid(cls, format_id: int, gtrid_bytes: int, data: bytes | str) -> Self | None:
        """From the columns of XA RECOVER."""
        text = data if isinstance(data, str) else bytes(data).decode("latin-1")
        gid = cls.parse(f"{text[gtrid_bytes:]}:{text[:gtrid_bytes]}")
        return gid if format_id == _XA_FORMAT else None


def labelled_transaction(application_name: str) -> str | None:
    """The transaction in a `Gid.label`."""
    is_ours = application_name.startswith("txc:") and ids.is_transaction_id(application_name[13:])
    return application_name[13:] if is_ours else None
