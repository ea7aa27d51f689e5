"""One branch: a participant's share of a transaction, and the stages that it goes through."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import Failure, fail, reasons

Send = Callable[[wire.FromParticipant], None]


class Stage(Enum):
    ACTIVE = auto()
    PREPARING = auto()
    # From here only the coordinator can end it.
    PREPARED = auto()
    READ_ONLY = auto()
    # Kept until the coordinator's abort arrives, so that late work is refused.
    FAILED = auto()


_NEXT = {
    Stage.ACTIVE: (Stage.PREPARING, Stage.FAILED),
    Stage.PREPARING: (Stage.PREPARED, Stage.READ_ONLY, Stage.FAILED),
    Stage.PREPARED: (Stage.FAILED,),
    Stage.READ_ONLY: (Stage.FAILED,),
    Stage.FAILED: (),
}


@dataclass(slots=True, eq=False, repr=False)
class Branch:
    id: str
    # Bound to the attachment that opened it. None if a scan found it.
    send: Send | None
    stage: Stage = Stage.ACTIVE
    # Calls and joins that finished, and work that has not.
    calls: int = 0
    running: int = 0
    tasks: list[asyncio.Task[None]] = field(default_factory=list)
    failure: Failure | None = None
    commits: bool = False
    turn: int = 0
    # It is a one-shot that may pass the locks of those with a lower turn (rule 18).
    may_follow: bool = False
    # Until it votes: the branches that it passed, and whether it used their writes.
    predecessors: "dict[Branch, bool] | None" = None

    def call_refusal(self) -> Failure | None:
        """Undecided data must not leave the method. Run in two rounds, it gets none."""
        if not any(uses and not b.commits for b, uses in list((self.predecessors or {}).items())):
            return None
        message = "A listed method made a nested call after it had used undecided data."
        return fail(reasons.REASON_NEEDS_SEPARATE_PREPARE, message)

    def name_predecessors(self, vote: wire.Vote) -> None:
        for predecessor, uses in (self.predecessors or {}).items():
            if not predecessor.commits:
                (vote.uses if uses else vote.follows).append(predecessor.id)

    def enter(self, stage: Stage) -> None:
        if stage not in _NEXT[self.stage]:
            raise RuntimeError(f"Branch {self.id} cannot go from {self.stage} to {stage}.")
        self.stage = stage
