"""An undecided transaction, its branches and calls, and the hooks that features hang on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from msgspec import Struct

from coordinator.core.base.effects import Caller
from coordinator.core.base.principals import Principal
from coordinator.core.base.records import Decision
from coordinator.core.participants.registry import Attachment, ParticipantRecord
from coordinator.core.transactions.tickets import Tickets
from txcoord.v1.coordinator_pb2 import CallContext, MethodCall
from txcoord.v1.participant_pb2 import Invoke
from txcoord.v1.saga_pb2 import FollowUps
from txcoord.wire.failures import Failure, Refused, reasons


class Phase(IntEnum):
    """`deciding.py` has the table of transitions, and alone makes them."""

    # Waits for its operation id, until its one-shot calls can be sent, or for its snapshot.
    STARTING = 1
    # Takes calls and joins.
    ACTIVE = 2
    # Its one-shot calls were sent along with the request to prepare. Results come in the votes.
    ONE_ROUND = 3
    # Its work is done, and it waits for votes.
    PREPARING = 4
    # Every branch has voted yes. It waits for its predecessors to be decided.
    VOTED = 5
    # A branch has failed, and all are undone. The failure is held until its predecessors commit.
    FAILING = 6
    # Its commit record, or a predecessor's, is on the way to the log. Nothing can abort it now.
    DECIDING = 7
    COMMITTED = 8
    ABORTED = 9

    @property
    def shown(self) -> "Phase":
        """Operators see all from the request for votes up to the decision as one state."""
        return Phase.PREPARING if Phase.ACTIVE < self < Phase.DECIDING else self


# Its branches were asked to prepare with their calls, so nested work means a rerun in two rounds.
IN_ONE_ROUND = (Phase.ONE_ROUND, Phase.VOTED, Phase.FAILING)


class CommitHook:
    """Work that rides in a transaction's commit record, and so happens exactly if that commits.

    A transaction with a hook is logged even if no branch wrote. Methods are called in this order,
    in the middle of an event, so a hook that wants to start more work queues it.
    """

    def on_open(self, transaction: "Transaction") -> None:
        """For the hooks of a `OneShot`. Called again if that is rerun."""

    def check_nested_external(self) -> None:
        """Its code is about to call an external method. May raise Refused."""

    def before_external(self) -> None:
        """A one-shot call is to an external method, and is sent once this write is durable."""

    def on_invoke(self, invoke: Invoke) -> None:
        """A one-shot call is being sent."""

    def check_commit(self, decision: Decision) -> None:
        """May raise Refused, which aborts. It must change nothing."""

    def on_commit(self, decision: Decision) -> None:
        """What it adds to the record, or to the write that is collecting, is atomic with it."""

    def on_end(self, failure: Failure | None) -> None:
        """It has aborted with this failure, or its commit is durable."""


class Branch(Struct, eq=False):
    attachment: Attachment
    # Calls relayed and joins granted. The vote must cover exactly these.
    calls: int = 0
    # The wire's ballot, 0 until it votes.
    ballot: int = 0
    # For one-shot calls: where this branch's results belong.
    slots: Sequence[int] = ()


@dataclass(eq=False, slots=True)
class Routed:
    """Anything that `Router` may have to hold back before it is sent."""

    parked_on: ParticipantRecord | None = field(default=None, init=False)
    is_logged: bool = field(default=False, init=False)
    is_cancelled: bool = field(default=False, init=False)

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.parked_on is not None:
            self.parked_on.parked.pop(self, None)


@dataclass(eq=False, slots=True)
class Invocation(Routed):
    """A relayed call that has not been answered. One-shot calls have no caller of their own."""

    participant: ParticipantRecord
    caller: Caller | None
    attachment: Attachment | None = None


@dataclass(eq=False, slots=True)
class OneShot(Routed):
    """Calls that are all known at the start. The transaction commits when they have returned."""

    calls: Sequence[MethodCall]
    operation_id: str = ""
    # Stands for the request, so that a repeat of it can be told from another.
    fingerprint: str | None = None
    # Prepare travels with the calls.
    one_round: bool = False
    # Each call starts when the one before it has returned, as in a block.
    in_order: bool = False
    # For that: what sends each of the remaining calls, last first.
    unsent: list[Callable[[], None]] | None = None
    # The coordinator made the transaction's id and no caller knows it, so another may replace it.
    can_rerun: bool = False
    # It is read-only because its one call came from outside any transaction, not by request.
    only_reads_alone: bool = False
    # Those of the request, and who sent it.
    follow_ups: tuple[FollowUps, Principal] | None = None
    hooks: tuple[CommitHook, ...] = ()


@dataclass(eq=False, slots=True)
class Transaction:
    id: str
    age: int
    began_s: float
    deadline_s: float
    phase: Phase = Phase.STARTING

    # What its caller asked for. The context is None when everything is at its default.
    context: CallContext | None = None
    timeout_s: float = 0.0
    waits_for_duplicate: bool = True
    # Of the token that began it.
    identity: str = ""
    # Of the process that began it, if that said so.
    process_id: str = ""
    # Its caller may have branches that it has yet to name.
    may_have_local: bool = False
    # Its branches are opened before it starts, and it gets no other.
    is_snapshot: bool = False
    # The client stream whose end aborts it, until commit is requested.
    owner: int | None = None
    # Everyone who awaits the decision, or the start.
    waiters: list[Caller] = field(default_factory=list)

    # Its work.
    one_shot: OneShot | None = None
    tickets: Tickets | None = None
    hooks: tuple[CommitHook, ...] = ()
    branches: dict[str, Branch] = field(default_factory=dict)
    invocations: dict[int, Invocation] = field(default_factory=dict)
    call_count: int = 0
    call_ids: set[str] | None = None
    size_bytes: int = 0
    # Its place among the waiters of a lock: its age, or when its one-shot calls were sent.
    turn: int = 0
    # It, or work that it waits for, has called an external method.
    external: bool = False
    results_json: list[str] = field(default_factory=list)
    # Until they are vetted, each with its sender. By branch, and those of the request under "".
    follow_ups: dict[str, tuple[FollowUps, Principal]] | None = None

    # Its votes.
    votes_missing: int = 0
    prepare_began_s: float = 0.0
    voted_s: float = 0.0
    # Whether `deadline_s` is the prepare timeout's.
    awaits_votes_only: bool = False
    # They came with the request to commit, and the answer tells the branches.
    caller_applies: bool = False

    def check_may_reach(self, name: str) -> None:
        if self.is_snapshot and name not in self.branches:
            message = f'"{name}" is not part of this snapshot. List it when you take the snapshot.'
            raise Refused(reasons.REASON_INVALID_REQUEST, message)

    @property
    def may_name_branches(self) -> bool:
        return self.may_have_local and self.phase is Phase.ACTIVE

    @property
    def parked_on(self) -> ParticipantRecord | None:
        """The participant that must attach before its one-shot calls are sent."""
        return self.one_shot.parked_on if self.one_shot else None
