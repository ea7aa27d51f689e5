"""What the log and the stores have in common: slow, failing, fenced I/O that outlives processes."""

import copy
from enum import Enum

from tests.simulation.loop import halt_if_killed


class Fate(Enum):
    """What happens to an operation that reports an error."""

    LOST = "write fails"
    LANDS = "write reports an error but landed"
    LANDS_LATE = "write reports an error and lands late"


class Disk:
    """`data` is exactly what is durable. A write in flight is the unsynced state."""

    def __init__(self, world, name, data):
        self.world = world
        self.name = name
        self.data = data
        self.latency_s = world.spread(0.0002, 0.006)
        # Stands for the newest `open`. The writes of all earlier ones are fenced.
        self.owner = None
        self.owning_process = None
        self.next_write = None
        self.fails_next_read = False
        self.slow_until_s = 0.0
        self.slowness_s = 0.0
        self._unsynced = {}

    def __str__(self):
        return self.name

    def heal(self):
        self.next_write, self.fails_next_read, self.slow_until_s = None, False, 0.0

    def copy(self):
        return copy.deepcopy(self.data)

    def replace(self, data):
        """Swaps the volume. No process may be using it."""
        self.data, self.owner, self.owning_process = data, None, None
        self._unsynced.clear()

    def take_over(self, process):
        """A late write lands before this or never."""
        for land in list(self._unsynced):
            if self.world.chance(0.5):
                land()
        self.owner, self.owning_process = object(), process
        return self.owner

    def on_kill(self, process):
        for land, writer in list(self._unsynced.items()):
            if writer is process and self.world.chance(0.6):
                del self._unsynced[land]
                self.world.count("fault: kill lost an unsynced write")
                self.world.note(self, "loses an unsynced write")

    def _delay_s(self):
        delay_s = self.latency_s * (0.2 + self.world.random.random())
        if self.world.now_s < self.slow_until_s:
            self.world.count("fault: slow disk")
            delay_s += self.slowness_s * self.world.random.random()
        return delay_s

    async def read(self, process, step, action):
        """Runs `action` at some instant before it returns."""
        self.world.step(step, process)
        await halt_if_killed(process)
        future = process.create_future()
        if self.fails_next_read:
            self.fails_next_read = False
            self.world.count("fault: read fails")
            self.world.note(self, "fails a read")
            action = _io_error
        self.world.after(self._delay_s() / 4, lambda: self._answer(future, _attempt(action)))
        return await future

    async def write(self, process, step, action):
        """Runs `action` when the write becomes durable, if it ever does."""
        world, future = self.world, process.create_future()

        def land():
            if self._unsynced.pop(land, None) is not None:
                outcome = _attempt(action)
                world.step(f"{step} landed", process)
                if fate is not Fate.LANDS_LATE:
                    self._answer(future, outcome if fate is None else _attempt(_io_error))

        fate = None
        self._unsynced[land] = process
        world.step(f"{step} began", process)
        fate, self.next_write = self.next_write, None
        delay_s = self._delay_s()
        if fate is not None:
            world.count(f"fault: {fate.value}")
            world.note(self, "{}", fate.value)
            if fate is not Fate.LANDS:
                world.after(delay_s, self._answer, future, _attempt(_io_error))
                delay_s += world.spread(0.002, 0.3)
            if fate is Fate.LOST:
                self._unsynced.pop(land, None)
        world.after(delay_s, land)
        return await future

    def _answer(self, future, outcome):
        self.world.after(self._delay_s() / 4, _settle, future, *outcome)


class Fenced(Exception):
    """Raised by an action whose `open` is no longer the newest."""


def _io_error():
    raise OSError("simulated I/O error")


def _attempt(action):
    try:
        return action(), None
    except (OSError, Fenced) as error:
        return None, error


def _settle(future, result, error):
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
        # Its task may be cancelled before it looks.
        future.exception()
