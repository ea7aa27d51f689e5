"""Starts and stops a participant, and opens its resource again after a fault."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from participant_sdk._base.errors import ResourceUnusable, to_error
from participant_sdk._base.logs import logger
from participant_sdk._participant import in_doubt
from participant_sdk._participant.attachment import Attacher
from participant_sdk._participant.branches import Stage
from participant_sdk._participant.host import ParticipantHost
from txcoord.v1 import participant_pb2 as wire

# Starting waits this long for a slow coordinator.
_START_LIMIT_S = 10.0
_STOP_GRACE_S = 5.0

# The running participants, by the id() of their resources.
_users: "WeakValueDictionary[int, ParticipantHost]" = WeakValueDictionary()


class Runner:
    def __init__(self, host: ParticipantHost) -> None:
        self._host = host
        self._resource = host.resource
        self._standing = host.standing
        self._branches = host.branches
        self._calls = host.invocations.tasks
        self.attacher = Attacher(host)
        # Ends by itself only with ResourceUnusable.
        self.serving: asyncio.Task[None]

    async def start(self) -> None:
        key = id(self._resource)
        if key in _users:
            raise ResourceUnusable(
                f'Participant "{_users[key].name}" already runs on the resource that was given '
                f'to "{self._host.name}". Make a {type(self._resource).__name__} for each '
                "participant."
            )
        _users[key] = self._host
        try:
            await self._open()
        except BaseException:
            del _users[key]
            raise
        self._standing.start()
        self.serving = asyncio.create_task(self._serve())
        self.serving.add_done_callback(lambda _: self._standing.stop())
        self.serving.add_done_callback(lambda _: _users.pop(key, None))
        self.serving.add_done_callback(lambda _: self._standing.settled.set())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._standing.settled.wait(), _START_LIMIT_S)
            if self.serving.done():
                self.serving.result()
            if self._standing.refusal is not None:
                raise to_error(self._standing.refusal)
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Lets open branches finish for a moment. Prepared ones stay prepared (rule 10)."""
        self._standing.is_stopping = True
        attached = self._standing.attached
        try:
            if attached.is_set() and (attachment := self.attacher.attachment):
                attachment.send(wire.FromParticipant(leave=wire.Leave()))
                loop = self._host.loop
                deadline_s = loop.time() + _STOP_GRACE_S
                await asyncio.sleep(0.01)
                while attached.is_set() and self._is_busy() and loop.time() < deadline_s:
                    await asyncio.sleep(0.01)
                attachment.finish()
                await asyncio.wait([self.serving], timeout=1)
        finally:
            self.serving.cancel()
            await asyncio.wait([self.serving])
            self._host.metrics.in_doubt.set(0)

    def _is_busy(self) -> bool:
        # What a scan found may be in doubt for good, so only this stream's branches are awaited.
        # A snapshot may last for hours, and loses no work.
        return bool(
            self._calls
            or self._host.relays.is_busy
            or self._branches.chores
            or self._host.left_behind.unnoted
            or any(
                b.send and b.stage is not Stage.FAILED and not b.is_snapshot
                for b in self._branches.table.copy().values()
            )
        )

    async def _open(self) -> None:
        self._host.fault = self._host.loop.create_future()
        try:
            await self._resource.open(self._host)
        except BaseException:
            await self._resource.close()
            raise

    async def _serve(self) -> None:
        error, failures = await self._serve_while_open(), 0
        while error is not None:
            if isinstance(error, ResourceUnusable):
                logger.error('Participant "%s" has stopped: %s', self._host.name, error)
                raise error
            self._standing.complain(f"will open its store again, after this error: {error}")
            failures += 1
            await asyncio.sleep(self._host.connection.redial_delay_s(failures + 2))
            try:
                await self._open()
            except Exception as again:
                error = again
            else:
                error, failures = await self._serve_while_open(), 0

    async def _serve_while_open(self) -> Exception | None:
        """Closes the resource, and returns its fault, or None after `stop`."""
        loops = (
            self.attacher.stay_attached(),
            in_doubt.inquire(self._host),
            in_doubt.rescan(self._host, self.attacher),
        )
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            endings: list[asyncio.Future[Any]] = [*tasks, self._host.fault]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and isinstance(error := task.exception(), Exception):
                    self._host.restart(error)
            return self._host.fault.result() if self._host.fault.done() else None
        finally:
            await self._close(tasks)

    def _work(self) -> list[asyncio.Task[None]]:
        return [*self._branches.chores, *self._calls, *self._host.relays.tasks]

    async def _close(self, tasks: Sequence[asyncio.Task[None]]) -> None:
        try:
            await _cancel(tasks)
            if self._branches.chores:
                await asyncio.wait(self._branches.chores, timeout=1)
            await _cancel(self._work())
        finally:
            # `stop` may cut the waiting short, and an open store would keep the process alive.
            for task in self._work():
                task.cancel()
            self._branches.table.clear()
            await self._resource.close()


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        # Bounded, since a method may ignore its cancellation.
        await asyncio.wait(tasks, timeout=2)
