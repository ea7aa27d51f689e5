"""One queue of sagas for each participant. A saga that waits here has no transaction (rule 20)."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.settings import (
    MAX_OPEN_BYTES,
    MAX_STEPS_PER_PARTICIPANT,
    SAGA_LANE_POLL_S,
)
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.timers import Timers
from coordinator.core.transactions.deciding import Transactions
from txcoord.wire.failures import Refused


@dataclass(eq=False, slots=True)
class Lane:
    participant: str
    # In order of arrival, each with its size.
    waiting: OrderedDict[Saga, int] = field(default_factory=OrderedDict)
    waiting_bytes: int = 0
    running: int = 0


class Lanes:
    def __init__(self, transactions: Transactions, timers: Timers) -> None:
        settings = transactions.settings
        self._timers = timers
        self._participants = transactions.participants
        self._transactions = transactions
        # Steps leave at least half of each limit to ordinary transactions.
        self._max_running = max(1, settings.max_open // 2)
        share = min(settings.max_open_per_participant // 2, self._max_running // 4)
        self._max_running_each = max(1, min(share, MAX_STEPS_PER_PARTICIPANT))
        self.running = 0
        self.by_participant: dict[str, Lane] = {}
        self._places: dict[Saga, Lane] = {}
        # Lanes that may be able to move.
        self.to_recheck: dict[Lane, None] = {}

    def of(self, participant: str) -> Lane:
        lane = self.by_participant.get(participant)
        if lane is None:
            lane = self.by_participant[participant] = Lane(participant)
        return lane

    def enter(self, saga: Saga, size_bytes: int) -> None:
        lane = self._places[saga] = self.of(saga.step.participant)
        lane.waiting[saga] = size_bytes
        lane.waiting_bytes += size_bytes
        self._recheck(lane)

    def leave(self, saga: Saga) -> None:
        if lane := self._places.pop(saga, None):
            lane.waiting_bytes -= lane.waiting.pop(saga)

    def count_running(self, participant: str, change: int) -> None:
        lane = self.by_participant[participant]
        lane.running += change
        self.running += change
        if change < 0:
            self._recheck(lane)

    def take_ready(self) -> Iterator[Saga]:
        """Sagas whose next transaction can start now. Start each before taking the next."""
        to_recheck, self.to_recheck = self.to_recheck, {}
        for lane in to_recheck:
            while lane.waiting and lane.running < self._max_running_each and self._is_open(lane):
                saga = next(iter(lane.waiting))
                self.leave(saga)
                yield saga

    def absence(self, participant: str) -> str:
        """Why the participant takes no work, or nothing if it does."""
        record = self._participants.records.get(participant)
        if record is None:
            return f'Participant "{participant}" is not known to the coordinator.'
        return "" if any(not a.leaving for a in record.attachments) else record.absence()

    def _is_open(self, lane: Lane) -> bool:
        """If it is not, the lane is rechecked later."""
        participant = self._participants.records.get(lane.participant)
        if participant is not None and self.absence(participant.name):
            participant.parked[lane] = partial(self._recheck, lane)
        elif (
            participant is not None
            and self.running < self._max_running
            and self._transactions.open_bytes < MAX_OPEN_BYTES // 2
        ):
            try:
                self._transactions.check_room(0, None)
                self._participants.check_room(participant)
            except Refused:
                pass
            else:
                return True
        self._timers.set(lane, SAGA_LANE_POLL_S, partial(self._recheck, lane))
        return False

    def _recheck(self, lane: Lane) -> None:
        self.to_recheck[lane] = None
