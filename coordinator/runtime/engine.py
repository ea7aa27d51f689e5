"""The coordinator without its servers: one epoch after another, on any log and any links."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from enum import StrEnum, auto
from random import Random, SystemRandom

import structlog

from coordinator.core import ANONYMOUS, Core, Gauges, Principal, Recovered, Settings, Stats, Tokens
from coordinator.log import DecisionLog, LogFull, LogUnusable
from coordinator.log.shared import Deposed, SharedLog
from coordinator.runtime.epoch import Epoch, LogFailed
from coordinator.runtime.standby import POLL_S, Standby
from txcoord.process.backoff import Backoff
from txcoord.v1.coordinator_pb2 import ExchangeRequest, ExchangeResponse
from txcoord.v1.monitor_pb2 import Leadership
from txcoord.v1.participant_pb2 import AttachRequest, AttachResponse
from txcoord.wire import ids
from txcoord.wire.link import Link

_FIRST_REOPEN_S = 0.05
_MAX_REOPEN_S = 2.0


class Role(StrEnum):
    LEADER = auto()
    STANDBY = auto()
    # For the log, which is down or being opened.
    WAITING = auto()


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
        # As last read, so that a monitor is still known while the log is down.
        self.keyring: Tokens | None = None
        self.on_tokens_changed: Callable[[Tokens], None] = lambda _: None
        self.standby = Standby(log, settings.lease_s, clock) if isinstance(log, SharedLog) else None
        self.log = log
        # Why the log last failed, until it opens again.
        self._failure: BaseException | None = None
        self._restored = restored
        self._random = random or SystemRandom()
        self._clock = clock
        self._logger = logger or structlog.get_logger()
        self._stopping = asyncio.Event()
        self._opening: asyncio.Timeout | None = None

    @property
    def is_ready(self) -> bool:
        return self.epoch is not None and not self._stopping.is_set()

    @property
    def is_log_full(self) -> bool:
        return self.stats.disk.is_full or isinstance(self._failure, LogFull)

    @property
    def role(self) -> Role:
        if self.epoch is not None:
            return Role.LEADER
        return Role.STANDBY if self.standby and self.standby.lease else Role.WAITING

    def leadership(self) -> Leadership | None:
        """What an operator is shown of a log that can have standbys."""
        if (standby := self.standby) is None:
            return None
        lease = standby.lease
        return Leadership(
            role=self.role.value,
            name=standby.name,
            leader=lease.holder if lease else standby.name,
            lease_s=lease.duration_s if lease else self.settings.lease_s,
            synchronous=standby.log.is_synchronous,
            takeovers=self.stats.takeovers,
        )

    def gauges(self) -> Gauges:
        if self.epoch is None:
            return Gauges()
        self.epoch.core.advance(self._clock())
        return self.epoch.core.gauges()

    async def start(self) -> None:
        """Opens an epoch and recovers, unless another daemon leads. Raises what the log raises."""
        try:
            await (self._open() if self.standby is None else self._try_to_lead(self.standby))
        except BaseException:
            if self.standby is not None:
                self.standby.lease = None
            await self.log.close()
            raise

    async def _open(self) -> None:
        epoch_id, log_id = ids.new_identity(self._random), ids.new_identity(self._random)
        self._begin(await self.log.open(epoch_id, log_id, restored=self._restored))

    async def _try_to_lead(self, standby: Standby) -> None:
        before = standby.lease
        lease = await standby.look()
        if before is None or before.entries != lease.entries:
            self._use_tokens(Tokens.read(lease.entries))
        began_s = self._clock()
        recovered = await standby.take_over_if_free(lease, self._random, restored=self._restored)
        if recovered is None:
            if before is None or before.epoch_id != lease.epoch_id:
                self._logger.info("standing by", leader=lease.holder)
            return
        self._begin(recovered)
        if lease.epoch_id:
            self.stats.takeovers += 1
            self.stats.takeover_s.observe(self._clock() - began_s)
        if lease.has_moved:
            self.stats.log_promotions += 1
            self._logger.warning(
                "the log's database was promoted or copied",
                epoch=lease.epoch_id,
                history="whole" if recovered.epochs[-2].whole else "missing",
            )

    def _begin(self, recovered: Recovered) -> None:
        self._restored, self._failure = False, None
        core = Core(recovered, self.settings, self.stats, self._random, self._clock())
        self.epoch = Epoch(
            core, self.log, self.settings, self.stats, self._clock, self._logger, self._use_tokens
        )
        self._use_tokens(core.tokens())
        self._logger.info(
            "epoch opened",
            epoch=recovered.epochs[-1].epoch_id,
            log_id=recovered.log_id,
            unconfirmed=len(recovered.unconfirmed),
        )
        self.on_readiness(self.is_ready)

    def _use_tokens(self, keyring: Tokens) -> None:
        self.keyring = keyring
        self.on_tokens_changed(keyring)

    async def run(self) -> None:
        """Serves until `stop`, with a new epoch after each failure of the log (rule 2)."""
        backoff = Backoff(_FIRST_REOPEN_S, _MAX_REOPEN_S if self.standby is None else 0.5)
        failures, complaint = 0, ""
        while self.epoch is not None or not self._stopping.is_set():
            began_s = self._clock()
            error = await self._run_epoch()
            if isinstance(error, LogUnusable):
                raise error
            if error is None or self._clock() - began_s > _MAX_REOPEN_S:
                failures, complaint = 0, ""
            else:
                failures += 1
            if isinstance(error, Deposed):
                self._logger.warning("another daemon has taken over")
            elif error is not None:
                self._failure = error
                self.stats.log_failures += 1
                if complaint != (complaint := repr(error)):
                    self._logger.error("the log failed, and will be opened again", cause=complaint)
            with contextlib.suppress(TimeoutError):
                pause_s = backoff.delay_s(failures) if error else POLL_S
                await asyncio.wait_for(self._stopping.wait(), pause_s)
        await self.log.close()

    async def _run_epoch(self) -> BaseException | None:
        """Returns the log's error, or None after `stop` or if another daemon leads."""
        if self.epoch is None:
            try:
                async with asyncio.timeout(None) as self._opening:
                    await self.start()
            except Exception as error:
                return (
                    None if isinstance(error, TimeoutError) and self._stopping.is_set() else error
                )
            finally:
                self._opening = None
        if self.epoch is None:
            return None
        try:
            if self._stopping.is_set():
                await self.epoch.stop(0)
            await self.epoch.run()
        except LogFailed as failure:
            return failure.__cause__
        finally:
            self.epoch = None
            self.on_readiness(False)
            await self.log.close()
        return None

    async def stop(self, grace_s: float) -> None:
        """Makes `run` return, once open work has finished or the grace period is over."""
        self._stopping.set()
        self.on_readiness(False)
        if self.epoch is not None:
            await self.epoch.stop(grace_s)
        elif self.standby and self._opening and not self._opening.expired():
            # A database may take long to answer.
            self._opening.reschedule(0)

    def serving(self) -> Epoch | None:
        return None if self.epoch is None or self.epoch.ended.is_set() else self.epoch

    def why_not_serving(self, *, is_stranger: bool = False) -> str:
        if self.role is Role.STANDBY and (view := self.leadership()):
            leader = "" if is_stranger else f" at {view.leader}"
            return f"This coordinator is a standby. Ask the leader{leader}, or list every address."
        if isinstance(self._failure, LogFull):
            return str(self._failure)
        # Any other cause may name hosts and files, and the caller may have no token.
        return "The log is not open. The daemon's output says why."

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
