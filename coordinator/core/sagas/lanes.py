"""One queue of sagas for each participant. A saga that waits here has no transaction (rule 20)."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.deciding import Transactions
from coordinator.core.roster import Roster
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.timers import Timers
from coordinator.core.settings import (
    MAX_OPEN_BYTES,
    MAX_STEPS_PER_PARTICIPANT,
    SAGA_LANE_POLL_S,
    Settings,
)
from txcoord.wire.failures import Refused


@dataclass(eq=False, slots=True)
class Lane:
    participant: str
    # In order of arrival, each with its size.
    waiting: OrderedDict[Saga, int] = field(default_factory=OrderedDict)
    waiting_bytes: int = 0
    running: int = 0


class Lanes:
    def __init__(
        self, settings: Settings, timers: Timers, roster: Roster, transactions: Transactions
    ) -> None:
        self._timers = timers
        self._roster = roster
        self._transactions = transactions
        # Steps leave at least half of each limit to ordinary transactions.
        self._max_running = max(1, settings.max_open // 2)
        share = min(settings.max_open_per_participant // 2, self._max_running // 4)
        self._max_running_each = max(1, min(share, MAX_STEPS_PER_PARTICIPANT))
        self._running = 0
        self._lanes: dict[str, Lane] = {}
        self._places: dict[Saga, Lane] = {}
        # Lanes that may be able to move.
        self.stirred: dict[Lane, None] = {}

    def of(self, participant: str) -> Lane:
        lane = self._lanes.get(participant)
        if lane is None:
            lane = self._lanes[participant] = Lane(participant)
        return lane

    def enter(self, saga: Saga, size_bytes: int) -> None:
        lane = self._places[saga] = self.of(saga.step.participant)
        lane.waiting[saga] = size_bytes
        lane.waiting_bytes += size_bytes
        self._stir(lane)

    def leave(self, saga: Saga) -> None:
        if lane := self._places.pop(saga, None):
            lane.waiting_bytes -= lane.waiting.pop(saga)

    def count_running(self, participant: str, change: int) -> None:
        lane = self._lanes[participant]
        lane.running += change
        self._running += change
        if change < 0:
            self._stir(lane)

    def take_ready(self) -> Iterator[Saga]:
        """Sagas whose next transaction can start now. Start each before taking the next."""
        stirred, self.stirred = self.stirred, {}
        for lane in stirred:
            while lane.waiting and lane.running < self._max_running_each and self._is_open(lane):
                saga = next(iter(lane.waiting))
                self.leave(saga)
                yield saga

    def absence(self, participant: str) -> str:
        """Why the participant takes no work, or nothing if it does."""
        member = self._roster.members.get(participant)
        if member is None:
            return f'Participant "{participant}" is not known to the coordinator.'
        return "" if any(not a.leaving for a in member.attachments) else member.absence()

    def _is_open(self, lane: Lane) -> bool:
        """If it is not, the lane is stirred again later."""
        member = self._roster.members.get(lane.participant)
        if member is not None and self.absence(member.name):
            member.parked[lane] = partial(self._stir, lane)
        elif (
            member is not None
            and self._running < self._max_running
            and self._transactions.open_bytes < MAX_OPEN_BYTES // 2
        ):
            try:
                self._transactions.check_room(0, None)
                self._roster.check_room(member)
            except Refused:
                pass
            else:
                return True
        self._timers.set(lane, SAGA_LANE_POLL_S, partial(self._stir, lane))
        return False

    def _stir(self, lane: Lane) -> None:
        self.stirred[lane] = None
