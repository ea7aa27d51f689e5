"""The contract between a participant and what it protects: state, a database, or your own."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from participant_sdk._base.errors import TransactionAborted
from participant_sdk._base.metrics import ParticipantMetrics

__all__ = ["Host", "Inventory", "LogMark", "Origin", "Resource", "Snapshots", "Wait", "Work"]


class LogMark(NamedTuple):
    """A point in a coordinator's log. Store it as it is."""

    log_id: str = ""
    epoch_id: str = ""
    position: int = 0


class Origin(NamedTuple):
    """A store as it was when its keys were copied to a new one."""

    name: str
    store_id: str
    position: int


@dataclass(frozen=True)
class Inventory:
    """What a resource durably holds."""

    # Random, made when the store was created.
    store_id: str
    # The last mark stored, or an empty one.
    log: LogMark
    prepared: Sequence[str]
    # Transactions that `commit` applied, and that `forget` has not yet named.
    applied: Sequence[str]
    # Under early release: the transactions whose writes each prepared one used.
    uses: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # What a new store was filled from. The coordinator checks these before it lets that in.
    origins: Sequence[Origin] = ()


class Resource(Protocol):
    """Any method may raise. Only ResourceUnusable stops the participant.

    One whose `prepare` may free any lock must also have `prepare_keeps_locks = False`. It is then
    asked to prepare only after every other branch has done its work.

    One with early release may have a plain method `doom(transaction_id)`. It is called as soon as
    a branch that others may pass has aborted, whereas `rollback` waits for a running `prepare`.
    """

    @property
    def shared(self) -> bool:
        """Whether it is a database that several processes serve and that others also read."""

    @property
    def position(self) -> int:
        """A count of durable writes, which reveals an older copy of the store. May stay 0."""

    async def open(self, host: "Host") -> None:
        """Rebuilds prepared branches and their locks. May be called again after `close`."""

    async def scan(self) -> Inventory:
        """Called before each attachment, and every few seconds."""

    async def bind(self, log: LogMark) -> None:
        """Durably stores which log this store belongs to."""

    async def prepare(self, transaction_id: str) -> bool:
        """Makes the branch's changes durable and keeps its locks. False if it changed nothing.

        No work is running in the branch, and there may have been none. Raising votes no.
        """

    async def commit(self, transaction_ids: Sequence[str]) -> Mapping[str, bool]:
        """Applies prepared branches, each atomically with the evidence that it was applied.

        True means durably applied, now or earlier. False means neither prepared nor applied.
        An id that is left out is asked for again later.
        """

    async def rollback(self, transaction_id: str) -> None:
        """Undoes a branch, prepared or not, frees its locks and wakes any work that waits in it.

        Also ends a branch that only read. Does nothing for an unknown id. Need not be durable.
        """

    async def forget(self, transaction_ids: Sequence[str]) -> None:
        """Drops the evidence of these commits. Need not be durable."""

    async def close(self) -> None:
        """Leaves prepared branches as they are. Also called after a failed `open`."""


class Work(Protocol):
    """One use of the resource by the application."""

    @property
    def transaction_id(self) -> str: ...

    @property
    def read_only(self) -> bool:
        """Whether a write must be refused."""

    @property
    def exclusive(self) -> bool:
        """Whether reads should take exclusive locks."""

    @property
    def turn(self) -> int:
        """Serving the waiters of a lock lowest first makes for fewer deadlocks."""

    @property
    def rank(self) -> int:
        """How many branches its transaction had already. Serve those that hold something first."""

    @property
    def may_follow(self) -> bool:
        """Only for early release. It may pass finished branches of this kind with a lower turn."""

    def follow(self, predecessors: Mapping[str, bool]) -> None:
        """Only for early release. It has passed these, and where True it uses their writes."""

    def check(self) -> None:
        """Raises if the branch has aborted. Call it after each wait, before touching anything."""

    def check_writable(self) -> None:
        """Raises READ_ONLY_VIOLATED in read-only work."""


@runtime_checkable
class Snapshots(Protocol):
    """A resource that also has these methods can be listed in `Client.snapshot`.

    A snapshot is a read-only branch. `Host.work` gives its id, `prepare` returns False for it, and
    `rollback` ends it. If either method raises or is cancelled, `rollback` follows.
    """

    async def open_snapshot(self, work: Work) -> None:
        """Opens the branch, and does all that may be slow, such as getting a connection."""

    async def take_snapshot(self, transaction_id: str) -> None:
        """Fixes what the branch reads from now on: all that `commit` has applied, and no more.

        Commits wait meanwhile, so be quick, and never wait for a prepared branch.
        """


class Wait(NamedTuple):
    """One transaction's wait for a lock, and those that must end first."""

    transaction_id: str
    blockers: Sequence[str]
    key: str
    upgrade: bool = False
    # It needs only one of them to end, as for a connection from a pool.
    any_one: bool = False


class Host(Protocol):
    """What a participant offers its resource."""

    name: str
    metrics: ParticipantMetrics
    # Where the participant runs. Async code must enter and leave work on this loop.
    loop: asyncio.AbstractEventLoop
    # The coordinator runs with --dev, so timeouts should allow for a breakpoint.
    relaxed: bool
    # The newest mark heard. Storing it with each write lets a restored log be noticed.
    log: LogMark

    def work(self) -> AbstractAsyncContextManager[Work]:
        """Wrap every use of the resource in this. It joins the ambient transaction.

        An exception inside dooms the transaction, as does making one and never entering it.
        """

    def abort(self, transaction_id: str, error: TransactionAborted) -> None:
        """Aborts a branch, unless it has begun to prepare."""

    def report_heuristic(self, transaction_id: str, message: str) -> None:
        """Says that part of a branch's work cannot be undone. Operators see the message.

        The transaction aborts, if it still can, and is not retried. Report as soon as it is known:
        by the time of `rollback`, its caller may have been told that nothing changed.
        """

    def report_waits(self, waits: Sequence[Wait]) -> None:
        """Gives the coordinator all current lock waits, so that it can find deadlocks."""

    def restart(self, error: Exception) -> None:
        """Has the resource closed and opened again, as after a write with an unknown result."""
