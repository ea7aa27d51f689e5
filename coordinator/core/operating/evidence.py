"""What participants say of a transaction, for an operator to decide it by (rules 4, 18, 24)."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from coordinator.core.base.history import Verdict
from coordinator.core.base.records import Findings, Heuristic
from coordinator.core.participants.registry import ParticipantRecord, Participants
from coordinator.core.parts import Parts
from txcoord.wire import ids
from txcoord.wire.limits import MAX_IDS_PER_MESSAGE

MAX_NAMED = 5


@dataclass(frozen=True)
class Evidence:
    # Names of participants.
    applied: list[str]
    prepared: list[str]
    unheard: list[str]
    # The id of a transaction that rests on its writes and was applied, or nothing.
    dependent: str
    heuristics: list[Heuristic]
    # Why the log may not know all who took part, or nothing.
    blind_spot: str

    @property
    def version(self) -> str:
        return version_of(self.applied, self.prepared, self.dependent, self.heuristics)

    def risk(self, commit: bool, unproven: str = "") -> str:
        """Why deciding it that way may make the data disagree, or nothing.

        `unproven` is what `unproven_predecessor` gives.
        """
        if commit:
            if unproven and not (self.applied or self.dependent):
                return f"It used the writes of {unproven}, which has ended and may have aborted."
            undone = [h.participant for h in self.heuristics if h.left_behind]
            return f"{names(undone)} has rolled its branch back." if undone else ""
        if self.applied:
            return f"{names(self.applied)} applied it, so it had committed."
        if self.dependent:
            return f"{self.dependent} rests on its writes and was applied, so it had committed."
        if not self.prepared:
            return "This log lacks its history, and no participant reports it."
        if self.unheard:
            return f"Start or accept {names(self.unheard)} first, which may have applied it."
        return self.blind_spot


def version_of(*facts: object) -> str:
    """Ties an operator's action to the report that it was decided on."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def evidence_of(parts: Parts, transaction_id: str) -> Evidence:
    records = parts.participants.records.values()
    # Of a pruned transaction nobody keeps evidence, so nobody is worth waiting for.
    is_lost = not parts.history.holds_whole(transaction_id)
    return Evidence(
        applied=[m.name for m in records if transaction_id in m.applied_unlogged],
        prepared=[m.name for m in records if transaction_id in m.all_in_doubt()],
        unheard=[m.name for m in records if is_lost and not _is_heard(m)],
        dependent=applied_dependent(parts.participants, transaction_id),
        heuristics=[
            h for h in parts.confirmations.heuristics if h.transaction_id == transaction_id
        ],
        blind_spot=_blind_spot(parts) if is_lost else "",
    )


def _blind_spot(parts: Parts) -> str:
    if parts.turned_away.lately():
        return (
            "A process was refused for its token, and may be a participant that applied it. "
            "See txcoord status, and let that one attach first."
        )
    # One that was refused may have exited, and a restart forgets that it tried.
    if parts.keyring.tokens:
        return (
            "A participant that is newer than this log's backup has no valid token, so it "
            "cannot say that it applied it. Make sure that `txcoord participants` lacks none."
        )
    return ""


def _is_heard(participant: ParticipantRecord) -> bool:
    """Whether all its evidence is here."""
    if participant.quarantined or len(participant.applied_unlogged) >= MAX_IDS_PER_MESSAGE:
        return False
    return participant.is_retired or any(not a.unreported for a in participant.attachments)


def names(found: list[str]) -> str:
    more = f" and {len(found) - MAX_NAMED:,} more" if len(found) > MAX_NAMED else ""
    return ", ".join(f'"{name}"' for name in islice(found, MAX_NAMED)) + more


def _pairs(participants: Participants) -> Iterator[tuple[str, str]]:
    """Prepared branches, each with one whose writes it used, as their participants say."""
    for participant in participants.records.values():
        for listed in (
            participant.dependencies,
            *(a.hello.dependencies for a in participant.quarantined),
        ):
            yield from ((each.transaction_id, used) for each in listed for used in each.uses)


def predecessors_of(participants: Participants, transaction_id: str) -> list[str]:
    used = (used for dependent, used in _pairs(participants) if dependent == transaction_id)
    return list(filter(ids.is_transaction_id, dict.fromkeys(used)))[:MAX_IDS_PER_MESSAGE]


def applied_dependent(participants: Participants, transaction_id: str) -> str:
    """One that rests on this transaction and that a participant has applied, or nothing."""
    dependents = defaultdict(list)
    for dependent, predecessor in _pairs(participants):
        dependents[predecessor].append(dependent)
    applied = {
        t for participant in participants.records.values() for t in participant.applied_unlogged
    }
    reached = dependents.pop(transaction_id, [])
    for dependent in reached:
        if dependent in applied:
            return dependent
        reached += dependents.pop(dependent, ())
    return ""


def verdict_on(parts: Parts, transaction_id: str, findings: Findings) -> Verdict:
    """MISSING also for a pruned transaction that some participant could have in doubt."""
    verdict = parts.history.verdict(transaction_id, findings)
    return Verdict.MISSING if parts.participants.doubters(transaction_id, verdict) else verdict


def objection_to_commit(parts: Parts, predecessors: list[str], findings: Findings) -> str:
    """A dependent's values hold its predecessors' changes, so it commits only if they do."""
    in_doubt = {t for record in parts.participants.records.values() for t in record.all_in_doubt()}
    for predecessor in predecessors:
        verdict = verdict_on(parts, predecessor, findings)
        if verdict is Verdict.ABORTED:
            return f"used the writes of {predecessor}, which has aborted. It can only abort too."
        if verdict is Verdict.MISSING and predecessor in in_doubt:
            return f"used the writes of {predecessor}, which is in doubt. Resolve that one first."
    return ""


def unproven_predecessor(parts: Parts, predecessors: list[str], findings: Findings) -> str:
    """One that left no trace, or nothing. A store undoes an abort without keeping evidence."""
    records = parts.participants.records.values()
    traced = {t for record in records for t in (*record.all_in_doubt(), *record.applied_unlogged)}
    untraced = (t for t in predecessors if t not in traced)
    return next((t for t in untraced if verdict_on(parts, t, findings) is Verdict.MISSING), "")
