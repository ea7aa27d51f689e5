"""One queue of steps for each participant. A step that waits here has no transaction (rule 20)."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from coordinator.core.base.settings import (
    MAX_STEPS_PER_FAST_PARTICIPANT,
    MAX_STEPS_PER_PARTICIPANT,
    SAGA_LANE_POLL_S,
    STEP_PACE_WINDOW_S,
)
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import Step
from coordinator.core.sagas.timers import Timers
from coordinator.core.transactions.deciding import Transactions
from txcoord.wire.failures import Refused


@dataclass(eq=False, slots=True)
class Lane:
    participant: str
    # In order of arrival: a saga's id and the index of its step, with the size of the saga.
    waiting: OrderedDict[tuple[str, int], int] = field(default_factory=OrderedDict)
    waiting_bytes: int = 0
    running: int = 0
    # Sagas that are tried again as soon as a process attaches, since it may bring other code.
    parked: dict[Saga, None] = field(default_factory=dict)
    # About how many steps ended in the window before `paced_s`.
    ended: float = 0.0
    paced_s: float = -math.inf

    def pace(self, now_s: float) -> float:
        self.ended *= math.exp((self.paced_s - now_s) / STEP_PACE_WINDOW_S)
        self.paced_s = now_s
        return self.ended


class Lanes:
    def __init__(self, transactions: Transactions, timers: Timers) -> None:
        settings = transactions.settings
        self._timers = timers
        self._participants = transactions.participants
        self._transactions = transactions
        # Steps leave at least half of each limit to ordinary transactions.
        self._max_running = max(1, settings.max_open // 2)
        share = max(1, min(settings.max_open_per_participant // 2, self._max_running // 4))
        self._max_running_each = min(share, MAX_STEPS_PER_PARTICIPANT)
        self._max_running_fast = min(share, MAX_STEPS_PER_FAST_PARTICIPANT)
        self.running = 0
        self.by_participant: dict[str, Lane] = {}
        self._places: dict[str, dict[int, Lane]] = {}
        self._unparked: list[Saga] = []
        # Lanes that may be able to move.
        self.to_recheck: dict[Lane, None] = {}

    def of(self, participant: str) -> Lane:
        lane = self.by_participant.get(participant)
        if lane is None:
            lane = self.by_participant[participant] = Lane(participant)
        return lane

    def enter(self, saga: Saga, step: Step, size_bytes: int) -> None:
        lane = self._place(saga, step)
        lane.waiting[saga.id, step.index] = size_bytes
        lane.waiting_bytes += size_bytes
        self._recheck(lane)

    def park(self, saga: Saga, step: Step) -> None:
        if participant := self._participants.records.get(step.participant):
            lane = self._place(saga, step)
            lane.parked[saga] = None
            participant.parked[lane] = partial(self._on_attach, lane)

    def _place(self, saga: Saga, step: Step) -> Lane:
        lane = self._places.setdefault(saga.id, {})[step.index] = self.of(step.participant)
        return lane

    def has(self, saga: Saga) -> bool:
        return saga.id in self._places

    def has_backlog(self, participant: str) -> bool:
        lane = self.by_participant.get(participant)
        return lane is not None and len(lane.waiting) > self._max_running_each

    def leave(self, saga: Saga) -> None:
        for index, lane in self._places.pop(saga.id, {}).items():
            lane.parked.pop(saga, None)
            lane.waiting_bytes -= lane.waiting.pop((saga.id, index), 0)
            self._unpark_if_empty(lane)

    def _unpark_if_empty(self, lane: Lane) -> None:
        """A parked lane counts against its participant's limit."""
        if not (lane.parked or lane.waiting):
            self._participants.records[lane.participant].parked.pop(lane, None)

    def take_unparked(self) -> list[Saga]:
        unparked, self._unparked = self._unparked, []
        return unparked

    def count_running(self, participant: str, change: int) -> None:
        lane = self.by_participant[participant]
        lane.running += change
        self.running += change
        if change < 0:
            lane.ended -= change
            self._recheck(lane)

    def take_ready(self) -> Iterator[tuple[str, int]]:
        """Steps that can start now, by saga id and index. Start each before taking the next."""
        to_recheck, self.to_recheck = self.to_recheck, {}
        for lane in to_recheck:
            # Larger batches work off a backlog sooner, but at a slow participant they time out.
            pace = lane.pace(self._transactions.clock.now_s)
            room = max(self._max_running_each, min(int(pace), self._max_running_fast))
            while lane.waiting and lane.running < room and self._is_open(lane):
                (saga_id, index), size_bytes = lane.waiting.popitem(last=False)
                lane.waiting_bytes -= size_bytes
                del self._places[saga_id][index]
                if not self._places[saga_id]:
                    del self._places[saga_id]
                self._unpark_if_empty(lane)
                yield saga_id, index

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
            participant.parked[lane] = partial(self._on_attach, lane)
        elif (
            participant is not None
            and self.running < self._max_running
            and self._leaves_bytes(participant.name)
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

    def _leaves_bytes(self, name: str) -> bool:
        """Steps can wait, so they leave room for the callers who cannot."""
        transactions, limits = self._transactions, self._transactions.settings.bytes
        return (
            transactions.open_bytes < limits.open * 3 // 4
            and transactions.shares.used_bytes[name] < limits.per_participant // 2
            and transactions.stats.disk.takes_steps
        )

    def _on_attach(self, lane: Lane) -> None:
        self._unparked += lane.parked
        self._recheck(lane)

    def _recheck(self, lane: Lane) -> None:
        self.to_recheck[lane] = None
