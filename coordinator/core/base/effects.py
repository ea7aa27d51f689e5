"""What the core asks its surroundings to do, and the one way in which it waits for the log.

Only `Output`, `LogWrite` and `Lookups` leave the core. They are plain data: what is to happen once
the log has answered stays here.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from coordinator.core.base.principals import ANONYMOUS, Principal
from coordinator.core.base.records import Entry, Findings, Listing, LogWrite
from coordinator.core.base.settings import MAX_LOOKUPS, ByteLimits
from txcoord.v1.coordinator_pb2 import Reply
from txcoord.v1.participant_pb2 import ToParticipant
from txcoord.wire.failures import Failure, Refused, reasons
from txcoord.wire.limits import MAX_VALUE_BYTES

# Answers an operator, once: with the response when the change is durable, or with a Failure.
Done = Callable[[object], None]

_by_peer: Callable[[], Any] = partial(defaultdict, list)


class Caller(Struct, frozen=True):
    """A request that awaits its reply."""

    peer: int
    number: int
    kind: str
    who: Principal = ANONYMOUS
    # It can do without the answer that its transaction has begun.
    is_quiet: bool = False


class Notice(NamedTuple):
    """A line for the operator's log."""

    level: Literal["info", "warning", "error"]
    event: str
    fields: dict[str, object]


@dataclass(slots=True)
class Output:
    """What is to be done at once. Nothing in it still waits for the log."""

    # Both by peer.
    replies: defaultdict[int, list[Reply]] = field(default_factory=_by_peer)
    messages: defaultdict[int, list[ToParticipant]] = field(default_factory=_by_peer)
    # Participant streams to end, after their messages.
    hangups: list[int] = field(default_factory=list)
    # To operators' commands, by number.
    answers: dict[int, object] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    tokens_changed: bool = False
    # Whether there is a write or a look-up to take.
    needs_log: bool = False
    # When to call `tick`.
    wake_s: float = math.inf


@dataclass
class Lookups:
    """Questions for the log. They must see every write that was taken before them."""

    transaction_ids: list[str] = field(default_factory=list)
    operation_ids: list[str] = field(default_factory=list)
    entry_names: list[str] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    # If so, weigh the answers first, and give the questions back if they are too heavy.
    may_be_heavy: bool = False


class _Question(NamedTuple):
    then: Callable[[Findings], None]
    transaction_ids: Sequence[str]
    operation_ids: Sequence[str]
    entry_names: Sequence[str]
    listings: Sequence[Listing]


class Unfenced(Enum):
    """Why a reply need not wait for the fence: it is right even if another daemon leads by now."""

    # It says what the log holds, or the fence was passed for it already.
    LOGGED = auto()
    # It promises nothing: a step of an open transaction, or a call that runs outside any.
    PROVISIONAL = auto()
    # A refusal or an abort that says nothing about data. No successor can commit that work.
    NOT_DONE = auto()


class BrokenInvariant(Exception):
    """A bug. The process must stop rather than decide anything more."""


class ProtocolViolation(Exception):
    """A participant sent nonsense, and loses its stream."""


