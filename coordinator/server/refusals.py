"""Logs the callers that the gate turns away. Anyone can try, so the lines are limited."""

import time
from collections.abc import Callable

import structlog

_PERIOD_S = 60.0
_MAX_LINES = 20


class RefusalLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._ends_s = 0.0
        # Hosts and token ids that have had their warning in this period.
        self._named: set[tuple[str, str]] = set()

    def note(self, host: str, token_id: str, action: str, cause: str) -> None:
        """A repeat, and any beyond the limit, is a line only at the debug level."""
        if (now_s := self._clock()) >= self._ends_s:
            self._ends_s, self._named = now_s + _PERIOD_S, set()
        logger = structlog.get_logger()
        write = logger.debug
        if (host, token_id) not in self._named and len(self._named) < _MAX_LINES:
            self._named.add((host, token_id))
            write = logger.warning
        write("refused a caller", host=host, token_id=token_id, action=action, cause=cause)
