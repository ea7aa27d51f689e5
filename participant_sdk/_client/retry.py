"""When a transaction is run again, and how soon."""

import asyncio
from random import Random

from participant_sdk._base import metrics
from participant_sdk._base.errors import NEVER_STARTED, InvalidRequest
from txcoord.wire.failures import Failure, reasons

DEFAULT_ATTEMPTS = 5
# All attempts of one transaction start within this many transaction timeouts.
_PATIENCE = 6
_FIRST_DELAY_S = 0.01
_MAX_DELAY_S = 1.0
# Aborts for the sake of, or by the fault of, another transaction.
_VICTIMS = (reasons.REASON_DEADLOCK, reasons.REASON_LOCK_UPGRADE, reasons.REASON_CASCADE)

_BURST = 100.0
_REFILL_PER_S = 10.0
_REFILL_PER_COMMIT = 0.2


class RetryBudget:
    """Paces one client's retries, so that an outage does not multiply its load."""

    def __init__(self) -> None:
        self._tokens = _BURST
        self._refilled_s = 0.0

    def earn(self) -> None:
        self._tokens += _REFILL_PER_COMMIT

    def spend(self, now_s: float) -> bool:
        self._tokens = min(_BURST, self._tokens + abs(now_s - self._refilled_s) * _REFILL_PER_S)
        self._refilled_s = now_s
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


def check_attempts(attempts: int | None) -> None:
    if attempts is not None and not (isinstance(attempts, int) and attempts >= 1):
        raise InvalidRequest(f"attempts must be a whole number from 1 up, not {attempts!r}.")


class Retries:
    """The retries of one transaction."""

    def __init__(
        self,
        budget: RetryBudget,
        random: Random,
        attempts: int | None,
        began_s: float,
        timeout_s: float,
    ) -> None:
        self._budget = budget
        self._random = random
        self._attempts = attempts
        self._deadline_s = began_s + timeout_s * _PATIENCE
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
            delay_s = min(_FIRST_DELAY_S * 2 ** min(self._pauses, 10), _MAX_DELAY_S)
            self._pauses += 1
            await asyncio.sleep(delay_s * self._random.uniform(0.25, 1))
            if free or self._budget.spend(loop.time()):
                metrics.retries.inc()
                return True
        return False


_FINAL = (reasons.REASON_OVERLOADED, reasons.REASON_OPERATION_IN_PROGRESS)
