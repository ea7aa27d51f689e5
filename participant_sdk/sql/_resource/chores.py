"""Reports background work that keeps failing, since no caller would hear of it."""

import asyncio
import math

from participant_sdk._base.logs import logger
from participant_sdk.sql._resource.explaining import Explainer

# One or two failures are a lost connection.
_FAILURES_BEFORE_WARNING = 3
_WARN_EVERY_S = 60.0


class Chore:
    def __init__(self, purpose: str, explainer: Explainer) -> None:
        self._purpose = purpose
        self._explainer = explainer
        self._failures = 0
        self._warned_s = -math.inf

    def worked(self) -> None:
        self._failures = 0

    def failed(self, error: Exception) -> None:
        self._failures += 1
        now_s = asyncio.get_running_loop().time()
        if self._failures >= _FAILURES_BEFORE_WARNING and now_s >= self._warned_s + _WARN_EVERY_S:
            self._warned_s = now_s
            logger.warning(
                "Failed %d times in a row to %s. %s",
                self._failures,
                self._purpose,
                self._explainer.describe(error),
            )
