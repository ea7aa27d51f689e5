"""What the core asks its surroundings to do."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from coordinator.core.access import ANONYMOUS, Principal
from coordinator.core.records import Entry, Findings, Listing, LogWrite
from txcoord.v1.coordinator_pb2 import Reply
from txcoord.v1.participant_pb2 import ToParticipant
from txcoord.wire.failures import Failure


class Caller(NamedTuple):
    """A request that awaits its reply."""

    peer: int
    number: int
    kind: str
    who: Principal = ANONYMOUS


class Notice(NamedTuple):
    """A line for the operator's log."""

    level: Literal["info", "warning", "error"]
    event: str
    fields: dict[str, object]


@dataclass
class Lookups:
    transaction_ids: list[str] = field(default_factory=list)
    operation_ids: list[str] = field(default_factory=list)
    entry_names: list[str] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    continuations: list[Callable[[Findings], None]] = field(default_factory=list)


class BrokenInvariant(Exception):
    """A bug. The process must stop rather than decide anything more."""


class ProtocolViolation(Exception):
    """A participant sent nonsense, and loses its stream."""


class Impostor(ProtocolViolation):
    """A participant gave a name that is not its token's."""


class Effects:
    """Collects effects until they are taken.

    Messages may leave at once: whatever must wait for the disk is produced only by `Core.written`.
    A look-up must see every write that was asked for before it.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.is_shared = is_shared
        self.replies: defaultdict[int, list[Reply]] = defaultdict(list)
        self.messages: defaultdict[int, list[ToParticipant]] = defaultdict(list)
        # Participant streams to end, after their messages.
        self.hangups: list[int] = []
        self.notices: list[Notice] = []
        self.write = LogWrite()
        self.write_is_due = False
        self.after_write: list[Callable[[], None]] = []
        self.lookups = Lookups()

    def fail(self, caller: Caller, failure: Failure) -> None:
        self.replies[caller.peer].append(Reply(number=caller.number, failure=failure))

    def notice(
        self, level: Literal["info", "warning", "error"], event: str, **fields: object
    ) -> None:
        self.notices.append(Notice(level, event, fields))

    def when_durable(self, then: Callable[[], None]) -> None:
        """Writes what has collected, and then continues."""
        self.write_is_due = True
        self.after_write.append(then)

    def when_leading(self, then: Callable[[], None]) -> None:
        """For answers that write nothing, and that would be wrong if a newer epoch existed.

        Only a write that passes the fence proves that none does.
        """
        if self.is_shared:
            self.when_durable(then)
        else:
            then()

    def find_transaction(self, transaction_id: str, then: Callable[[Findings], None]) -> None:
        self.find_transactions([transaction_id], then)

    def find_transactions(self, ids: list[str], then: Callable[[Findings], None]) -> None:
        self.lookups.transaction_ids += ids
        self.lookups.continuations.append(then)

    def find_operation(self, operation_id: str, then: Callable[[Findings], None]) -> None:
        self.lookups.operation_ids.append(operation_id)
        self.lookups.continuations.append(then)

    def find_entry(self, name: str, then: Callable[[Entry | None], None]) -> None:
        """By key or by alias."""
        self.lookups.entry_names.append(name)
        self.lookups.continuations.append(lambda findings: then(findings.entries.get(name)))

    def list_entries(self, listings: list[Listing], then: Callable[[list[Entry]], None]) -> None:
        self.lookups.listings += listings
        self.lookups.continuations.append(
            lambda findings: then([e for listing in listings for e in findings.listings[listing]])
        )

    def put_entry(self, entry: Entry) -> None:
        self.write.entries[entry.key] = entry
        self.write_is_due = True
