"""Virtual time, and processes that each have an event loop of their own on it."""

import asyncio
import contextlib
import warnings
from collections import deque
from contextvars import Context, copy_context
from heapq import heappop, heappush
from itertools import count


class Scheduler:
    """The one queue of everything that will happen. Ties go in the order of asking."""

    def __init__(self, turn_s=20e-6):
        self.now_s = 0.0
        # What one iteration of an event loop costs, so that I/O can arrive between two.
        self.turn_s = turn_s
        self.turns = 0
        self.processes = []
        self.is_stopped = False
        self.on_error = _raise
        self._queue = []
        self._order = count()

    def at(self, time_s, action, *args):
        """`action` runs outside any process."""
        heappush(self._queue, (time_s, next(self._order), action, args))

    def after(self, delay_s, action, *args):
        heappush(self._queue, (self.now_s + delay_s, next(self._order), action, args))

    def run(self, until_s, max_turns=2_000_000):
        """Returns whether it was stopped before it ran out of time, turns or events."""
        queue = self._queue
        while queue and not self.is_stopped and self.now_s < until_s and self.turns < max_turns:
            time_s, _, action, args = heappop(queue)
            if time_s > self.now_s:
                self.now_s = time_s
            action(*args)
        return self.is_stopped

    def dispose(self):
        """Unwinds every coroutine, now that nothing it does can matter."""
        self.is_stopped = True
        for process in self.processes:
            process.is_alive = False
        for process in self.processes:
            Context().run(process._unwind)
        self._queue.clear()
        # A callback may hold a coroutine that its process had no time to start.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for process in self.processes:
                process._ready.clear()


def _raise(process, message, error):
    raise AssertionError(f"{process}: {message}") from error


class _Callback:
    __slots__ = ("args", "context", "function", "time_s", "timers")

    def __init__(self, function, args, context):
        self.function = function
        self.args = args
        self.context = copy_context() if context is None else context
        self.timers = None

    def cancel(self):
        self.function = self.args = None
        if self.timers is not None:
            self.timers.pop(self, None)

    def cancelled(self):
        return self.function is None

    def when(self):
        return self.time_s


class _Task(asyncio.Task):
    """Hashed by number: asyncio walks sets of tasks, and addresses differ from run to run."""

    def __init__(self, number, coroutine, **options):
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._number


class Process(asyncio.AbstractEventLoop):
    """A frozen process runs nothing until it thaws, and a killed one never again."""

    def __init__(self, scheduler, name, origin_s=0.0):
        self.name = name
        self.is_alive = True
        self.is_frozen = False
        # The node that started it, and whatever its main coroutine wants checks to find.
        self.node = None
        self.engine = None
        self.participant = None
        self.terminated = None
        # Called outside the process's own code, when it has died or frozen.
        self.on_death = []
        self.on_freeze = []
        # Held even after a kill, so that the garbage collector runs no `finally` block.
        self.tasks = {}
        self.timers = {}
        self._scheduler = scheduler
        self._origin_s = origin_s
        self._ready = deque()
        self._is_queued = False
        self._task_numbers = count()
        self._fuse = None
        scheduler.processes.append(self)

    def __repr__(self):
        return self.name

    def spawn(self, coroutine):
        """Starts a task from outside, with none of the starter's context."""
        return self.create_task(coroutine, context=Context())

    def kill(self):
        if self.is_alive:
            self.is_alive = False
            for action in self.on_death:
                action()

    def freeze(self):
        self.is_frozen = True
        for action in self.on_freeze:
            action()

    def thaw(self):
        self.is_frozen = False
        self._wake()

    def after_callbacks(self, callbacks, action):
        """Interrupts the process between any two of its callbacks."""
        self._fuse = [callbacks, action]

    def _wake(self):
        if not self._is_queued:
            self._is_queued = True
            self._scheduler.after(self._scheduler.turn_s, self._turn)

    def _turn(self):
        ready = self._ready
        self._scheduler.turns += 1
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(ready)):
                if self.is_frozen or not self.is_alive:
                    break
                callback = ready.popleft()
                if callback.function is None:
                    continue
                try:
                    callback.context.run(callback.function, *callback.args)
                except Exception as error:
                    self._scheduler.on_error(self, "a callback raised", error)
                if (fuse := self._fuse) is not None:
                    fuse[0] -= 1
                    if fuse[0] <= 0:
                        self._fuse = None
                        fuse[1]()
        finally:
            asyncio._set_running_loop(None)
        self._is_queued = False
        if ready and self.is_alive and not self.is_frozen:
            self._wake()

    def _fire(self, timer):
        if timer.function is not None:
            del self.timers[timer]
            self._ready.append(timer)
            self._wake()

    def _unwind(self):
        asyncio._set_running_loop(self)
        try:
            while self.tasks:
                task, _ = self.tasks.popitem()
                task._log_destroy_pending = False
                # Once for each `finally` block that awaits.
                for _ in range(20):
                    with contextlib.suppress(Exception, asyncio.CancelledError):
                        task.get_coro().close()
                        break
        finally:
            asyncio._set_running_loop(None)

    # What asyncio asks of a loop

    def time(self):
        return self._origin_s + self._scheduler.now_s

    def call_soon(self, function, *args, context=None):
        callback = _Callback(function, args, context)
        self._ready.append(callback)
        if not self._is_queued:
            self._wake()
        return callback

    call_soon_threadsafe = call_soon

    def call_later(self, delay, function, *args, context=None):
        return self.call_at(self.time() + delay, function, *args, context=context)

    def call_at(self, when, function, *args, context=None):
        timer = _Callback(function, args, context)
        timer.time_s, timer.timers = when, self.timers
        self.timers[timer] = None
        self._scheduler.at(when - self._origin_s, self._fire, timer)
        return timer

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = _Task(next(self._task_numbers), coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def call_exception_handler(self, context):
        if self.is_alive:
            self._scheduler.on_error(self, context["message"], context.get("exception"))

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False


async def halt_if_killed(process):
    """A fault at a step may kill the very process that takes it, which must then go no further."""
    if isinstance(process, Process) and not process.is_alive:
        await process.create_future()
