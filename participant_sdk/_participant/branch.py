"""One branch: a participant's share of a transaction, and the stages that it goes through."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import Failure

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


class Branch:
    __slots__ = (
        "calls",
        "commits",
        "failure",
        "id",
        "may_follow",
        "predecessors",
        "running",
        "send",
        "stage",
        "tasks",
        "turn",
    )

    def __init__(self, transaction_id: str, send: Send | None, stage: Stage = Stage.ACTIVE) -> None:
        self.id = transaction_id
        # Bound to the attachment that opened it. None if a scan found it.
        self.send = send
        self.stage = stage
        # Calls and joins that finished, and work that has not.
        self.calls = 0
        self.running = 0
        self.tasks: list[asyncio.Task[None]] = []
        self.failure: Failure | None = None
        self.commits = False
        self.turn = 0
        # It is a one-shot that may pass the locks of those with a lower turn (rule 18).
        self.may_follow = False
        # Until it votes: the branches that it passed, and whether it used their writes.
        self.predecessors: dict[Branch, bool] | None = None

    def rests_on_undecided(self) -> bool:
        return any(uses and not b.commits for b, uses in list((self.predecessors or {}).items()))

    def name_predecessors(self, vote: wire.Vote) -> None:
        for predecessor, uses in (self.predecessors or {}).items():
            if not predecessor.commits:
                (vote.uses if uses else vote.follows).append(predecessor.id)

    def enter(self, stage: Stage) -> None:
        if stage not in _NEXT[self.stage]:
            raise RuntimeError(f"Branch {self.id} cannot go from {self.stage} to {stage}.")
        self.stage = stage
