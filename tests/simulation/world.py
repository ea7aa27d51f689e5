"""What every part of one run shares: time, chance, the trace, counters and events."""

import math
import traceback
from collections import Counter, defaultdict
from random import Random

from participant_sdk._client import standing
from tests.simulation.loop import Scheduler
from tests.simulation.trace import Trace

NO_CRASH = "no stray exception"


class World:
    def __init__(self, seed):
        # Processes that an earlier run killed never took their leave.
        standing.forget_all()
        self.seed = seed
        self.random = Random(seed)
        self.scheduler = Scheduler(self.spread(5e-6, 300e-6))
        self.scheduler.on_error = self._on_error
        self.after = self.scheduler.after
        self.trace = Trace(self.scheduler)
        self.note = self.trace.note
        self.counts = Counter()
        # (check, explanation) of the first violation, which ends the run.
        self.violation = None
        self.wall_offset_s = 1.8e9
        # Every protocol step that was taken so far, and what is to happen when one next is.
        self.steps = {}
        self.traps = {}
        self._listeners = defaultdict(list)

    @property
    def now_s(self):
        return self.scheduler.now_s

    def wall_time(self):
        return self.wall_offset_s + self.scheduler.now_s

    # Chance

    def chance(self, probability):
        return self.random.random() < probability

    def spread(self, low, high):
        """A number whose order of magnitude is uniform."""
        return low * math.exp(self.random.random() * math.log(high / low))

    def new_random(self):
        return Random(self.random.getrandbits(64))

    # Events

    def on(self, event, listener):
        self._listeners[event].append(listener)

    def emit(self, event, *args):
        for listener in self._listeners[event]:
            listener(*args)

    def step(self, name, process):
        """Marks a point of the protocol at which a fault may strike."""
        self.steps[name] = None
        if name in self.traps:
            self.traps.pop(name)(process, name)

    # Results

    def count(self, name):
        self.counts[name] += 1

    def fail(self, check, explanation):
        """Does not raise, since the product would catch that."""
        if not self.scheduler.is_stopped:
            self.violation = (check, explanation)
            self.note("VIOLATION", "{}: {}", check, explanation)
            self.scheduler.is_stopped = True

    def _on_error(self, process, message, error):
        details = "".join(traceback.format_exception(error)) if error else ""
        self.fail(NO_CRASH, f"{process}: {message}\n{details}")
