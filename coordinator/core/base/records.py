"""What the core keeps in the decision log."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

NEVER_MS = 1 << 62


class Decision(Struct, array_like=True):
    """A commit, or an operator's abort. Every other abort is presumed."""

    transaction_id: str
    # The participants that wrote, and so must acknowledge.
    participants: Sequence[str] = ()
    results_json: Sequence[str] = ()
    operation_id: str | None = None
    fingerprint: str | None = None
    # In the log's elapsed time. None until every participant has acknowledged.
    expires_ms: int | None = None
    committed: bool = True
    # Who may read it. Empty if it was begun without a token.
    identity: str = ""


class Registration(Struct, array_like=True):
    """The store that holds a participant's name."""

    name: str
    store_id: str
    position: int = 0
    # A log mark of this store's that does not fit this log, and that an operator accepted.
    accepted_mark: str = ""
    # An operator gave the store up for lost.
    retired: bool = False
    # When an operator last accepted an older copy, or another store, in the log's elapsed time.
    replaced_ms: int = -1


class Heuristic(Struct, array_like=True, frozen=True):
    transaction_id: str
    participant: str
    # What was decided, and what the branch did not do.
    committed: bool
    # For an abort that left part of a branch's work behind: what its participant said of that.
    left_behind: str = ""


class EpochRecord(Struct, array_like=True):
    epoch_id: str
    # How many writes of the epoch the log holds.
    position: int = 0
    # Whether an absent id proves an abort.
    whole: bool = True


class Entry(Struct, array_like=True, frozen=True):
    """Anything else that the core keeps, such as a saga. The log never looks inside `body`."""

    # ASCII. Each user of entries has a prefix of its own, for keys and for aliases.
    key: str
    # What it is listed under. A later write may change it.
    kind: str
    body: str = ""
    # In the log's elapsed time. An entry with None is never pruned, and is read at every start.
    expires_ms: int | None = None
    # A second name to find it by, which no other entry has.
    alias: str | None = None


@dataclass
class Recovered:
    """What a new epoch starts from. It does not grow with finished history."""

    log_id: str
    elapsed_ms: int
    # Those not yet pruned, oldest first. The last one is the new epoch.
    epochs: list[EpochRecord]
    unconfirmed: list[Decision]
    registrations: list[Registration]
    heuristics: list[Heuristic]
    # Those that do not expire, by key.
    entries: list[Entry] = field(default_factory=list)
    # Whether another daemon could open a newer epoch while this one runs.
    is_shared: bool = False
    # How many of the latest epochs are kept, for the log and for each store. At least 1.
    kept_epochs: int = 100


@dataclass
class LogWrite:
    """One atomic write, applied in the order of the fields."""

    position: int = 0
    elapsed_ms: int = 0
    decisions: list[Decision] = field(default_factory=list)
    # Transaction id and `expires_ms`, for decisions that every participant has acknowledged.
    confirmed: list[tuple[str, int]] = field(default_factory=list)
    registrations: list[Registration] = field(default_factory=list)
    heuristics: list[Heuristic] = field(default_factory=list)
    cleared_heuristics: list[str] = field(default_factory=list)
    incomplete_epochs: list[str] = field(default_factory=list)
    # Their rows are deleted, and their decisions stay.
    pruned_epochs: list[str] = field(default_factory=list)
    # By key. Each replaces the entry with that key, if there is one.
    entries: dict[str, Entry] = field(default_factory=dict)


class Listing(NamedTuple):
    """Asks for up to `limit` entries of one kind with keys below `before_key`, highest first."""

    kind: str
    before_key: str
    limit: int


@dataclass
class Findings:
    """The answer to a batch of look-ups, read at one instant."""

    by_transaction: dict[str, Decision]
    by_operation: dict[str, Decision]
    # By epoch id: decisions stamped below this may have been pruned.
    watermarks_ms: dict[str, int]
    # By key, and also by alias.
    entries: dict[str, Entry] = field(default_factory=dict)
    listings: dict[Listing, list[Entry]] = field(default_factory=dict)
