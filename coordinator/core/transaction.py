"""An undecided transaction and its branches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from coordinator.core.access import Principal
from coordinator.core.effects import BrokenInvariant, Caller
from coordinator.core.roster import Attachment, Member
from txcoord.v1.coordinator_pb2 import CallContext, MethodCall
from txcoord.v1.participant_pb2 import StepContext
from txcoord.wire.failures import Failure


class Phase(IntEnum):
    # Waits for its operation id, or for the participants of its listed calls.
    STARTING = 1
    # Takes calls and joins.
    ACTIVE = 2
    # Waits for votes.
    PREPARING = 3
    # Its commit record, or that of a leader, is on the way to the log. Nothing can abort it now.
    DECIDING = 4
    COMMITTED = 5
    ABORTED = 6


_NEXT = {
    Phase.STARTING: {Phase.ACTIVE, Phase.PREPARING, Phase.ABORTED},
    # Back to STARTING when `Transact` takes over an id from `Begin`.
    Phase.ACTIVE: {Phase.STARTING, Phase.PREPARING, Phase.ABORTED},
    Phase.PREPARING: {Phase.DECIDING, Phase.COMMITTED, Phase.ABORTED},
    Phase.DECIDING: {Phase.COMMITTED},
    Phase.COMMITTED: set(),
    Phase.ABORTED: set(),
}


@dataclass(eq=False, slots=True)
class Branch:
    attachment: Attachment
    # Calls relayed and joins granted. The vote must cover exactly these.
    calls: int = 0
    # The wire's ballot, 0 until it votes.
    ballot: int = 0
    # For listed calls: where this branch's results belong.
    slots: Sequence[int] = ()


@dataclass(eq=False, slots=True)
class Invocation:
    """A relayed call that has not been answered. Listed calls have no caller of their own."""

    member: Member
    caller: Caller | None
    attachment: Attachment | None = None


class Rider(Protocol):
    """A saga's stake in a transaction of one call. What it logs goes in the same write."""

    transaction_id: str
    step: StepContext

    def before_external(self) -> None:
        """The call is to an external method, and is sent once this write is durable."""

    def before_commit(self, result_json: str) -> None:
        """The commit record follows, unless this raises Refused."""


@dataclass(eq=False, slots=True)
class Transaction:
    id: str
    age: int
    began_s: float
    deadline_s: float
    # None when everything is at its default.
    context: CallContext | None = None
    phase: Phase = Phase.STARTING
    # What the caller asked for, or 0.
    timeout_s: float = 0.0
    # Of the token that began it.
    identity: str = ""
    # The client stream whose end aborts it, until commit is requested.
    owner: int | None = None
    size_bytes: int = 0
    # Scoped to the identity.
    operation_id: str | None = None
    fingerprint: str | None = None
    waits_for_duplicate: bool = True
    # Everyone who awaits the decision, or the start.
    waiters: list[Caller] = field(default_factory=list)
    branches: dict[str, Branch] = field(default_factory=dict)
    invocations: dict[int, Invocation] = field(default_factory=dict)
    call_count: int = 0
    call_ids: set[str] | None = None
    # Each ticket's context, or None once it is used.
    tickets: dict[str, CallContext | None] | None = None
    # The issuers of those tickets that may admit only some participants.
    limited_tickets: dict[str, Principal] | None = None
    # Where it is parked: on a participant while STARTING.
    parked_on: Member | None = None
    listed: Sequence[MethodCall] = ()
    # It is read-only because its one call came from outside any transaction, not by request.
    write_needs_caller: bool = False
    # Prepare travels with the listed calls.
    one_round: bool = False
    # The coordinator made the id and nobody knows it yet, so an attempt can be run again.
    anonymous: bool = False
    results_json: list[str] = field(default_factory=list)
    votes_missing: int = 0
    prepare_began_s: float = 0.0
    # When the last vote came.
    voted_s: float = 0.0
    # Whether `deadline_s` is the prepare timeout's.
    awaits_votes_only: bool = False
    # It, or work that it waits for, has called an external method.
    external: bool = False
    rider: Rider | None = None
    # Its place among the waiters of a lock: its age, or when its listed calls were sent.
    turn: int = 0
    # Undecided transactions whose locks it passed, and whether it used their writes.
    leaders: "dict[Transaction, bool] | None" = None
    followers: "dict[Transaction, None] | None" = None
    # It had a leader whose commit was not yet durable.
    has_followed: bool = False
    # One whose writes it used, and that aborted.
    lost_leader_id: str = ""
    # Why it cannot commit, held back because that rests on its leaders. Its branches are undone.
    refusal: Failure | None = None

    @property
    def may_follow(self) -> bool:
        # A child that followed its own parent would wait for it unseen.
        return self.one_round and not (self.context and self.context.parent_id)

    def enter(self, phase: Phase) -> None:
        if phase not in _NEXT[self.phase]:
            raise BrokenInvariant(f"{self.id} cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase
