"""When a transaction is run again, and how soon."""

import asyncio

from participant_sdk._base import metrics
from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import NEVER_STARTED, InvalidRequest
from txcoord.process.backoff import Backoff
from txcoord.wire.failures import Failure, reasons

DEFAULT_ATTEMPTS = 5
# All attempts of one transaction start within this many transaction timeouts.
_PATIENCE = 6
_PAUSE = Backoff(0.01, 1.0, least=0.25)
_FINAL = (reasons.REASON_OVERLOADED, reasons.REASON_OPERATION_IN_PROGRESS)
# Aborts for the sake of, or by the fault of, another transaction.
_VICTIMS = (reasons.REASON_DEADLOCK, reasons.REASON_LOCK_UPGRADE, reasons.REASON_CASCADE)


def check_attempts(attempts: int | None) -> None:
    if attempts is not None and not (isinstance(attempts, int) and attempts >= 1):
        raise InvalidRequest(f"attempts must be a whole number from 1 up, not {attempts!r}.")


class Retries:
    """The retries of one transaction."""

    def __init__(
        self, connection: Connection, attempts: int | None, timeout_s: float | None, began_s: float
    ) -> None:
        self._connection = connection
        self._attempts = attempts
        self._deadline_s = began_s + (timeout_s or connection.timeout_s) * _PATIENCE
        self._counted = 1
        self._pauses = 0
        self.age = 0

    async def pause(self, failure: Failure) -> bool:
        """Waits for the next attempt, or returns False if there is to be none."""
        self.age = self.age or failure.age
        if not failure.retryable or failure.reason in _FINAL:
            return False
        # An attempt that never started ran nothing, and a victim must win in the end.
        is_victim = failure.reason in _VICTIMS
        free = failure.reason in NEVER_STARTED or (is_victim and self._attempts is None)
        if not free:
            if self._counted >= (self._attempts or DEFAULT_ATTEMPTS):
                return False
            self._counted += 1
        loop = asyncio.get_running_loop()
        while loop.time() < self._deadline_s:
            await asyncio.sleep(_PAUSE.delay_s(self._pauses, self._connection.random))
            self._pauses += 1
            if free or self._connection.budget.spend(loop.time()):
                metrics.retries.inc()
                return True
        return False
