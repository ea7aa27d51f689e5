"""`Participant.start`: runs a participant in each process that turns out to serve.

Neither gRPC, connections nor threads survive a fork, and a reloader's parent keeps old code. So
nothing is opened until the process is seen to serve, or first uses txcoord.
"""

import asyncio
import contextvars
import os
import threading
import time
from contextlib import AbstractAsyncContextManager

from participant_sdk._base.logs import logger
from participant_sdk._client import standing
from participant_sdk._context import loop_thread
from txcoord.process import exiting, forking, roles
from txcoord.process.backoff import Backoff
from txcoord.process.roles import Role

_LOOK_S = 0.05
# How long a process of unknown role gets, after its imports, to fork or to become a reloader.
_SETTLE_S = 0.5
# A program may also do all its work inside an import.
_IMPORT_LIMIT_S = 10.0
# One that has run for this long will not turn out to be a supervisor.
_WATCH_S = 60.0
_PAUSE = Backoff(0.1, 2.0)

_starters: dict["Starter", None] = {}


class Starter:
    def __init__(self, name: str, running: AbstractAsyncContextManager[object]) -> None:
        self._name = name
        self._running = running
        self._begin()

    def _begin(self) -> None:
        """Anew in each process."""
        self.is_running = False
        self._is_used = False
        self._has_forked = False
        self._complaint = ""
        self._stopped = threading.Event()
        # These belong to the background loop.
        self._turn = asyncio.Lock()
        self._opening: asyncio.Task[Exception | None] | None = None
        _starters[self] = exiting.callbacks[self.stop] = standing.dormant[self.use] = None
        threading.Thread(target=self._watch, name="txcoord-start", daemon=True).start()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    async def use(self) -> Exception | None:
        """Starts it now, from any loop. Returns why it could not start."""
        self._is_used = True
        return await loop_thread.on_loop(self._open(), loop_thread.background_loop())

    def stop(self) -> None:
        self._stopped.set()
        _starters.pop(self, None)
        exiting.callbacks.pop(self.stop, None)
        if self._opening is not None and not forking.is_tainted():
            loop_thread.run(self._close(), loop_thread.background_loop())
        standing.dormant.pop(self.use, None)

    def _watch(self) -> None:
        began_s = imported_s = time.monotonic()
        tries = 0
        while not self._stopped.wait(_PAUSE.delay_s(tries) if tries else _LOOK_S):
            now_s, role = time.monotonic(), roles.current()
            if self.is_running:
                if self._is_used or role is Role.SERVES or now_s - began_s > _WATCH_S:
                    return
                if role is Role.ONLY_LOADS:
                    loop_thread.run(self._close(), loop_thread.background_loop())
            elif roles.is_importing() and now_s - began_s < _IMPORT_LIMIT_S:
                imported_s = now_s
            elif self._is_used or self._serves(role, now_s - imported_s):
                error = loop_thread.run(self._open(), loop_thread.background_loop())
                tries = 0 if error is None else tries + 1
            elif now_s - began_s > _WATCH_S:
                tries += 1
            elif role is Role.ONLY_LOADS:
                imported_s = now_s

    def _serves(self, role: Role, idle_s: float) -> bool:
        if role is Role.UNKNOWN:
            return idle_s >= _SETTLE_S and not self._has_forked
        return role is Role.SERVES

    async def _open(self) -> Exception | None:
        """All who ask meanwhile share one attempt."""
        if self._opening is None or self._opening.done():
            # The participant's tasks must not inherit a caller's transaction.
            self._opening = asyncio.create_task(self._attempt(), context=contextvars.Context())
        return await asyncio.shield(self._opening)

    async def _attempt(self) -> Exception | None:
        async with self._turn:
            try:
                if not (self.is_running or self.is_stopped):
                    await self._running.__aenter__()
                    self.is_running = True
            except Exception as error:
                if self._complaint != (complaint := str(error)):
                    self._complaint = complaint
                    logger.error('"%s" cannot start, and keeps trying: %s', self._name, complaint)
                return error
            finally:
                standing.dormant.pop(self.use, None)
        return None

    async def _close(self) -> None:
        async with self._turn:
            if self.is_running and (self.is_stopped or not self._is_used):
                self.is_running = False
                standing.dormant[self.use] = None
                try:
                    await self._running.__aexit__(None, None, None)
                except Exception as error:
                    # The runner has logged what stopped it.
                    logger.debug('"%s" had stopped: %r', self._name, error)


def _in_parent() -> None:
    for starter in _starters:
        starter._has_forked = starter._opening is None


def _in_child() -> None:
    for starter in list(_starters):
        # What has run in the parent is the parent's.
        if not (starter.is_running or forking.is_tainted()):
            starter._begin()


os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
