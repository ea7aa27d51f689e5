"""A participant's branches, from the first call to the acknowledgement (rules 7, 10, 13, 14)."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Protocol

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import (
    TransactionAborted,
    TransactionError,
    text_of,
    to_abort,
    to_failure,
)
from participant_sdk._base.logs import logger
from participant_sdk._base.metrics import ParticipantMetrics
from participant_sdk._client.outcomes import has_committed
from participant_sdk._context.follow_ups import (
    FollowUp,
    announce,
    refusal_by_older,
    warn_unheard,
    write,
)
from participant_sdk.resource import Resource
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import Failure, fail, reasons
from txcoord.wire.limits import MAX_IDS_PER_MESSAGE

Send = Callable[[wire.FromParticipant], None]


class Stage(IntEnum):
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


_ABORTS_KEPT = 1_000


class Caller(Protocol):
    """The block in this process that began a branch's transaction."""

    # It has asked for the vote, and will carry it.
    is_voting: bool

    def tell(self) -> None:
        """Has it tell the coordinator of the branch."""

    def on_voted(self) -> None: ...

    def on_undone(self, failure: Failure) -> None: ...

    def on_applied(self) -> None: ...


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
    is_snapshot: bool = False
    # A snapshot waits for its acknowledgement.
    is_hurried: bool = False
    turn: int = 0
    # How many branches its transaction had before its latest call or join.
    rank: int = 0
    # It is a one-shot that may pass the locks of those with a lower turn (rule 18).
    may_follow: bool = False
    # Until it votes: the branches that it passed, and whether it used their writes.
    predecessors: "dict[Branch, bool] | None" = None
    follow_ups: list[FollowUp] = field(default_factory=list)
    caller: Caller | None = None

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
            raise RuntimeError(f"Branch {self.id} cannot go from {self.stage!r} to {stage!r}.")
        self.stage = stage


