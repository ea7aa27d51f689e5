"""Who changed what, and when. The log keeps the newest records, and no more."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from coordinator.core.base.effects import Effects
from coordinator.core.base.records import Entry
from coordinator.core.base.settings import MAX_AUDIT_RECORDS

_KIND = "audit"
_MAX_TEXT_LENGTH = 512


class Actor(NamedTuple):
    """Who asks for a change, and the wall-clock time, which the core cannot know."""

    # Empty for a caller with no token.
    identity: str = ""
    token_id: str = ""
    # Where the request came from.
    origin: str = ""
    time_ms: int = 0


UNKNOWN_ACTOR = Actor()


class AuditRecord(msgspec.Struct, array_like=True, frozen=True):
    # Counts from 1, without gaps.
    number: int
    actor: Actor
    # The command's words, such as "token revoke".
    action: str
    # The transaction, participant or identity that it was done to.
    subject: str
    detail: str


class Audit:
    def __init__(self, entries: Iterable[Entry], effects: Effects) -> None:
        self._effects = effects
        decode = msgspec.json.Decoder(AuditRecord).decode
        found = [decode(entry.body) for entry in entries if entry.kind == _KIND]
        # Oldest first.
        self.records = deque(sorted(found, key=lambda r: r.number), MAX_AUDIT_RECORDS)

    def record(self, actor: Actor, action: str, subject: str, detail: str = "") -> None:
        """Call it in the step that makes the change, so that one write carries both."""
        number = self.records[-1].number + 1 if self.records else 1
        subject, detail = subject[:_MAX_TEXT_LENGTH], detail[:_MAX_TEXT_LENGTH]
        record = AuditRecord(number, actor, action, subject, detail)
        self.records.append(record)
        # The keys form a ring, so a new record replaces the oldest.
        key = f"audit/{number % MAX_AUDIT_RECORDS}"
        self._effects.put_entry(Entry(key, _KIND, msgspec.json.encode(record).decode()))
        who = actor.identity or "anonymous"
        self._effects.notice(
            "warning", "audit", action=action, subject=subject, detail=detail, who=who
        )

    def newest(self, limit: int, before: int = 0) -> list[AuditRecord]:
        """Newest first. With `before`, only those with a lower number."""
        return [r for r in reversed(self.records) if not before or r.number < before][:limit]