class Effects:
    def __init__(self, limits: ByteLimits, is_shared: bool) -> None:
        self._limits = limits
        self.is_shared = is_shared
        self.out = Output()
        self.write = LogWrite()
        self.write_is_due = False
        # About how large the write has grown, and what waits for room in a later one.
        self.write_bytes = 0
        self.queued: deque[tuple[int, Callable[[], None]]] = deque()
        self.queued_bytes = 0
        # Who waits for the write and the look-ups that are collecting, and for those under way.
        self._next_write: list[Callable[[], None]] = []
        self._this_write: list[Callable[[], None]] = []
        self.questions: list[_Question] = []
        self._asked: list[_Question] = []
        # How many are asked at once. It halves when their answers are too heavy.
        self.round_size = MAX_LOOKUPS

    def reply(self, caller: Caller, reply: Reply, unfenced: Unfenced | None = None) -> None:
        """Every reply leaves through here. It waits for the fence, unless it says why not."""
        if unfenced is None and self.is_shared:
            self.after_write(partial(self.reply, caller, reply, Unfenced.LOGGED))
        else:
            self.out.replies[caller.peer].append(reply)

    def fail(self, caller: Caller, failure: Failure, unfenced: Unfenced | None = None) -> None:
        self.reply(caller, Reply(number=caller.number, failure=failure), unfenced)

    def send(self, peer: int, message: ToParticipant) -> None:
        self.out.messages[peer].append(message)

    def notice(
        self, level: Literal["info", "warning", "error"], event: str, **fields: object
    ) -> None:
        self.out.notices.append(Notice(level, event, fields))

    # Writes

    def put_entry(self, entry: Entry) -> None:
        self.write.entries[entry.key] = entry
        self.write_bytes += len(entry.key) + len(entry.body)
        self.write_is_due = True

    @property
    def is_write_full(self) -> bool:
        """If so, only small commits may still join it."""
        return self.write_bytes >= self._limits.write

    def has_room_for(self, size_bytes: int) -> bool:
        """In the write that is collecting. Small records pass the large ones that wait."""
        if size_bytes <= self._limits.small:
            return self.write_bytes < 2 * self._limits.write
        return not (self.is_write_full or self.queued)

    def in_turn(self, then: Callable[[], None], size_bytes: int = 0) -> None:
        """For a change that may be large, or one of very many. `size_bytes` is what it holds."""
        if self.is_write_full or self.queued:
            self.await_room(size_bytes, then)
        else:
            then()

    def await_room(self, size_bytes: int, then: Callable[[], None]) -> None:
        """Continues once a later write has room, in the order of asking."""
        self.queued.append((size_bytes, then))
        self.queued_bytes += size_bytes
        self.write_is_due = True

    def fill_write(self) -> None:
        while self.queued and not self.is_write_full:
            size_bytes, then = self.queued.popleft()
            self.queued_bytes -= size_bytes
            then()
        if self.queued:
            self.write_is_due = True

    def after_write(self, then: Callable[[], None]) -> None:
        """Continues once all that has collected so far is durable, in the order of asking."""
        self.write_is_due = True
        self._next_write.append(then)

    def after_fence(self, then: Callable[[], None]) -> None:
        """Continues once it is sure that no newer epoch existed at this call.

        Only a write proves that on a shared log. On any other, no newer epoch can exist.
        """
        if self.is_shared:
            self.after_write(then)
        else:
            then()

    def take_write(self) -> LogWrite:
        write, self.write, self.write_is_due = self.write, LogWrite(), False
        self.write_bytes = 0
        self._this_write, self._next_write = self._next_write, []
        return write

    def written(self) -> None:
        waiting, self._this_write = self._this_write, []
        for then in waiting:
            then()

    # Look-ups

    @property
    def has_too_many_questions(self) -> bool:
        return len(self.questions) >= MAX_LOOKUPS

    def check_room_for_question(self) -> None:
        if self.has_too_many_questions:
            raise Refused(reasons.REASON_OVERLOADED, "Too many questions await the log.")

    def find(
        self,
        then: Callable[[Findings], None],
        *,
        transaction_ids: Sequence[str] = (),
        operation_ids: Sequence[str] = (),
        entry_names: Sequence[str] = (),
        listings: Sequence[Listing] = (),
    ) -> None:
        named = (tuple(transaction_ids), tuple(operation_ids), tuple(entry_names), tuple(listings))
        self.questions.append(_Question(then, *named))

    def find_entry(self, name: str, then: Callable[[Entry | None], None]) -> None:
        """By key or by alias."""
        self.find(lambda findings: then(findings.entries.get(name)), entry_names=[name])

    def take_lookups(self) -> Lookups:
        self._asked = self.questions[: self.round_size]
        del self.questions[: self.round_size]
        lookups = Lookups(
            may_be_heavy=len(self._asked) > max(1, self._limits.found // MAX_VALUE_BYTES)
        )
        for question in self._asked:
            lookups.transaction_ids += question.transaction_ids
            lookups.operation_ids += question.operation_ids
            lookups.entry_names += question.entry_names
            lookups.listings += question.listings
        return lookups

    def give_back_lookups(self) -> None:
        self.round_size = len(self._asked) // 2
        self.questions, self._asked = self._asked + self.questions, []

    def found(self, findings: Findings) -> None:
        asked, self._asked = self._asked, []
        if len(asked) == self.round_size:
            self.round_size *= 2
        for question in asked:
            question.then(findings)
