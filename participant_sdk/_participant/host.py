"""A running participant: keeps its resource open and itself attached."""

import asyncio
import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from participant_sdk._base.connection import Connection, redial_delay_s
from participant_sdk._base.errors import (
    PermissionDenied,
    ResourceUnusable,
    TransactionAborted,
    to_error,
    to_failure,
)
from participant_sdk._base.metrics import ParticipantMetrics
from participant_sdk._client.standing import Standing
from participant_sdk._context.transaction import Transaction
from participant_sdk._participant import in_doubt
from participant_sdk._participant.attachment import Attachment
from participant_sdk._participant.branches import Branch, Branches, Stage, logger
from participant_sdk._participant.invocations import Invocations
from participant_sdk._participant.joining import Work
from participant_sdk._participant.left_behind import LeftBehind
from participant_sdk._participant.methods import Method
from participant_sdk.resource import LogMark, Resource, Wait
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import CallContext
from txcoord.wire import limits
from txcoord.wire.failures import Failure, fail, not_undone, reasons
from txcoord.wire.link import LinkClosed, LinkRefused

# Starting waits this long for a coordinator that is down, and this long for a slow one.
_START_WAIT_S = 1.0
_START_LIMIT_S = 10.0
_STOP_GRACE_S = 5.0
# A header can overtake the announcement of its ticket.
_TICKET_WAIT_S = 1.0
_WELCOME_TIMEOUT_S = 10.0
_MAX_WAITS = 5_000
# Ids in all, so that Hello fits a message.
_MAX_DEPENDENCIES = 30_000

# The running participants, by the id() of their resources.
_users: "WeakValueDictionary[int, ParticipantHost]" = WeakValueDictionary()


