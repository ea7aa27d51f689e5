"""A participant's part in a snapshot: a read-only branch that the coordinator opens (rule 26)."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast

from participant_sdk._base.errors import TransactionAborted, text_of, to_failure
from participant_sdk._participant.branches import Branch, Branches, Send, Stage
from participant_sdk._participant.joins import Joins, Work
from participant_sdk.resource import Host, Resource, Snapshots
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import ids
from txcoord.wire.failures import fail, reasons
from txcoord.wire.limits import MAX_IDS_PER_MESSAGE


class SnapshotWork(Work):
    """What the resource knows the branch by. No code of the application runs in it."""

    def __init__(self, host: Host, joins: Joins, branch: Branch) -> None:
        self._host, self._joins, self._branch = host, joins, branch
        self.transaction_id, self.read_only, self.exclusive = branch.id, True, False

    @property
    def rank(self) -> int:
        return self._branch.rank


class SnapshotBranches:
    def __init__(self, host: Host, resource: Resource, branches: Branches, joins: Joins) -> None:
        self._host = host
        # Only one that said so in its Hello is asked.
        self._resource = cast(Snapshots, resource)
        self._branches = branches
        self._joins = joins

    def on_open(self, message: wire.OpenSnapshot, send: Send) -> None:
        branch = self._branches.open(message.transaction_id, send)
        branch.turn, branch.rank, branch.is_snapshot = message.turn, message.rank, True
        epoch_id = self._host.log.epoch_id
        # The coordinator knows the whole history of its own epoch.
        earlier = [t for t in self._branches.table.copy() if ids.epoch_of(t) != epoch_id]
        answer = wire.SnapshotOpened(
            transaction_id=branch.id, prepared=earlier[:MAX_IDS_PER_MESSAGE]
        )
        work = SnapshotWork(self._host, self._joins, branch)
        reply = wire.FromParticipant(snapshot_opened=answer)
        self._start(branch, lambda: self._resource.open_snapshot(work), reply)

    def on_take(self, transaction_id: str) -> None:
        # If it is gone, the coordinator has been told.
        if branch := self._branches.table.get(transaction_id):
            answer = wire.SnapshotTaken(transaction_id=transaction_id)
            reply = wire.FromParticipant(snapshot_taken=answer)
            self._start(branch, lambda: self._resource.take_snapshot(transaction_id), reply)

    def _start(
        self, branch: Branch, step: Callable[[], Awaitable[None]], reply: wire.FromParticipant
    ) -> None:
        if branch.stage is Stage.ACTIVE:
            task = self._branches.spawn(self._run(branch, step, reply))
            branch.tasks.append(task)

    async def _run(
        self, branch: Branch, step: Callable[[], Awaitable[None]], reply: wire.FromParticipant
    ) -> None:
        failure = None
        try:
            await step()
        except TransactionAborted as abort:
            failure = to_failure(abort)
        except Exception as error:
            message = f'"{self._host.name}" could not take a snapshot: {text_of(error)}'
            failure = fail(reasons.REASON_RESOURCE_ERROR, message, error_type=type(error).__name__)
        finally:
            branch.tasks.remove(cast(asyncio.Task[None], asyncio.current_task()))
        if failure is not None:
            self._branches.fail(branch, failure)
        elif branch.stage is Stage.ACTIVE and branch.send is not None:
            branch.send(reply)
