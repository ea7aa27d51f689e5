"""Holds back the requests and the retries that the coordinator has no room for.

Its limits count only what it has read. Without a count on this side, excess load would queue in
the stream until every request timed out, and refusing would take the CPU that commits need.
"""

from dataclasses import dataclass
from functools import lru_cache

from txcoord.v1.coordinator_pb2 import ExchangeResponse
from txcoord.wire.failures import Failure, fail, reasons

# The participants that a request names. A full one must not hold back requests for others.
Route = tuple[str, ...]

# How long a refusal by the coordinator is taken to mean that it is still full.
_FULL_S = 0.5
_BURST = 100.0
_REFILL_PER_S = 10.0
_REFILL_PER_COMMIT = 0.2


@dataclass(slots=True)
class _Load:
    open: int = 0
    # The coordinator's last refusal, how many were open beside it, and when it lapses.
    refusal: Failure | None = None
    room: int = 0
    full_until_s: float = 0.0


class Admission:
    """Counts one stream's unanswered one-shot requests."""

    def __init__(self) -> None:
        self._open = 0
        self._loads: dict[Route, _Load] = {}

    def enter(self, route: Route, limits: ExchangeResponse, now_s: float) -> Failure | None:
        """Returns the refusal, or else counts the request until `leave`."""
        load = self._loads.get(route)
        if load is not None:
            if load.open >= load.room and now_s < load.full_until_s:
                return load.refusal
            if load.open >= limits.max_open_per_participant > 0:
                return _full(load.open, f'on participant "{route[0]}"', "-per-participant")
        if self._open >= limits.max_open > 0:
            return _full(self._open, "in all", "")
        if load is None:
            load = self._loads[route] = _Load()
        load.open += 1
        self._open += 1
        return None

    def leave(self, route: Route) -> None:
        load = self._loads[route]
        load.open -= 1
        self._open -= 1
        if not load.open:
            del self._loads[route]

    def note_refusal(self, route: Route, refusal: Failure, now_s: float) -> None:
        """For a while, a new request on this route needs an earlier one to have ended."""
        if load := self._loads.get(route):
            load.refusal, load.room, load.full_until_s = refusal, load.open, now_s + _FULL_S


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


@lru_cache(maxsize=256)
def _full(count: int, where: str, option_suffix: str) -> Failure:
    return fail(
        reasons.REASON_OVERLOADED,
        f"This client has {count:,} open transactions {where}, which is the coordinator's limit "
        f"(--max-open{option_suffix}). Nothing was sent.",
    )
