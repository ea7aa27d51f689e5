"""A transaction as the block that began it sees it, with its branches in this process.

The coordinator hears of it only when it must: before work goes elsewhere, when it lasts or waits,
or with the commit. Until that commit is sent, nothing else can commit it, so it may undo its own
branches, prepared or not. After that only the decision ends them (rule 10).
"""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from participant_sdk._base.connection import Session
from participant_sdk._base.threads import run_on
from participant_sdk._context.accounting import GRACE_S, LocalTransaction, lost
from participant_sdk._context.loop_thread import on_loop
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire.failures import Failure, is_not_undone, note_external
from txcoord.wire.limits import CONFIRMATION_WAIT_S

# Told later than this, it passes on how much of the default timeout is left.
_LATE_S = 0.5


class LocalBranch(Protocol):
    """Its methods are called on its loop, and it answers by the root's `on_` methods."""

    loop: asyncio.AbstractEventLoop
    key: str
    # Set by its vote.
    wrote: bool
    position: int

    def prepare(self) -> None: ...

    def commit(self, log_position: int) -> None: ...

    def abort(self, failure: Failure) -> None: ...

    def let_go(self) -> None:
        """Leaves it to the coordinator's decision, or ends it if none may come."""


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Root(LocalTransaction):
    session: Session
    age: int
    # A transaction waits for it.
    is_child: bool
    # That of its first branch. A child's is above its parent's, or it would wait behind that.
    rank: int = 0
    # Until it is sent.
    begin: wire.Request | None = None
    local: list[LocalBranch] = field(default_factory=list)
    # Its local branches are preparing, or have voted, at its own request.
    is_voting: bool = False
    # Why it has aborted, which its code may have yet to meet.
    aborted_by: Failure | None = None
    # Commit or Abort has been sent.
    _has_asked: bool = False
    # Commit has been sent, so only its answer can fail it.
    _is_committing: bool = False
    _enlisted: int = 0
    # Of the request, once it is sent by itself.
    _begin_number: int = 0
    _told: asyncio.Future[wire.Reply | None] | None = None
    # Its local branches' answers that are still to come.
    _missing: int = 0
    _answered: asyncio.Future[None] | None = None

    def begin_later(self, request: wire.Request) -> None:
        self.begin = request
        self._note_news()

    def add(self, branch: LocalBranch) -> None:
        """From any thread."""
        self.local.append(branch)
        if self.aborted_by is not None:
            run_on(branch.loop, branch.abort, self.aborted_by)
        else:
            self._note_news()

    def _note_news(self) -> None:
        if self.has_called_out or self.is_child:
            self.tell()
        else:
            self.session.untold.add(self)

    # Telling the coordinator

    def tell(self) -> None:
        has_news = self.begin is not None or self._enlisted < len(self.local)
        if has_news or self in self.session.untold.waiting:
            run_on(self.loop, self._tell)

    def _tell(self) -> None:
        self.session.untold.waiting.pop(self, None)
        if self._has_asked:
            return
        self._send_begin()
        if self._enlisted < len(self.local) or self.is_voting:
            request, new = wire.Request(), self.local[self._enlisted :]
            self._enlisted += len(new)
            request.enlist.transaction_id, request.enlist.preparing = self.id, self.is_voting
            for branch in new:
                request.enlist.branches.add(key=branch.key)
            self._told = self.session.ask(request, self._patience_s())
            self._told.add_done_callback(self._on_enlisted)

    def _send_begin(self) -> None:
        if self.begin is not None:
            request = self._take_begin(self.begin)
            request.quiet = True
            self.session.tell(request)
            self._begin_number = request.number

    def _take_begin(self, request: wire.Request) -> wire.Request:
        self.begin = None
        options, left_s = request.begin.options, self.deadline_s - self.loop.time()
        if options.timeout_ms or left_s < self.connection.timeout_s - _LATE_S:
            options.timeout_ms = max(1, round(left_s * 1000))
        return request

    def _patience_s(self) -> float:
        return max(self.deadline_s, self.loop.time()) + GRACE_S

    def _on_enlisted(self, told: asyncio.Future[wire.Reply | None]) -> None:
        """The coordinator sends no abort to a branch that it has not taken on."""
        reply = told.result()
        if reply is None or reply.HasField("failure"):
            self.abort(self._begin_failure() or (lost() if reply is None else reply.failure))

    async def started(self) -> None:
        await on_loop(self._tell_and_wait(), self.loop)

    async def _tell_and_wait(self) -> None:
        self._tell()
        if self._told is None and self._begin_number:
            # Requests are taken in order, so any answer shows that Begin was.
            self._told = self.session.ask(wire.Request(), self._patience_s())
        if self._told is not None:
            reply = await asyncio.shield(self._told)
            if reply is None or reply.HasField("failure") or self._begin_failure():
                self.doom(lost() if reply is None else reply.failure)
                raise self.error()

    def doom(self, failure: Failure) -> None:
        if self.failure is None and not self._is_committing:
            cause = self._begin_failure() or failure
            # Any other cause would tell the caller that nothing has changed.
            for known in (failure, self.aborted_by):
                if known is not None and is_not_undone(known):
                    cause = note_external(known)
            LocalTransaction.doom(self, cause)
            cause.age = cause.age or self.age

    def _begin_failure(self) -> Failure | None:
        """Begin is not awaited, so its refusal first shows as the failure of later requests."""
        return self.session.refusals.get(self._begin_number)

    # Ending

    def abort(self, failure: Failure) -> None:
        """Unless it has asked to commit. It needs no answer: without a Commit, it cannot commit."""
        if self._has_asked:
            return
        self._has_asked, self.aborted_by = True, failure
        self.session.untold.waiting.pop(self, None)
        # So that the coordinator counts the abort, and can say why it happened.
        self._send_begin()
        request = wire.AbortRequest(transaction_id=self.id, cause=failure)
        self.session.tell(wire.Request(abort=request))
        self.undo(failure)
        self._wake()

    async def prepare(self) -> None:
        """Returns once every local branch has voted yes, or the transaction has aborted."""
        self.is_voting = True
        # If a prepare hangs, the coordinator's timeout ends this wait.
        self.session.untold.add(self)
        answered = self._expect_answers()
        for branch in list(self.local):
            run_on(branch.loop, branch.prepare)
        await answered

    def ask_to_commit(self, request: wire.Request) -> asyncio.Future[wire.Reply | None]:
        commit = request.commit
        commit.local.voted = self.is_voting
        for branch in self.local:
            commit.local.branches.add(
                key=branch.key, prepared=branch.wrote, position=branch.position
            )
        if not self.is_voting:
            self._send_begin()
        elif self.begin is not None:
            commit.begin.CopyFrom(self._take_begin(self.begin).begin)
        self._has_asked = self._is_committing = True
        self.session.untold.waiting.pop(self, None)
        # A transaction that has only read needs no locks while it waits for the answer.
        only_reads = self.is_voting and not any(branch.wrote for branch in self.local)
        if only_reads and not commit.HasField("follow_ups"):
            self.apply()
        return self.session.ask(request, self._patience_s())

    def on_decided(self, failure: Failure | None) -> None:
        """None for a commit. It overrules late work that another thread had refused meanwhile."""
        self.failure = None
        if failure is not None:
            self._is_committing = False
            self.doom(failure)

    def apply(self) -> None:
        """After the answer that it has committed."""
        if self.is_voting:
            self._expect_answers()
        local, self.local = self.local, []
        for branch in local:
            run_on(branch.loop, branch.commit, self.session.latest.log_position)

    async def applied(self) -> None:
        """After `apply`: returns once its writes can be read, or after a while (rule 16)."""
        if self._answered is not None and not self._answered.done():
            timer = self.loop.call_later(CONFIRMATION_WAIT_S, self._wake)
            try:
                await self._answered
            finally:
                timer.cancel()

    def undo(self, failure: Failure) -> None:
        """Only once it is certain not to commit."""
        local, self.local = self.local, []
        for branch in local:
            run_on(branch.loop, branch.abort, failure)

    def let_go(self) -> None:
        local, self.local = self.local, []
        for branch in local:
            run_on(branch.loop, branch.let_go)

    def _expect_answers(self) -> asyncio.Future[None]:
        self._missing, self._answered = len(self.local), self.loop.create_future()
        if not self._missing:
            self._wake()
        return self._answered

    def on_answer(self) -> None:
        """A local branch has voted yes, or its commit can be read."""
        self._missing -= 1
        if not self._missing:
            self._wake()

    def _wake(self) -> None:
        if self._answered is not None and not self._answered.done():
            self._answered.set_result(None)
