"""The parts of a running participant, and what its resource sees of them."""

import asyncio
from collections.abc import Mapping, Sequence

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import TransactionAborted, to_failure
from participant_sdk._base.logs import logger
from participant_sdk._base.metrics import ParticipantMetrics
from participant_sdk._client.standing import Standing
from participant_sdk._participant.branches import Branches, Send
from participant_sdk._participant.invocations import Invocations
from participant_sdk._participant.joins import Joins, Work
from participant_sdk._participant.local import LocalBranches
from participant_sdk._participant.methods import Method
from participant_sdk._participant.relays import Handler, Relays
from participant_sdk._participant.snapshots import SnapshotBranches
from participant_sdk.resource import LogMark, Resource, Wait
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import not_undone
from txcoord.wire.limits import abridged

_MAX_WAITS = 5_000
_MAX_BLOCKERS = 20_000
_MAX_REPORTS = 1_000
_MAX_MESSAGE_LENGTH = 300


class LeftBehind:
    """Reports of work that cannot be undone, kept until the coordinator has them in its log."""

    def __init__(self, name: str) -> None:
        self._name = name
        # By transaction id.
        self.unnoted: dict[str, wire.FromParticipant] = {}

    def report(self, transaction_id: str, message: str, send: Send | None, is_local: bool) -> None:
        if transaction_id in self.unnoted:
            return
        text = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        # All that remains if the process dies now, or if too many reports wait.
        logger.error('"%s" cannot undo all of transaction %s: %r', self._name, transaction_id, text)
        report = wire.FromParticipant(
            left_behind=wire.LeftBehind(transaction_id=transaction_id, message=text, local=is_local)
        )
        if len(self.unnoted) < _MAX_REPORTS:
            self.unnoted[transaction_id] = report
        if send is not None:
            send(report)

    def resend(self, send: Send) -> None:
        for report in self.unnoted.values():
            send(report)


class ParticipantHost:
    def __init__(
        self,
        name: str,
        resource: Resource,
        methods: Mapping[str, Method],
        connection: Connection,
        handlers: Mapping[str, Handler],
    ) -> None:
        self.name = name
        self.resource = resource
        self.metrics = ParticipantMetrics(name)
        self.relaxed = False
        self.log = LogMark()
        self.loop = connection.home = asyncio.get_running_loop()
        self.methods = methods
        self.connection = connection
        self.standing = Standing(name, connection, self.metrics)
        self.branches = Branches(name, resource, self.metrics, connection)
        self.invocations = Invocations(self, methods, self.branches, connection)
        self.relays = Relays(self.standing, handlers)
        self.local = LocalBranches(self, resource, self.branches, self.standing)
        self.joins = Joins(self.local, self.standing, connection, self.relays)
        self.snapshots = SnapshotBranches(self, resource, self.branches, self.joins)
        self.left_behind = LeftBehind(name)
        # Done once the resource must be closed and opened again.
        self.fault: asyncio.Future[Exception] = self.loop.create_future()

    def work(self) -> Work:
        return Work(self, self.joins)

    def abort(self, transaction_id: str, error: TransactionAborted) -> None:
        if branch := self.branches.table.get(transaction_id):
            self.branches.fail(branch, to_failure(error))

    def report_heuristic(self, transaction_id: str, message: str) -> None:
        limits.check_transaction_id(transaction_id)
        branch = self.branches.table.get(transaction_id)
        # A branch can open before the store is bound, and the report must precede its vote.
        send = (branch.send if branch else None) or self.standing.send
        # One that has left the table may have been aborted by its caller just now.
        is_local = (
            branch.caller is not None if branch else self.branches.has_aborted(transaction_id)
        )
        self.left_behind.report(transaction_id, message, send, is_local)
        if branch is not None:
            self.branches.fail(branch, not_undone(self.name, message))

    def report_waits(self, waits: Sequence[Wait]) -> None:
        if self.standing.send is not None:
            self.local.tell_of(waits[:_MAX_WAITS])
            report, holders = wire.Waits(), 0
            for transaction_id, blockers, key, upgrade, any_one in waits[:_MAX_WAITS]:
                # A long report is cut short to fit a message. Later ones cover the rest.
                if not any_one:
                    blockers = blockers[: max(4, _MAX_BLOCKERS // len(waits))]
                elif (holders := holders + len(blockers)) > _MAX_BLOCKERS:
                    # Whole or not at all: without the one that can finish, it looks deadlocked.
                    continue
                report.waits.add(
                    transaction_id=transaction_id,
                    blockers=blockers,
                    key=abridged(key),
                    upgrade=upgrade,
                    any_one=any_one,
                )
            self.standing.send(wire.FromParticipant(waits=report))

    def restart(self, error: Exception) -> None:
        if not self.fault.done():
            self.fault.set_result(error)
