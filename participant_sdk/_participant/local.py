"""Branches of transactions that began in this process. They open without a word to anyone."""

import asyncio
import threading
from collections.abc import Sequence
from functools import partial

from participant_sdk._base.errors import InvalidRequest, to_error
from participant_sdk._base.threads import run_on
from participant_sdk._client.standing import Standing, moves_mark
from participant_sdk._context.follow_ups import TOO_OLD
from participant_sdk._context.root import Root
from participant_sdk._participant.branches import Branch, Branches, Stage, acknowledge
from participant_sdk.resource import Host, LogMark, Resource, Wait
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire.failures import Failure, fail, reasons

# Acknowledgements collect for this long, since no caller waits for them.
_COLLECT_S = 0.025


class LocalBranches:
    def __init__(
        self, host: Host, resource: Resource, branches: Branches, standing: Standing
    ) -> None:
        self.host = host
        self.resource = resource
        self.branches = branches
        self._standing = standing
        # From the last Welcome.
        self.key = ""
        self._unacknowledged: list[str] = []
        self._opening = threading.Lock()

    def open(self, root: Root) -> Branch:
        """From any thread. Raises unless the transaction's coordinator has accepted the store."""
        # In this order, so that the key is never newer than the stream.
        key, send = self.key, self._standing.send
        if send is None:
            raise to_error(self._standing.detached_failure())
        if not key:
            raise InvalidRequest(TOO_OLD)
        # No other could ever say what became of a prepared branch.
        if not root.id.startswith(self.host.log.epoch_id):
            message = (
                f'Participant "{self.host.name}" is not attached to the coordinator that has this '
                "transaction. One of them has restarted, or their addresses differ."
            )
            raise to_error(fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message))
        with self._opening:
            branch = self.branches.open(root.id, send)
            # Another task or thread of the transaction may have opened it meanwhile.
            if branch.stage is Stage.ACTIVE and branch.caller is None:
                branch.turn, branch.rank = root.age, root.rank + len(root.local)
                branch.caller = local = LocalBranch(self, branch, root, key)
                root.add(local)
        if self.host.relaxed:
            # Its id would grow too old at a breakpoint.
            root.tell()
        return branch

    def tell_of(self, waits: Sequence[Wait]) -> None:
        """The coordinator finds deadlocks only among the branches that it knows (rule 17)."""
        involved = {t: None for wait in waits for t in (wait.transaction_id, *wait.blockers)}
        for transaction_id in involved:
            if (branch := self.branches.table.get(transaction_id)) and branch.caller:
                branch.caller.tell()

    def acknowledge_later(self, branch: Branch, message: wire.FromParticipant) -> None:
        if message.acknowledge.vanished or branch.is_hurried:
            self._send(message)
            return
        if not self._unacknowledged:
            self.branches.spawn(self._acknowledge())
        self._unacknowledged += message.acknowledge.transaction_ids

    def hurry(self, transaction_ids: Sequence[str]) -> None:
        """A snapshot's hold lasts until these are acknowledged."""
        for transaction_id in transaction_ids:
            if branch := self.branches.table.get(transaction_id):
                branch.is_hurried = True
        self._flush()

    async def _acknowledge(self) -> None:
        try:
            await asyncio.sleep(_COLLECT_S)
        finally:
            self._flush()

    def _flush(self) -> None:
        applied, self._unacknowledged = self._unacknowledged, []
        acknowledge(self._send, applied)

    def _send(self, message: wire.FromParticipant) -> None:
        # Otherwise the coordinator asks again.
        if self._standing.send is not None:
            self._standing.send(message)


class LocalBranch:
    """What ties a branch to the block that opened it."""

    __slots__ = ("_all", "_branch", "_root", "is_voting", "key", "loop", "position", "wrote")

    def __init__(self, all_local: LocalBranches, branch: Branch, root: Root, key: str) -> None:
        self._all = all_local
        self._branch = branch
        self._root = root
        self.loop = all_local.host.loop
        # That of the attachment on which it opened, so that its vote counts on no later one.
        self.key = key
        self.is_voting = self.wrote = False
        self.position = 0

    @property
    def _is_here(self) -> bool:
        """False once it has ended, or its resource was closed."""
        return self._all.branches.table.get(self._branch.id) is self._branch

    # For the root

    def prepare(self) -> None:
        branch, branches = self._branch, self._all.branches
        self.is_voting = True
        if self._is_here and branches.start_prepare(branch):
            branches.spawn(branches.prepare(branch, None, ()))
        else:
            message = f'"{branches.name}" no longer has the branch.'
            self.on_undone(branch.failure or fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message))

    def commit(self, log_position: int) -> None:
        branch, host = self._branch, self._all.host
        if not self.is_voting:
            # The coordinator asked for its vote, and will tell it.
            branch.caller = None
            return
        if moves_mark(branch.id, log_position, host.log.epoch_id, host.log.position):
            host.log = LogMark(*host.log[:2], log_position)
        # State makes its readers wait, by its locks.
        if not (self._is_here and self.wrote and self._all.resource.shared):
            self.on_applied()
        if self._is_here:
            # An enqueued call starts only after the acknowledgements.
            send = branch.send if self._root.follow_ups else None
            later = partial(self._all.acknowledge_later, branch)
            self._all.branches.on_commit([branch.id], send or later)

    def abort(self, failure: Failure) -> None:
        self._branch.caller = None
        if self._is_here:
            self._all.branches.on_abort([self._branch.id], failure)

    def let_go(self) -> None:
        branch, branches = self._branch, self._all.branches
        branch.caller = None
        # Nobody asks about these, and the coordinator may never have heard of them.
        has_only_read = self.is_voting and branch.stage is Stage.READ_ONLY
        if self._is_here and (has_only_read or branch.stage in (Stage.ACTIVE, Stage.FAILED)):
            failure = fail(reasons.REASON_INTERRUPTED, "The answer to the commit was lost.")
            branches.fail(branch, failure)
            branches.on_abort([branch.id], failure)

    # For the branch

    def tell(self) -> None:
        self._root.tell()

    def on_voted(self) -> None:
        self.wrote = self._branch.stage is Stage.PREPARED
        self.position = self._all.resource.position
        run_on(self._root.loop, self._root.on_answer)

    def on_undone(self, failure: Failure) -> None:
        run_on(self._root.loop, self._root.abort, failure)

    def on_applied(self) -> None:
        self._branch.caller = None
        run_on(self._root.loop, self._root.on_answer)