class Branches:
    def __init__(
        self, name: str, resource: Resource, metrics: ParticipantMetrics, connection: Connection
    ) -> None:
        self.name = name
        self._loop = asyncio.get_running_loop()
        self._connection = connection
        self._resource = resource
        self._doom: Callable[[str], None] | None = getattr(resource, "doom", None)
        self._metrics = metrics
        # Any thread may add a local branch, so loop over a copy.
        self.table: dict[str, Branch] = {}
        # The SDK's own calls into the resource, which are never cancelled while it is open.
        self.chores: dict[asyncio.Task[None], None] = {}
        self._committing: set[str] = set()
        # Work or a second abort may come by another way, so each is kept for a scan or two.
        self._aborted: dict[str, Failure] = {}
        self._aborted_before: list[str] = []
        # As the coordinator's last Welcome said.
        self.takes_follow_ups = False

    def spawn(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(chore)
        self.chores[task] = None
        task.add_done_callback(self.chores.pop)
        return task

    def open(self, transaction_id: str, send: Send) -> Branch:
        branch = self.table.get(transaction_id)
        if branch is None and (failure := self._aborted.get(transaction_id)):
            branch = Branch(transaction_id, send, Stage.FAILED, failure=failure)
        elif branch is None:
            branch = self.table.setdefault(transaction_id, Branch(transaction_id, send))
        return branch

    def has_aborted(self, transaction_id: str) -> bool:
        """Lately, that is."""
        return transaction_id in self._aborted

    def adopt(self, prepared: Sequence[str]) -> None:
        """Takes on what a scan found, and drops what an earlier scan found that has since gone."""
        for transaction_id in self._aborted_before:
            self._aborted.pop(transaction_id, None)
        self._aborted_before = list(self._aborted)
        listed = set(prepared)
        for branch in list(self.table.values()):
            if branch.send is None and branch.id not in listed:
                del self.table[branch.id]
                self._announce(branch, committed=None)
        for transaction_id in prepared:
            if transaction_id not in self.table:
                self.table[transaction_id] = Branch(transaction_id, None, Stage.PREPARED)

    def follow(self, branch: Branch, passed: Mapping[str, bool]) -> None:
        predecessors = branch.predecessors = branch.predecessors or {}
        for passed_id, uses in passed.items():
            # One that has left the table is being undone, or was read-only and has committed.
            predecessor = self.table.get(passed_id) or Branch(passed_id, None, Stage.FAILED)
            predecessors[predecessor] = uses or predecessors.get(predecessor, False)

    def _announce(self, branch: Branch, *, committed: bool | None) -> None:
        """Tells the branch's listeners, once. With None, the coordinator is asked how it ended."""
        if not branch.follow_ups:
            return
        listeners = [f for f in branch.follow_ups if f.listener is not None]
        branch.follow_ups = []

        async def tell() -> None:
            try:
                outcome = committed
                if outcome is None:
                    outcome = await has_committed(self._connection, branch.id)
                await announce(listeners, branch.id, outcome)
            except TransactionError:
                warn_unheard(listeners, branch.id)

        if listeners:
            self.spawn(tell())

    # Aborting

    def fail(self, branch: Branch, failure: Failure) -> None:
        """Aborts a branch that has not begun to prepare, and tells the coordinator."""
        if branch.stage is Stage.ACTIVE:
            self._vote_no(branch, failure)
            self._undo(branch, failure, here=True)

    def _vote_no(self, branch: Branch, failure: Failure) -> None:
        if branch.send is not None:
            vote = wire.Vote(transaction_id=branch.id, ballot=wire.BALLOT_NO, failure=failure)
            branch.name_predecessors(vote)
            branch.send(wire.FromParticipant(vote=vote))

    def _undo(self, branch: Branch, failure: Failure, *, here: bool) -> None:
        if branch.stage is Stage.FAILED:
            return
        was_preparing = branch.stage is Stage.PREPARING
        branch.enter(Stage.FAILED)
        branch.failure = Failure()
        branch.failure.CopyFrom(failure)
        branch.failure.transaction_id = branch.id
        self._metrics.count_abort(to_abort(failure).reason, here=here)
        if branch.may_follow and self._doom is not None:
            self._doom(branch.id)
        # A prepare that is under way rolls back when it returns, so that it cannot land later.
        if not was_preparing:
            for task in branch.tasks:
                task.cancel()
            self.spawn(self._rollback(branch.id))
        self._announce(branch, committed=branch.commits)
        if branch.caller is not None:
            branch.caller.on_undone(branch.failure)

    async def _rollback(self, transaction_id: str) -> None:
        try:
            await self._resource.rollback(transaction_id)
        except Exception as error:
            # If it is still prepared, a rescan will find it.
            logger.debug('"%s" could not roll back %s: %r', self.name, transaction_id, error)

    def on_abort(self, transaction_ids: Sequence[str], cause: Failure) -> None:
        if not cause.reason:
            cause = fail(reasons.REASON_INTERRUPTED, "The coordinator aborted the transaction.")
        for transaction_id in transaction_ids:
            if branch := self.table.get(transaction_id):
                self._aborted[transaction_id] = branch.failure or cause
                del self.table[transaction_id]
                self._undo(branch, cause, here=False)
                if len(self._aborted) > _ABORTS_KEPT:
                    del self._aborted[next(iter(self._aborted))]
            elif self._resource.shared and transaction_id not in self._aborted:
                self.spawn(self._rollback(transaction_id))

    def on_detach(self) -> None:
        """The coordinator aborts all that is undecided before it sends new work (rule 11)."""
        message = f'The stream of participant "{self.name}" ended before the decision.'
        failure = fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message)
        for branch in list(self.table.values()):
            branch.send = None
            if branch.stage is not Stage.PREPARED:
                del self.table[branch.id]
                if branch.stage is Stage.READ_ONLY:
                    self._announce(branch, committed=None)
                self._undo(branch, failure, here=True)

    # Voting

    def on_prepare(self, transaction_id: str, send: Send, bound: asyncio.Event) -> None:
        branch = self.table.get(transaction_id)
        if branch is None:
            failure = fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, "The branch is unknown.")
            self._vote_no(Branch(transaction_id, send), failure)
        elif branch.failure is not None:
            # Its first no may have come before the coordinator knew of the branch.
            self._vote_no(branch, branch.failure)
        elif self.start_prepare(branch):
            self.spawn(self.prepare(branch, bound, ()))

    def start_prepare(self, branch: Branch) -> bool:
        if branch.running:
            message = f'Commit was requested while a call to "{self.name}" was still running.'
            self.fail(branch, fail(reasons.REASON_ORPHAN_CALL, message))
        if branch.stage is not Stage.ACTIVE:
            return False
        branch.enter(Stage.PREPARING)
        return True

    async def prepare(
        self, branch: Branch, bound: asyncio.Event | None, results: Sequence[str]
    ) -> None:
        wrote = False
        try:
            if bound is not None and not bound.is_set():
                await bound.wait()
            if not self.takes_follow_ups and (refusal := refusal_by_older(branch.follow_ups)):
                raise to_abort(refusal)
            if branch.failure is None:
                wrote = await self._resource.prepare(branch.id)
        except Exception as error:
            if branch.failure is None:
                failure = _resource_failure(self.name, error)
                self._vote_no(branch, failure)
                self._undo(branch, failure, here=True)
        if branch.failure is not None or branch.send is None:
            await self._rollback(branch.id)
            return
        branch.enter(Stage.PREPARED if wrote else Stage.READ_ONLY)
        if branch.caller is not None and branch.caller.is_voting:
            branch.caller.on_voted()
            return
        message = wire.FromParticipant()
        vote = message.vote
        vote.transaction_id = branch.id
        vote.ballot = wire.BALLOT_PREPARED if wrote else wire.BALLOT_READ_ONLY
        vote.calls = branch.calls
        if results:
            vote.results_json.extend(results)
        if branch.follow_ups:
            write(branch.follow_ups, vote.follow_ups)
        if branch.predecessors:
            branch.name_predecessors(vote)
            branch.predecessors = None
        branch.send(message)

    # Committing

    def on_commit(self, transaction_ids: Sequence[str], send: Send) -> None:
        writers = []
        for transaction_id in transaction_ids:
            branch = self.table.get(transaction_id)
            if branch is not None:
                branch.commits = True
            if branch is not None and branch.stage is Stage.READ_ONLY:
                del self.table[transaction_id]
                self.spawn(self._rollback(transaction_id))
                self._announce(branch, committed=True)
            elif transaction_id not in self._committing:
                self._committing.add(transaction_id)
                writers.append(transaction_id)
        if writers:
            self.spawn(self._commit(writers, send))

    async def _commit(self, transaction_ids: list[str], send: Send) -> None:
        try:
            applied = await self._resource.commit(transaction_ids)
        except Exception as error:
            # The branches stay prepared, and both sides will ask again.
            logger.debug('"%s" could not commit: %r', self.name, error)
            return
        finally:
            self._committing.difference_update(transaction_ids)
        for transaction_id, found in applied.items():
            if branch := self.table.get(transaction_id):
                if branch.follow_ups:
                    self._announce(branch, committed=found)
                if branch.caller is not None:
                    branch.caller.on_applied()
            self.table.pop(transaction_id, None)
        acknowledge(send, [t for t, found in applied.items() if found])
        acknowledge(send, [t for t, found in applied.items() if not found], vanished=True)

    async def forget(self, transaction_ids: Sequence[str]) -> None:
        try:
            await self._resource.forget(transaction_ids)
        except Exception as error:
            # A rescan will find the evidence and ask again.
            logger.debug('"%s" could not forget: %r', self.name, error)


def acknowledge(send: Send, transaction_ids: Sequence[str], *, vanished: bool = False) -> None:
    for start in range(0, len(transaction_ids), MAX_IDS_PER_MESSAGE):
        chunk = transaction_ids[start : start + MAX_IDS_PER_MESSAGE]
        message = wire.Acknowledge(transaction_ids=chunk, vanished=vanished)
        send(wire.FromParticipant(acknowledge=message))


def _resource_failure(name: str, error: Exception) -> Failure:
    if isinstance(error, TransactionAborted):
        return to_failure(error)
    message = f'"{name}" could not prepare: {text_of(error)}'
    return fail(reasons.REASON_RESOURCE_ERROR, message, error_type=type(error).__name__)
