"""What the log's verdict means for a branch that a store still has (rules 4, 5 and 13).

An attaching participant, `txcoord recover`, `show` and `resolve` all read it through here.
"""

from enum import Enum, auto

from coordinator.core.base.history import History, Verdict
from coordinator.core.participants.registry import ParticipantRecord, Participants


class Marker(Enum):
    """What becomes of a store's evidence that it applied a commit which nobody waits for."""

    FORGET = auto()
    # With history missing, it is all that an operator has to go by.
    KEEP = auto()
    # The decision was to abort. It may be forgotten once that is on record.
    HEURISTIC = auto()


def of_applied(verdict: Verdict) -> Marker:
    if verdict is Verdict.MISSING:
        return Marker.KEEP
    return Marker.HEURISTIC if verdict is Verdict.ABORTED else Marker.FORGET


def of_prepared(
    history: History, participant: ParticipantRecord | None, transaction_id: str, verdict: Verdict
) -> Verdict:
    """Never PRUNED. MISSING leaves the branch in doubt."""
    if verdict is not Verdict.PRUNED:
        return verdict
    # A commit is pruned only once every writer has acknowledged it, so this was an abort,
    # unless the store that acknowledged it has since been replaced.
    is_replaced = participant is not None and participant.may_have_forgotten(transaction_id)
    if is_replaced and not history.recent_abort(transaction_id):
        return Verdict.MISSING
    return Verdict.ABORTED


def doubters(
    history: History, participants: Participants, transaction_id: str, verdict: Verdict
) -> list[ParticipantRecord]:
    """Those at which a prepared branch of it would be in doubt."""
    return [
        participant
        for participant in participants.records.values()
        if of_prepared(history, participant, transaction_id, verdict) is Verdict.MISSING
    ]
