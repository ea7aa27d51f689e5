"""Runs one core: feeds it streams, the log and the time, and carries out its effects."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, ParamSpec

import structlog

from coordinator.core import (
    ANONYMOUS,
    MAX_UNSENT_BYTES,
    PRUNE_BATCH,
    PRUNE_INTERVAL_S,
    RENEWALS_PER_LEASE,
    SHRINK_INTERVAL_S,
    SLOW_READER_BYTES,
    Command,
    Core,
    Findings,
    Lookups,
    Output,
    Principal,
    Settings,
    Stats,
    Tokens,
)
from coordinator.log import DecisionLog
from coordinator.log.shared import SharedLog
from txcoord.v1.coordinator_pb2 import (
    ExchangeRequest,
    ExchangeResponse,
    Reply,
    Request,
)
from txcoord.v1.participant_pb2 import AttachRequest, AttachResponse, ToParticipant
from txcoord.wire.failures import fail, reasons
from txcoord.wire.link import Link, Stream

P = ParamSpec("P")

_UNARY_PEER = 0
# A client's requests are taken this many at a time, and not while as many await the log. So a huge
# batch cannot stall the loop, nor have thousands of stored results read and queued at once.
_SLICE = 256
# When it stops, clients get this long to tell of transactions that they have begun.
_UNTOLD_WAIT_S = 0.05


class EpochEnded(Exception):
    """The epoch ended before the request was answered, so its result is in doubt."""


class LogFailed(Exception):
    """A log operation failed, with a result that only the next epoch can learn."""


class Epoch:
    def __init__(
        self,
        core: Core,
        log: DecisionLog,
        settings: Settings,
        stats: Stats,
        clock: Callable[[], float],
        logger: structlog.typing.FilteringBoundLogger,
        use_tokens: Callable[[Tokens], None],
    ) -> None:
        self.core = core
        self._use_tokens = use_tokens
        self._is_shared = isinstance(log, SharedLog)
        self._log = log
        self._settings = settings
        self._stats = stats
        self._clock = clock
        self._logger = logger
        self._loop = asyncio.get_running_loop()
        self._numbers = count(1)
        self._clients: dict[int, Stream[Reply, ExchangeResponse, ExchangeRequest]] = {}
        self._participants: dict[int, Stream[ToParticipant, AttachResponse, AttachRequest]] = {}
        # Unary requests and commands, by number.
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._log_work = asyncio.Event()
        self._log_moved = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = math.inf
        self._prune_timer: asyncio.TimerHandle | None = None
        self._renewal_timer: asyncio.TimerHandle | None = None
        self._prune_is_due = True
        self._stopping = False
        self._crash: Exception | None = None
        self.ended = asyncio.Event()

    def step(self, event: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Gives the core one event. An error in the core ends the epoch, and then the process."""
        if self.ended.is_set():
            return
        try:
            self.core.advance(self._clock())
            event(*args, **kwargs)
            self._carry_out(self.core.take_output())
        except Exception as error:
            self._crash = error
            self._end()

    def _carry_out(self, output: Output) -> None:
        if output.tokens_changed:
            self._use_tokens(self.core.tokens())
        # Streams write in this order. A caller waits for its reply, and nobody for a decision.
        for peer, replies in output.replies.items():
            if stream := self._clients.get(peer):
                stream.put_all(replies)
            elif peer == _UNARY_PEER:
                output.answers.update((reply.number, reply) for reply in replies)
        for peer, messages in output.messages.items():
            if attachment := self._participants.get(peer):
                attachment.put_all(messages)
        for number, answer in output.answers.items():
            if (future := self._awaited.get(number)) and not future.done():
                future.set_result(answer)
        for peer in output.hangups:
            if attachment := self._participants.pop(peer, None):
                attachment.finish()
        for level, event, fields in output.notices:
            getattr(self._logger, level)(event, **fields)
        if output.needs_log:
            self._log_work.set()
        if output.wake_s < self._timer_s:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_s = output.wake_s
            self._timer = self._loop.call_later(self._timer_s - self._clock(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer_s = math.inf
        self.step(self.core.tick)

    # Peers

    async def ask(self, request: Request, who: Principal = ANONYMOUS) -> Reply:
        """One unary request. Cancelling this does not reach the core."""
        request.number = number = next(self._numbers)
        reply: Reply = await self._answer(number, self.core.on_request, _UNARY_PEER, request, who)
        return reply

    async def command(self, command: Command) -> Any:
        """An operator's request. A refusal is returned as its Failure."""
        number = next(self._numbers)
        return await self._answer(number, self.core.on_command, number, command)

    async def _answer(self, number: int, event: Callable[..., None], *arguments: object) -> Any:
        future = self._awaited[number] = self._loop.create_future()
        try:
            self.step(event, *arguments)
            if self.ended.is_set() and not future.done():
                raise EpochEnded
            return await future
        finally:
            del self._awaited[number]

    async def _wait_for_log(self, is_blocked: Callable[[], bool]) -> None:
        while is_blocked() and not self.ended.is_set():
            self._log_moved.clear()
            await self._log_moved.wait()

    async def serve_client(
        self, link: Link[ExchangeResponse, ExchangeRequest], who: Principal = ANONYMOUS
    ) -> None:
        peer = next(self._numbers)
        stream = self._clients[peer] = Stream(link, self._wrap_replies, on_backlog=self._shed)

        def on_requests(requests: list[Request]) -> None:
            for request in requests:
                self.core.on_request(peer, request, who)

        async def on_batch(batch: ExchangeRequest) -> None:
            for start in range(0, len(batch.requests), _SLICE):
                if start:
                    await asyncio.sleep(0)
                if self._is_busy():
                    await self._wait_for_log(self._is_busy)
                if stream.backlog_bytes > SLOW_READER_BYTES:
                    await stream.catch_up(SLOW_READER_BYTES)
                self.step(on_requests, batch.requests[start : start + _SLICE])

        if self.core.is_draining:
            stream.put(_stopping())
        try:
            await stream.run(on_batch)
        finally:
            del self._clients[peer]
            self.step(self.core.on_client_gone, peer)

    def _is_busy(self) -> bool:
        return self.core.has_lookups_queued(_SLICE)

    def _streams(self) -> list[Stream[Any, Any, Any]]:
        return [*self._clients.values(), *self._participants.values()]

    def _shed(self) -> None:
        """Those who do not read may keep only so much between them. The worst loses its stream."""
        streams = self._streams()
        if sum(stream.backlog_bytes for stream in streams) > MAX_UNSENT_BYTES:
            self._logger.warning("ended a stream whose other end does not read")
            max(streams, key=lambda stream: stream.backlog_bytes).give_up()

    def _wrap_replies(self, replies: list[Reply]) -> ExchangeResponse:
        return ExchangeResponse(
            replies=replies,
            id_prefix=self.core.id_prefix(),
            transaction_timeout_ms=round(self._settings.transaction_timeout_s * 1000),
            prepare_timeout_ms=round(self._settings.prepare_timeout_s * 1000),
            takes_follow_ups=True,
            log_position=self.core.position,
            max_open=self._settings.max_open,
            max_open_per_participant=self._settings.max_open_per_participant,
        )

    async def serve_participant(
        self, link: Link[AttachResponse, AttachRequest], who: Principal = ANONYMOUS
    ) -> None:
        peer = next(self._numbers)
        stream = self._participants[peer] = Stream(link, self._wrap_messages, on_backlog=self._shed)

        def on_batch(batch: AttachRequest) -> Awaitable[None] | None:
            if peer in self._participants:
                self.step(self.core.on_participant_batch, peer, batch, who)
            if self.core.is_holding(peer):
                return self._wait_for_log(lambda: self.core.is_holding(peer))
            if self.core.has_writes_queued() and batch.ByteSize() > self._settings.bytes.small:
                return self._wait_for_log(self.core.has_writes_queued)
            return None

        try:
            await stream.run(on_batch)
        finally:
            self._participants.pop(peer, None)
            self.step(self.core.on_participant_gone, peer)

    def _wrap_messages(self, messages: list[ToParticipant]) -> AttachResponse:
        return AttachResponse(messages=messages, log_position=self.core.position)

    # The log

    async def run(self) -> None:
        """Serves until `stop`. Raises LogFailed, or an error of the core's."""
        self.step(self.core.tick)
        # Past its lease it is likely deposed, and its streams would only hold their callers back.
        patience_s = self._settings.lease_s if self._is_shared else None
        if patience_s is not None:
            self._renew_lease()
        try:
            while not self.ended.is_set():
                self._log_work.clear()
                if stopping := self._stopping:
                    self.core.request_write()
                try:
                    async with asyncio.timeout(patience_s):
                        await self._use_log()
                except TimeoutError:
                    raise LogFailed from TimeoutError("The log gave no answer within the lease.")
                if stopping:
                    break
                await self._log_work.wait()
        finally:
            self._end()
        if self._crash is not None:
            raise self._crash

    async def _use_log(self) -> None:
        """Group commit: all that was asked for during the last write goes in this one."""
        core = self.core
        core.advance(self._clock())
        write, lookups = core.take_write(), core.take_lookups()
        self._log_moved.set()
        try:
            if write is not None:
                began_s = self._clock()
                await self._log.write(write)
                self._stats.log_write_s.observe(self._clock() - began_s)
                self.step(core.written, write)
            if lookups is not None:
                await self._answer_lookups(lookups)
            self._log_moved.set()
            if was_due := self._prune_is_due:
                await self._prune()
            if was_due or self._stats.disk.needs_measuring:
                self.step(core.measured, await self._log.measure())
        except Exception as error:
            raise LogFailed from error

    async def _answer_lookups(self, lookups: Lookups) -> None:
        names = (lookups.transaction_ids, lookups.operation_ids, lookups.entry_names)
        if lookups.may_be_heavy and await self._log.weigh(*names) > self._settings.bytes.found:
            self.step(self.core.found_too_heavy)
        else:
            self.step(self.core.found, await look_up(self._log, lookups))

    async def _prune(self) -> None:
        if await self._log.prune(self.core.elapsed_ms, PRUNE_BATCH) == PRUNE_BATCH:
            self._log_work.set()
            return
        pause_s = SHRINK_INTERVAL_S if await self._log.shrink() else PRUNE_INTERVAL_S
        self._prune_is_due = False
        self._prune_timer = self._loop.call_later(pause_s, self._prune_soon)

    def _renew_lease(self) -> None:
        """An idle leader writes too, and so learns if it was deposed."""
        self.core.request_write()
        self._log_work.set()
        pause_s = self._settings.lease_s / RENEWALS_PER_LEASE
        self._renewal_timer = self._loop.call_later(pause_s, self._renew_lease)

    def _prune_soon(self) -> None:
        self._prune_is_due = True
        self._log_work.set()

    # Stopping

    async def stop(self, grace_s: float) -> None:
        """Refuses new work, finishes what it can, saves the clock, and makes `run` return."""
        self.step(self.core.drain)
        for stream in self._clients.values():
            stream.put(_stopping())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                if self._clients:
                    await asyncio.sleep(_UNTOLD_WAIT_S)
                while not (self.core.is_idle or self.ended.is_set()):
                    await asyncio.sleep(0.01)
        self._stopping = True
        self._log_work.set()

    def _end(self) -> None:
        if self.ended.is_set():
            return
        self.ended.set()
        self._log_work.set()
        self._log_moved.set()
        for timer in (self._timer, self._prune_timer, self._renewal_timer):
            if timer is not None:
                timer.cancel()
        for stream in self._streams():
            stream.finish()
        for future in self._awaited.values():
            if not future.done():
                future.set_exception(EpochEnded())


async def look_up(log: DecisionLog, lookups: Lookups) -> Findings:
    findings = Findings({}, {}, {})
    if lookups.transaction_ids or lookups.operation_ids:
        findings = await log.find(lookups.transaction_ids, lookups.operation_ids)
    if lookups.entry_names:
        for entry in await log.find_entries(lookups.entry_names):
            findings.entries[entry.key] = findings.entries[entry.alias or entry.key] = entry
    for listing in lookups.listings:
        findings.listings[listing] = await log.list_entries(listing)
    return findings


def _stopping() -> Reply:
    return Reply(failure=fail(reasons.REASON_NOT_SERVING, "The coordinator is stopping."))
