"""The coordinator without its servers: one epoch after another, on any log and any links."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from random import Random, SystemRandom

import structlog

from coordinator.core.access import ANONYMOUS, Principal
from coordinator.core.core import Core
from coordinator.core.keyring import Keyring
from coordinator.core.settings import Settings
from coordinator.core.stats import Gauges, Stats
from coordinator.epoch import Epoch, LogFailed
from coordinator.log import DecisionLog, LogUnusable
from txcoord import ids
from txcoord.link import Link
from txcoord.v1.coordinator_pb2 import ExchangeRequest, ExchangeResponse
from txcoord.v1.participant_pb2 import AttachRequest, AttachResponse

_FIRST_REOPEN_S = 0.05
_MAX_REOPEN_S = 2.0


class Engine:
    def __init__(
        self,
        log: DecisionLog,
        settings: Settings,
        *,
        restored: bool = False,
        random: Random | None = None,
        clock: Callable[[], float] = time.monotonic,
        logger: structlog.typing.FilteringBoundLogger | None = None,
    ) -> None:
        self.settings = settings
        self.stats = Stats()
        # None between epochs.
        self.epoch: Epoch | None = None
        self.on_readiness: Callable[[bool], None] = lambda _: None
        # That of the latest epoch, so that a monitor is still known while the log is down.
        self.keyring: Keyring | None = None
        self.on_tokens_changed: Callable[[Keyring], None] = lambda _: None
        self._log = log
        self._restored = restored
        self._random = random or SystemRandom()
        self._clock = clock
        self._logger = logger or structlog.get_logger()
        self._stopping = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self.epoch is not None and not self._stopping.is_set()

    @property
    def log(self) -> DecisionLog:
        return self._log

    def gauges(self) -> Gauges:
        if self.epoch is None:
            return Gauges()
        self.epoch.core.advance(self._clock())
        return self.epoch.core.operator.gauges()

    async def start(self) -> None:
        """Opens an epoch and recovers. Raises what the log raises."""
        try:
            recovered = await self._log.open(
                ids.new_identity(self._random),
                ids.new_identity(self._random),
                restored=self._restored,
            )
        except BaseException:
            await self._log.close()
            raise
        self._restored = False
        core = Core(recovered, self.settings, self.stats, self._random, self._clock())
        self.epoch = Epoch(core, self._log, self.settings, self.stats, self._clock, self._logger)
        self.keyring = keyring = core.keyring
        keyring.on_change = lambda: self.on_tokens_changed(keyring)
        keyring.on_change()
        self._logger.info(
            "epoch opened",
            epoch=core.history.epoch.epoch_id,
            log_id=recovered.log_id,
            unconfirmed=len(recovered.unconfirmed),
        )
        self.on_readiness(self.is_ready)

    async def run(self) -> None:
        """Serves until `stop`, with a new epoch after each failure of the log (rule 2)."""
        delay_s = _FIRST_REOPEN_S
        while self.epoch is not None or not self._stopping.is_set():
            began_s = self._clock()
            error = await self._run_epoch()
            if error is None:
                return
            if isinstance(error, LogUnusable):
                raise error
            self.stats.log_failures += 1
            self._logger.error("the log failed, and will be opened again", cause=repr(error))
            healthy = self._clock() - began_s > _MAX_REOPEN_S
            delay_s = _FIRST_REOPEN_S if healthy else min(delay_s * 2, _MAX_REOPEN_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay_s)

    async def _run_epoch(self) -> BaseException | None:
        """Returns the log's error, or None after `stop`."""
        if self.epoch is None:
            try:
                await self.start()
            except Exception as error:
                return error
        try:
            if self.epoch is not None:
                if self._stopping.is_set():
                    await self.epoch.stop(0)
                await self.epoch.run()
        except LogFailed as failure:
            return failure.__cause__
        finally:
            self.epoch = None
            self.on_readiness(False)
            await self._log.close()
        return None

    async def stop(self, grace_s: float) -> None:
        """Makes `run` return, once open work has finished or the grace period is over."""
        self._stopping.set()
        self.on_readiness(False)
        if self.epoch is not None:
            await self.epoch.stop(grace_s)

    def serving(self) -> Epoch | None:
        return None if self.epoch is None or self.epoch.ended.is_set() else self.epoch

    async def serve_client(
        self, link: Link[ExchangeResponse, ExchangeRequest], who: Principal = ANONYMOUS
    ) -> None:
        epoch = self.serving()
        await (link.close() if epoch is None else epoch.serve_client(link, who))

    async def serve_participant(
        self, link: Link[AttachResponse, AttachRequest], who: Principal = ANONYMOUS
    ) -> None:
        epoch = self.serving()
        await (link.close() if epoch is None else epoch.serve_participant(link, who))