class ParticipantHost:
    def __init__(
        self, name: str, resource: Resource, methods: Mapping[str, Method], connection: Connection
    ) -> None:
        self.name = name
        self.resource = resource
        self.metrics = ParticipantMetrics(name)
        self.relaxed = False
        self.log = LogMark()
        self.branches = Branches(name, resource, self.metrics)
        self.invocations = Invocations(methods, self.branches, connection)
        self.left_behind = LeftBehind(name)
        # Set while it is accepted and takes work.
        self.attachment: Attachment | None = None
        self.quarantine = ""
        self._standing = Standing(name, connection)
        # Set while the coordinator refuses its token.
        self._refusal: Failure | None = None
        # Set once the coordinator has refused it a join without a ticket.
        self._needs_tickets = False
        self._methods = methods
        self._connection = connection
        self.loop = asyncio.get_running_loop()
        self._attached = asyncio.Event()
        self._settled = asyncio.Event()
        self._fault: asyncio.Future[Exception] = self.loop.create_future()
        self._last_complaint = ""
        self._known_position = 0
        # The open stream, and the mark in its Hello.
        self._greeting: tuple[Attachment, LogMark] | None = None
        self._stopping = False
        # Ends by itself only with ResourceUnusable.
        self.serving: asyncio.Task[None]

    # What the resource sees

    def work(self) -> Work:
        return Work(self)

    def abort(self, transaction_id: str, error: TransactionAborted) -> None:
        if branch := self.branches.table.get(transaction_id):
            self.branches.fail(branch, to_failure(error))

    def report_heuristic(self, transaction_id: str, message: str) -> None:
        limits.check_transaction_id(transaction_id)
        branch = self.branches.table.get(transaction_id)
        # A branch can open before the attachment is set, and the report must precede its vote.
        send = branch.send if branch else None
        if send is None and self.attachment is not None:
            send = self.attachment.send
        self.left_behind.report(transaction_id, message, send)
        if branch is not None:
            self.branches.fail(branch, not_undone(self.name, message))

    def report_waits(self, waits: Sequence[Wait]) -> None:
        if self.attachment is not None:
            report = wire.Waits()
            for transaction_id, blockers, key, upgrade in waits[:_MAX_WAITS]:
                # A long report is cut short to fit a message. Later ones cover the rest.
                report.waits.add(
                    transaction_id=transaction_id,
                    blockers=blockers[: max(4, 20_000 // len(waits))],
                    key=key[:80],
                    upgrade=upgrade,
                )
            self.attachment.send(wire.FromParticipant(waits=report))

    def restart(self, error: Exception) -> None:
        if not self._fault.done():
            self._fault.set_result(error)

    # Starting and stopping

    async def start(self) -> None:
        key = id(self.resource)
        if key in _users:
            raise ResourceUnusable(
                f'Participant "{_users[key].name}" already runs on the resource that was given '
                f'to "{self.name}". Make a {type(self.resource).__name__} for each participant.'
            )
        _users[key] = self
        try:
            await self.resource.open(self)
        except BaseException:
            del _users[key]
            await self.resource.close()
            raise
        self._standing.start()
        self.serving = asyncio.create_task(self._serve())
        self.serving.add_done_callback(lambda _: self._standing.stop())
        self.serving.add_done_callback(lambda _: _users.pop(key, None))
        self.serving.add_done_callback(lambda _: self._settled.set())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), _START_LIMIT_S)
            if self.serving.done():
                self.serving.result()
            if self._refusal is not None:
                raise to_error(self._refusal)
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Lets open branches finish for a moment. Prepared ones stay prepared (rule 10)."""
        self._stopping = True
        try:
            if attachment := self.attachment:
                attachment.send(wire.FromParticipant(leave=wire.Leave()))
                deadline_s = self.loop.time() + _STOP_GRACE_S
                await asyncio.sleep(0.01)
                while self.attachment and self._is_busy() and self.loop.time() < deadline_s:
                    await asyncio.sleep(0.01)
                attachment.finish()
                await asyncio.wait([self.serving], timeout=1)
        finally:
            self.serving.cancel()
            await asyncio.wait([self.serving])
            self.metrics.in_doubt.set(0)

    def _is_busy(self) -> bool:
        # What a scan found may be in doubt for good, so only this stream's branches are awaited.
        return bool(
            self.invocations.tasks
            or self.branches.chores
            or self.left_behind.unnoted
            or any(b.send and b.stage is not Stage.FAILED for b in self.branches.table.values())
        )

    async def _serve(self) -> None:
        while error := await self._serve_while_open():
            failures = 0
            while error is not None:
                if isinstance(error, ResourceUnusable):
                    logger.error('Participant "%s" has stopped: %s', self.name, error)
                    raise error
                self._complain(f"will open its store again, after this error: {error}")
                failures += 1
                await asyncio.sleep(redial_delay_s(failures + 2, self._connection.random))
                error = await self._reopen()

    async def _reopen(self) -> Exception | None:
        self._fault = self.loop.create_future()
        try:
            await self.resource.open(self)
        except BaseException as error:
            await self.resource.close()
            if isinstance(error, Exception):
                return error
            raise
        return None

    async def _serve_while_open(self) -> Exception | None:
        """Closes the resource, and returns its fault, or None after `stop`."""
        tasks = [
            asyncio.create_task(loop)
            for loop in (self._stay_attached(), in_doubt.inquire(self), in_doubt.rescan(self))
        ]
        try:
            endings: list[asyncio.Future[Any]] = [*tasks, self._fault]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and isinstance(error := task.exception(), Exception):
                    self.restart(error)
            return self._fault.result() if self._fault.done() else None
        finally:
            await self._close(tasks)

    async def _close(self, tasks: Sequence[asyncio.Task[None]]) -> None:
        try:
            await _cancel(tasks)
            if self.branches.chores:
                await asyncio.wait(self.branches.chores, timeout=1)
            await _cancel([*self.branches.chores, *self.invocations.tasks])
        finally:
            # `stop` may cut the waiting short, and an open store would keep the process alive.
            for task in (*self.branches.chores, *self.invocations.tasks):
                task.cancel()
            self.branches.table.clear()
            await self.resource.close()

    # Attaching

    async def _stay_attached(self) -> None:
        began_s, failures = self.loop.time(), 0
        while not self._stopping:
            tried_s = self.loop.time()
            try:
                cause = await self._attach()
            except LinkRefused as refusal:
                # Once started it keeps trying: its token file may be replaced.
                cause, self._refusal = str(refusal), refusal.failure
                self._settled.set()
            except LinkClosed as error:
                cause = str(error)
            except ResourceUnusable:
                raise
            except Exception as error:
                cause = f"its store failed: {error}"
            if self._stopping:
                return
            if self.loop.time() - began_s >= _START_WAIT_S:
                self._settled.set()
            if self._settled.is_set():
                dialer = self._connection.dialer
                self._complain(f"is not attached to {dialer} ({cause}), and keeps trying.")
            failures = 1 if self.loop.time() - tried_s > 1 else failures + 1
            await asyncio.sleep(redial_delay_s(failures, self._connection.random))

    async def _attach(self) -> str:
        inventory = await self.resource.scan()
        self.branches.adopt(inventory.prepared)
        self.log = inventory.log
        hello = wire.Hello(
            name=self.name,
            store_id=inventory.store_id,
            methods=[method.wire for method in self._methods.values()],
            prepared=inventory.prepared,
            log=wire.LogMark(**inventory.log._asdict()),
            shared=self.resource.shared,
            prepare_frees_locks=not getattr(self.resource, "prepare_keeps_locks", True),
            applied_count=len(inventory.applied),
            checks=True,
            rereads=True,
            known_position=self._known_position,
        )
        room = _MAX_DEPENDENCIES
        for transaction_id, uses in inventory.uses.items():
            if (room := room - 1 - len(uses)) >= 0:
                hello.dependencies.add(transaction_id=transaction_id, uses=uses)
        link = await self._connection.dialer.dial_participant()
        attachment = Attachment(link, self, self.resource, self.branches, self.invocations)

        def give_up() -> None:
            if not (attachment.welcomed or self.quarantine):
                attachment.end("no answer")

        timer = self.loop.call_later(_WELCOME_TIMEOUT_S, give_up)
        self._greeting = attachment, inventory.log
        try:
            return await attachment.run(hello, inventory)
        finally:
            timer.cancel()
            self._greeting = None
            self._known_position = attachment.known_position
            self.attachment, self.quarantine = None, ""
            self._attached.clear()
            self.metrics.attached.set(0)

    def on_attached(self, attachment: Attachment) -> None:
        self.attachment, self.quarantine, self._last_complaint = attachment, "", ""
        self._refusal = None
        self._standing.note_accepted()
        self._attached.set()
        self._settled.set()
        self.metrics.attached.set(1)
        logger.info('Participant "%s" is attached to %s.', self.name, self._connection.dialer)

    def on_scan(self, log: LogMark) -> None:
        """A sibling may have been accepted, and have bound the store anew, just after our Hello."""
        if self.quarantine and self._greeting and self._greeting[1][:2] != log[:2]:
            self._greeting[0].end("its store's log mark has changed")

    def on_quarantine(self, message: str) -> None:
        self.quarantine, self._refusal = message, None
        self._standing.note_quarantined(message)
        self._settled.set()
        logger.error("%s", message)

    def _complain(self, text: str) -> None:
        if text != self._last_complaint:
            self._last_complaint = text
            logger.warning('Participant "%s" %s', self.name, text)

    # Joining

    async def join_ambient(self, transaction: Transaction) -> Branch:
        """Joins a transaction of this process. Another identity's must invite it with a ticket."""
        if not self._needs_tickets or transaction._connection is self._connection:
            try:
                return (await self.join(transaction.id, "", transaction._deadline_s))[0]
            except PermissionDenied:
                self._needs_tickets = True
        ticket = await transaction._new_ticket()
        return (await self.join(transaction.id, ticket, transaction._deadline_s))[0]

    def detached_failure(self) -> Failure:
        message = self.quarantine or f'Participant "{self.name}" is not attached.'
        if self._refusal is not None:
            message += f" {self._refusal.message}"
        return fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, message)

    async def join(
        self, transaction_id: str, ticket: str, deadline_s: float = math.inf
    ) -> tuple[Branch, CallContext]:
        if asyncio.get_running_loop() is not self.loop:
            raise RuntimeError(f'Participant "{self.name}" was started on another event loop.')
        began_s = self.loop.time()
        if math.isinf(deadline_s):
            deadline_s = began_s + self._connection.timeout_s
        pause_s = 0.001
        while True:
            if self.attachment is None and not (self._stopping or self._refusal):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._attached.wait(), deadline_s - self.loop.time())
            if self.attachment is None:
                result: tuple[Branch, CallContext] | Failure = self.detached_failure()
            else:
                result = await self.attachment.join(transaction_id, ticket)
            if not isinstance(result, Failure):
                return result
            if (
                result.reason != reasons.REASON_UNKNOWN_TICKET
                or self.loop.time() - began_s > _TICKET_WAIT_S
            ):
                result.transaction_id = transaction_id
                raise to_error(result)
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, 0.1)


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        # Bounded, since a method may ignore its cancellation.
        await asyncio.wait(tasks, timeout=2)
