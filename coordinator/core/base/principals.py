"""Who a caller is, and what belongs to it."""

from enum import StrEnum, auto
from typing import NamedTuple

from txcoord.wire.failures import Refused, reasons
from txcoord.wire.partitions import layout_of

# No name holds a control character, so a scoped name splits in only one way.
_SCOPE_MARK = "\x1f"


class Role(StrEnum):
    CLIENT = auto()
    PARTICIPANT = auto()
    MONITOR = auto()
    BACKUP = auto()
    ADMIN = auto()
    # A caller with no token, where the daemon admits those. No token has this role.
    ANONYMOUS = auto()


class Principal(NamedTuple):
    """A caller, as its token describes it."""

    # Owns transactions, operation ids and sagas. All tokens of one name share it.
    identity: str
    role: Role
    # The participants that it may use, or None for all.
    reach: frozenset[str] | None = None
    token_id: str = ""

    def owns(self, identity: str) -> bool:
        """What was done without a token belongs to nobody in particular."""
        return identity in ("", self.identity)

    def reaches(self, participant: str) -> bool:
        """The name of a group stands for all of its partitions."""
        reach = self.reach
        return reach is None or participant in reach or layout_of(participant).group in reach


ANONYMOUS = Principal("", Role.ANONYMOUS)


def denied(message: str) -> Refused:
    return Refused(reasons.REASON_PERMISSION_DENIED, message)


def not_yours(transaction_id: str) -> Refused:
    return denied(f"Transaction {transaction_id} belongs to another identity.")


def out_of_reach(identity: str, participant: str) -> Refused:
    return denied(f'The token of "{identity}" may not use participant {participant[:256]!r}.')


def scoped(identity: str, name: str) -> str:
    """An operation id or order key as the core and the log know it. Each identity has its own."""
    return f"{identity}{_SCOPE_MARK}{name}" if identity and name else name


def unscoped(name: str) -> str:
    """An operation id or order key as its owner wrote it."""
    return name.rpartition(_SCOPE_MARK)[2]


def owner_of(name: str) -> str:
    """The identity to which an operation id or order key is scoped."""
    return name.rpartition(_SCOPE_MARK)[0]
