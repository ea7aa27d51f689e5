"""The real coordinator, inside the test's process."""

import asyncio
import contextlib
import logging
import tempfile
from pathlib import Path
from typing import Self

import structlog

from coordinator.core import Settings
from coordinator.log.sqlite import SqliteLog
from coordinator.server.daemon import Daemon
from participant_sdk._base.calls import check_timeout, duration_ms
from participant_sdk._base.errors import AbortReason, TransactionAborted, to_failure
from participant_sdk._context import loop_thread
from participant_sdk.testing import _time
from participant_sdk.testing._faults import Fault, FaultyEngine
from txcoord.process import forking
from txcoord.wire.failures import fail, reasons

# Silent unless the test has set up logging of its own.
_logger = logging.getLogger("participant_sdk.testing.coordinator")
_logger.addHandler(logging.NullHandler())

# For the last commits to be applied. The next log could not decide them.
_GRACE_S = 1.0


class LocalCoordinator:
    """Serves on a free loopback port, with a temporary log, inside `with` or `async with`.

    Timeouts are in seconds.
    """

    def __init__(
        self,
        *,
        transaction_timeout: float = Settings.transaction_timeout_s,
        prepare_timeout: float = Settings.prepare_timeout_s,
    ) -> None:
        check_timeout(transaction_timeout)
        check_timeout(prepare_timeout)
        self._settings = Settings(
            transaction_timeout_s=transaction_timeout,
            prepare_timeout_s=prepare_timeout,
            # Or a busy machine would fail a test's snapshot.
            snapshot_hold_s=transaction_timeout,
        )
        self._faults: list[Fault] = []
        self._daemon: Daemon | None = None
        self._stack = contextlib.AsyncExitStack()

    @property
    def address(self) -> str:
        """The host:port to give to clients and participants."""
        return self._running().address

    def _running(self) -> Daemon:
        if self._daemon is None:
            raise RuntimeError("The coordinator is not running. Use `with` or `async with` on it.")
        return self._daemon

    def abort_next(
        self,
        reason: AbortReason = AbortReason.APPLICATION_ERROR,
        *,
        retryable: bool | None = None,
        times: int = 1,
    ) -> Fault:
        """Aborts the next `times` transactions that ask to commit. Each retry is one of them."""
        if not isinstance(reason, AbortReason) or reason is AbortReason.NEEDS_SEPARATE_PREPARE:
            raise ValueError(f"Give an AbortReason that callers can see, not {reason!r}.")
        cause = to_failure(TransactionAborted(reason, "The test forced this abort.", retryable))
        return self._add(Fault(cause, hides_outcome=False, times=times))

    def doubt_next(self, *, committed: bool, times: int = 1) -> Fault:
        """Makes the next `times` commits raise TransactionInDoubt.

        `committed` is what really happens, and what `Client.outcome` says afterwards.
        """
        cause = fail(reasons.REASON_INTERRUPTED, "The test forced this abort.")
        return self._add(Fault(None if committed else cause, hides_outcome=True, times=times))

    async def skip_time(self, seconds: float) -> None:
        """Moves the clock of sagas and delayed calls on, and runs what falls due on the way.

        Blocking code passes it to `sync.wait`.
        """
        duration_ms(seconds, "The time to skip")
        patience_s = self._settings.transaction_timeout_s
        skipping = _time.skip(self._running().engine, seconds, patience_s)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(skipping, self._loop))

    def _add(self, fault: Fault) -> Fault:
        self._faults.append(fault)
        return fault

    async def __aenter__(self) -> Self:
        if self._daemon is not None:
            raise RuntimeError("The coordinator is already running.")
        forking.note_dial()
        self._loop = asyncio.get_running_loop()
        logger = structlog.wrap_logger(
            _logger,
            processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
            wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG),
        )
        async with contextlib.AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="txcoord-"))
            engine = FaultyEngine(SqliteLog(Path(folder)), self._settings, logger=logger)
            engine.faults = self._faults
            daemon = Daemon(engine, "127.0.0.1:0", None, grace_s=_GRACE_S)
            self._daemon = await stack.enter_async_context(daemon)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._daemon = None
        await self._stack.aclose()

    def __enter__(self) -> Self:
        """Serves from the SDK's background thread, so it suits blocking and async tests alike."""
        return loop_thread.run(self.__aenter__(), loop_thread.background_loop())

    def __exit__(self, *_: object) -> None:
        loop_thread.run(self.__aexit__(), loop_thread.background_loop())
