"""Drives one resource as a participant would, with the check in the coordinator's place."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from participant_sdk._context.scope import ambient
from participant_sdk._participant.branches import Stage
from participant_sdk._participant.snapshots import SnapshotWork
from participant_sdk._participant.stand_in import StandIn
from participant_sdk.resource import Inventory, LogMark, Resource, Snapshots
from participant_sdk.testing.contracts._expect import expect, require
from txcoord.wire.failures import fail, reasons

T = TypeVar("T")

LOG = LogMark("1" * 16, "2" * 16, 7)
# Only bounds a failure.
_PATIENCE_S = 20.0


@dataclass(frozen=True)
class ResourceSubject:
    """A resource under test. `write` and `read` are called inside a transaction."""

    #: Makes a new, unopened object for the same store, as a restarted process would.
    make: Callable[[], Resource]
    #: `await write(resource, key, value)` sets a short text key to an integer.
    write: Callable[[Any, str, int], Awaitable[object]]
    #: `await read(resource, key)` gives that integer, or 0 for a key that was never written.
    read: Callable[[Any, str], Awaitable[int]]


class Bench:
    def __init__(self, subject: ResourceSubject) -> None:
        self._subject = subject
        self._tasks: list[asyncio.Task[Any]] = []
        self.resource = subject.make()
        self._host: StandIn

    async def open(self) -> None:
        self._host = StandIn("contract", self.resource)
        await self.resource.open(self._host)
        self.first_scan = await self.resource.scan()
        self._host.log = LOG
        await self.resource.bind(LOG)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *self._host.branches.chores, return_exceptions=True)
        await self.resource.close()

    async def restart(self, *, same_object: bool = False) -> Inventory:
        await self.close()
        if not same_object:
            self.resource = self._subject.make()
        await self.open()
        return self.first_scan

    async def clean_up(self) -> None:
        """A prepared branch left in a database would block whoever drops its tables."""
        with contextlib.suppress(Exception):
            for transaction_id in {*self._host.branches.table, *(await self.scan()).prepared}:
                await self.rollback(transaction_id)
        await self.close()

    def begin(self) -> str:
        return self._host.begin()

    def write(
        self, transaction_id: str, key: str, value: int, *, read_only: bool = False
    ) -> asyncio.Task[object]:
        return self._work(
            transaction_id, lambda: self._subject.write(self.resource, key, value), read_only
        )

    def read(self, transaction_id: str, key: str, *, read_only: bool = False) -> asyncio.Task[int]:
        return self._work(transaction_id, lambda: self._subject.read(self.resource, key), read_only)

    def _work(
        self, transaction_id: str, action: Callable[[], Awaitable[T]], read_only: bool
    ) -> asyncio.Task[T]:
        async def work() -> T:
            return await action()

        with ambient(self._host.scope(transaction_id, read_only)):
            self._tasks.append(task := asyncio.create_task(work()))
        return task

    async def scan(self) -> Inventory:
        return await self.resource.scan()

    async def prepare(self, transaction_id: str) -> bool:
        self._host.end_work(transaction_id)
        return await self.resource.prepare(transaction_id)

    async def prepared(self, **values: int) -> str:
        """A new branch that has written these values and voted yes."""
        transaction_id = self.begin()
        for key, value in values.items():
            await self.write(transaction_id, key, value)
        expect(await self.prepare(transaction_id), True, "prepare() of a branch that wrote")
        return transaction_id

    async def commit(self, *transaction_ids: str) -> Sequence[bool]:
        """Asks again for the ids that the resource leaves out."""
        answers: dict[str, bool] = {}

        async def is_answered() -> bool:
            answers.update(
                await self.resource.commit([t for t in transaction_ids if t not in answers])
            )
            return all(t in answers for t in transaction_ids)

        await until(is_answered, "commit() must answer for each id in the end.")
        return [answers[t] for t in transaction_ids]

    async def rollback(self, transaction_id: str) -> None:
        if branch := self._host.branches.table.pop(transaction_id, None):
            branch.stage = Stage.FAILED
            branch.failure = fail(reasons.REASON_REQUESTED, "The check rolled it back.")
        await self.resource.rollback(transaction_id)

    async def open_snapshot(self) -> str:
        has_methods = isinstance(self.resource, Snapshots)
        require(has_methods, "The resource needs open_snapshot() and take_snapshot().")
        host, transaction_id = self._host, self.begin()
        work = SnapshotWork(host, host.joins, host.branches.table[transaction_id])
        await cast(Snapshots, self.resource).open_snapshot(work)
        return transaction_id

    async def take_snapshot(self, transaction_id: str) -> None:
        taking = asyncio.create_task(cast(Snapshots, self.resource).take_snapshot(transaction_id))
        self._tasks.append(taking)
        await soon(taking, "take_snapshot() must wait for no branch.")

    async def committed(self, key: str) -> int:
        """What a new transaction reads."""
        transaction_id = self.begin()
        value = await soon(self.read(transaction_id, key), f"A lock on {key!r} was not freed.")
        await self.rollback(transaction_id)
        return value


Check = Callable[[ResourceSubject], Awaitable[None]]


def add_check(checks: list[Check], body: Callable[[Bench], Awaitable[None]]) -> None:
    @functools.wraps(body)
    async def check(subject: ResourceSubject) -> None:
        bench = Bench(subject)
        try:
            await bench.open()
            await body(bench)
        finally:
            await bench.clean_up()

    checks.append(check)


async def soon(task: asyncio.Task[T], promise: str) -> T:
    await asyncio.wait([task], timeout=_PATIENCE_S)
    require(task.done(), promise)
    return task.result()


async def until(condition: Callable[[], Awaitable[bool]], promise: str) -> None:
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + _PATIENCE_S
    while not await condition():
        require(loop.time() <= deadline_s, promise)
        await asyncio.sleep(0.01)
