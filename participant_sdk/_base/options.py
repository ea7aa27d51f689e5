"""The plain values of the public interface."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class TransactionOption(Enum):
    """How a method or a block relates to the caller's transaction. The values are the wire's."""

    CREATE = 1
    CREATE_OR_JOIN = 2
    JOIN = 3
    SUPPRESS = 4
    SUPPORTED = 5
    NOT_ALLOWED = 6


# The only ways out of a transaction.
LEAVING = (TransactionOption.CREATE, TransactionOption.SUPPRESS)


class Outcome(Enum):
    """What `Client.outcome` can say. Only COMMITTED and ABORTED are final."""

    COMMITTED = 1
    ABORTED = 2
    PENDING = 3
    UNKNOWN = 4


@dataclass(slots=True)
class Call:
    """A method and its arguments. The result is decoded as `returns`, else as plain JSON."""

    participant: str
    method: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    returns: Any = Any
