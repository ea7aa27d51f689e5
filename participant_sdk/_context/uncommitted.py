"""Ties a follow-up to the changes that a session has yet to commit when it is asked for.

Otherwise a rollback would undo a row, and leave the message that tells of it.
"""

from contextvars import ContextVar
from typing import Protocol

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.follow_ups import FollowUp

_SPLIT = (
    "A call, saga, signal or callback was asked for while two sessions had uncommitted changes, "
    "and only one of them then committed. Ask for it after the commit() that it depends on."
)


class Work(Protocol):
    """What a session or a connection does between one commit or rollback and the next."""

    @property
    def is_kept(self) -> bool: ...

    @property
    def is_open(self) -> bool: ...

    @property
    def has_effects(self) -> bool: ...


# With the id of its transaction. A parallel task's session is no concern of the running code.
_variable: ContextVar[tuple[tuple[str, Work], ...]] = ContextVar("txcoord_work", default=())


def note(transaction: LocalTransaction, work: Work) -> None:
    """The running code makes a change as part of it."""
    if (entry := (transaction.id, work)) not in (entries := _variable.get()):
        _variable.set((*[each for each in entries if each[1].is_open], entry))


def tie(follow_up: FollowUp, transaction: LocalTransaction) -> FollowUp:
    own = [work for its_id, work in _variable.get() if its_id == transaction.id]
    works = [work for work in own if work.is_open and work.has_effects]

    def settle() -> None:
        kept = [work.is_kept for work in works]
        if not any(kept):
            follow_up.is_dropped = True
        elif not (all(kept) or follow_up.is_dropped):
            transaction.doom_by(TransactionAborted(AbortReason.ORPHAN_CALL, _SPLIT, False))

    if works:
        transaction.on_close.append(settle)
    return follow_up.tie_to_savepoints()
