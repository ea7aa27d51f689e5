"""Threads that make an event loop's blocking calls, at a fraction of an executor's cost."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from participant_sdk._base.threads import run_on

T = TypeVar("T")
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class Workers:
    """Each call starts at once. A connection makes one at a time, which bounds the threads."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # None ends a thread.
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._idle = 0
        self._is_closed = False

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        if self._idle:
            self._idle -= 1
        else:
            threading.Thread(target=self._work, name="txcoord-sql", daemon=True).start()
        self._jobs.put((function, answer := self._loop.create_future()))
        return answer

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self._idle):
            self._jobs.put(None)
        self._idle = 0

    def _work(self) -> None:
        while self._do(self._jobs.get()):
            pass

    def _do(self, job: _Job | None) -> bool:
        if job is None:
            return False
        function, answer = job
        try:
            run_on(self._loop, self._finish, answer, function(), None)
        except Exception as error:
            run_on(self._loop, self._finish, answer, None, error)
        return not self._loop.is_closed()

    def _finish(self, answer: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self._idle += 1
        if self._is_closed:
            self.close()
        if answer.done():
            return
        if error is None:
            answer.set_result(result)
        else:
            answer.set_exception(error)
