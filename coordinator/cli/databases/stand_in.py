"""Stands in for a participant, so that a real resource can run branches with no coordinator."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from random import SystemRandom

from participant_sdk import AbortReason, TransactionAborted
from participant_sdk._metrics import ParticipantMetrics
from participant_sdk.resource import LogMark, Wait
from txcoord import ids


@dataclass
class StandInWork:
    transaction_id: str
    read_only: bool
    exclusive: bool = False
    turn: int = 0
    may_follow: bool = False
    failure: Exception | None = None

    def follow(self, leaders: Mapping[str, bool]) -> None:
        """A database has no early release."""

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def check_writable(self) -> None:
        if self.read_only:
            raise TransactionAborted(AbortReason.READ_ONLY_VIOLATED, "A read-only branch wrote.")


class StandInHost:
    """It runs one branch at a time: the one that was begun last."""

    _work: StandInWork

    def __init__(self, name: str, loop: asyncio.AbstractEventLoop) -> None:
        self.name = name
        self.loop = loop
        self.metrics = ParticipantMetrics(name)
        self.relaxed = False
        self._random = SystemRandom()
        self.log = LogMark(ids.new_identity(self._random), ids.new_identity(self._random), 1)

    def new_transaction_id(self) -> str:
        return ids.new_transaction_id(ids.id_prefix(self.log.epoch_id, 1), self._random)

    def begin(self, *, read_only: bool = False) -> str:
        self._work = StandInWork(self.new_transaction_id(), read_only)
        return self._work.transaction_id

    @contextlib.asynccontextmanager
    async def work(self) -> AsyncIterator[StandInWork]:
        yield self._work
        self._work.check()

    def abort(self, transaction_id: str, error: TransactionAborted) -> None:
        self._work.failure = error

    def report_heuristic(self, transaction_id: str, message: str) -> None:
        self._work.failure = TransactionAborted(AbortReason.APPLICATION_ERROR, message)

    def report_waits(self, waits: Sequence[Wait]) -> None:
        """One branch cannot deadlock."""

    def restart(self, error: Exception) -> None:
        """The step that met the error fails with it."""
