"""Transaction ids and context headers.

An id is `<epoch: 16>-<stamp: 12>-<random: 20>` in lower-case hex. At 50 bytes it fits an XA gtrid.
"""

import hashlib
import re
from random import Random

HEADER_NAME = "txcoord-context"
# The `function` of a `Begin` whose code has no name, such as a block.
NAMELESS_FUNCTION = "*"

_ID = r"[0-9a-f]{16}-[0-9a-f]{12}-[0-9a-f]{20}"
_TICKET = r"[0-9a-f]{32}"
_HEADER = re.compile(rf"1\.({_ID})\.({_TICKET})")

is_transaction_id = re.compile(_ID).fullmatch
find_transaction_id = re.compile(_ID).search
is_saga_id = re.compile(r"saga-[0-9a-f]{12}-[0-9a-f]{20}").fullmatch
is_ticket = re.compile(_TICKET).fullmatch


def new_identity(random: Random) -> str:
    """An id for an epoch, a log or a store."""
    return f"{random.getrandbits(64):016x}"


def id_prefix(epoch_id: str, stamp_ms: int) -> str:
    return f"{epoch_id}-{stamp_ms:012x}-"


def new_transaction_id(prefix: str, random: Random) -> str:
    return prefix + random.randbytes(10).hex()


def epoch_of(transaction_id: str) -> str:
    return transaction_id[:16]


def stamp_of(transaction_id: str) -> int:
    return int(transaction_id[17:29], 16)


def new_saga_id(stamp_ms: int, random: Random) -> str:
    """These sort by age."""
    return f"saga-{stamp_ms:012x}-{random.randbytes(10).hex()}"


def saga_id_in(transaction_id: str, operation_id: str) -> str:
    """The id of a saga that a transaction starts, which its caller can know before the commit."""
    digest = hashlib.sha256(f"{transaction_id}/{operation_id}".encode()).hexdigest()
    return f"saga-{stamp_of(transaction_id):012x}-{digest[:20]}"


def stamp_of_saga(saga_id: str) -> int:
    return int(saga_id[5:17], 16)


def new_ticket(random: Random) -> str:
    return random.randbytes(16).hex()


def format_header(transaction_id: str, ticket: str) -> str:
    return f"1.{transaction_id}.{ticket}"


def parse_header(value: str) -> tuple[str, str] | None:
    """The transaction id and the ticket, or None if the value is malformed."""
    match = _HEADER.fullmatch(value.strip())
    return (match[1], match[2]) if match else None
