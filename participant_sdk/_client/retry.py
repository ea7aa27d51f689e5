"""When a transaction is run again, and how soon."""

import asyncio
from collections.abc import Hashable

from participant_sdk._base import metrics
from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import NEVER_STARTED, InvalidRequest
from participant_sdk._base.pacing import Window
from participant_sdk._base.threads import run_on
from participant_sdk._context.loop_thread import loop_for, on_loop
from txcoord.process.backoff import Backoff
from txcoord.v1.coordinator_pb2 import GetOutcomeRequest, Request
from txcoord.wire.failures import Failure, reasons

DEFAULT_ATTEMPTS = 5
# All attempts of one transaction start within this many transaction timeouts.
_PATIENCE = 6
_PAUSE = Backoff(0.01, 1.0, least=0.25)
_FINAL = (reasons.REASON_OVERLOADED, reasons.REASON_OPERATION_IN_PROGRESS)
# The winner may be waiting for the victim's caller, in a way that the coordinator cannot see.
_WINNER_WAIT_S = 1.0
_DEADLOCKS = (reasons.REASON_DEADLOCK, reasons.REASON_LOCK_UPGRADE)
# Aborts for the sake of, or by the fault of, another transaction.
VICTIMS = (*_DEADLOCKS, reasons.REASON_CASCADE)


def check_attempts(attempts: int | None) -> None:
    if attempts is not None and not (isinstance(attempts, int) and attempts >= 1):
        raise InvalidRequest(f"attempts must be a whole number from 1 up, not {attempts!r}.")


class Retries:
    """The attempts of one transaction. It is paced with others of its `kind`, if it has one."""

    def __init__(
        self,
        connection: Connection,
        attempts: int | None,
        timeout_s: float | None,
        began_s: float,
        kind: Hashable = None,
    ) -> None:
        self._connection = connection
        self._attempts = attempts
        self._deadline_s = began_s + (timeout_s or connection.timeout_s) * _PATIENCE
        self._began_s = began_s
        self._kind = kind
        self._window: Window | None = None
        self._counted = 1
        self._pauses = 0
        self.age = 0

    async def __aenter__(self) -> None:
        """Around each attempt. Raises Overloaded. Works under `at_once`."""
        if (pacing := self._connection.pacing).windows:
            entering = pacing.enter(self._kind, self._began_s, self._deadline_s)
            self._window = await on_loop(entering, loop_for(self._connection))

    async def __aexit__(self, *_: object) -> None:
        if (pacing := self._connection.pacing).windows:
            run_on(loop_for(self._connection), pacing.leave, self._kind, self._window)
        self._window = None

    async def pause(self, failure: Failure) -> bool:
        """Waits for the next attempt, or returns False if there is to be none."""
        self.age = self.age or failure.age
        if failure.reason in _DEADLOCKS and failure.retryable and self._kind is not None:
            self._connection.pacing.note_deadlock(self._kind)
        if not failure.retryable or failure.reason in _FINAL:
            return False
        # An attempt that never started ran nothing, and a victim must win in the end.
        is_victim = failure.reason in VICTIMS
        free = failure.reason in NEVER_STARTED or (is_victim and self._attempts is None)
        if not free:
            if self._counted >= (self._attempts or DEFAULT_ATTEMPTS):
                return False
            self._counted += 1
        loop = asyncio.get_running_loop()
        has_waited = await self._outwait_winner(failure)
        while loop.time() < self._deadline_s:
            if not (free and has_waited):
                await asyncio.sleep(_PAUSE.delay_s(self._pauses, self._connection.random))
                self._pauses += 1
            if free or self._connection.budget.spend(loop.time()):
                metrics.retries.inc()
                return True
        return False

    async def _outwait_winner(self, failure: Failure) -> bool:
        """Sooner, the retry would only meet it again. False if there is none to wait for."""
        now_s = asyncio.get_running_loop().time()
        if not (failure.has_winner and (session := self._connection.ready(now_s, admitted=True))):
            return False
        query = GetOutcomeRequest(transaction_id=failure.transaction_id, after_winner=True)
        await session.ask(Request(get_outcome=query), now_s + _WINNER_WAIT_S)
        return True
