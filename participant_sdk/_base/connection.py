"""A client's stream to the coordinator, opened on demand and again after any loss."""

import asyncio
import copy
import math
import time
from random import Random

from participant_sdk._base.admission import Admission, RetryBudget
from participant_sdk._base.errors import CoordinatorUnavailable, to_error
from participant_sdk._base.operation_ids import Namespace
from participant_sdk._base.pacing import Pacing
from participant_sdk._base.untold import Untold
from txcoord.process import forking
from txcoord.process.backoff import Backoff
from txcoord.v1.coordinator_pb2 import ExchangeRequest, ExchangeResponse, Reply, Request
from txcoord.wire import ids
from txcoord.wire.failures import Failure, reasons
from txcoord.wire.link import Dialer, Link, LinkClosed, LinkRefused, Stream

# An id prefix is fetched again after this long, which also proves that the stream still works.
_FRESH_S = 1.0
_REFRESH_TIMEOUT_S = 3.0
_SWEEP_S = 0.1
# A timer that fires this late shows that our own loop stalled, and heard nothing meanwhile. The
# silence then says nothing of the coordinator, which gets one more chance.
_STALL_S = 1.0
_SECOND_CHANCE_S = 3.0
ASK_AGAIN_S = 0.01
_REFUSALS_KEPT = 10_000
_REDIAL = Backoff(0.01, 0.4)


class Session:
    """One stream. A reply of None means that it was lost: the request may or may not have run."""

    def __init__(self, link: Link[ExchangeRequest, ExchangeResponse]) -> None:
        self.loop = asyncio.get_running_loop()
        self._stream = Stream(link, _wrap, lambda: len(self._pending) - self._lingering)
        self._pending: dict[int, tuple[asyncio.Future[Reply | None], float]] = {}
        self._number = 0
        # Requests that outlasted a sweep, such as those for a participant that is away. They must
        # not slow the rest.
        self._lingering = 0
        self._swept_number = 0
        self._excused_until_s = -math.inf
        self._sweep: asyncio.TimerHandle | None = None
        # The latest failures of requests that nobody awaited, by number.
        self.refusals: dict[int, Failure] = {}
        self.admission = Admission()
        self.untold = Untold()
        self.latest = ExchangeResponse()
        self.id_prefix = ""
        self.heard_s = -math.inf
        self.draining = False
        self.ended = ""
        self.task = asyncio.create_task(self._run())

    def ask(self, request: Request, deadline_s: float) -> asyncio.Future[Reply | None]:
        future: asyncio.Future[Reply | None] = self.loop.create_future()
        if self.ended:
            future.set_result(None)
            return future
        self.tell(request)
        self._pending[self._number] = (future, deadline_s)
        if self._sweep is None:
            self._sweep_soon()
        return future

    def tell(self, request: Request) -> None:
        request.number = self._number = self._number + 1
        self._stream.put(request)

    def end(self, why: str) -> None:
        self.ended = self.ended or why
        self._stream.end(why)

    async def _run(self) -> None:
        try:
            self.end(await self._stream.run(self._on_batch))
        finally:
            self.end("closed")
            self.untold.hurry()
            if self._sweep is not None:
                self._sweep.cancel()
            for future, _ in self._pending.values():
                if not future.done():
                    future.set_result(None)
            self._pending.clear()

    def _on_batch(self, batch: ExchangeResponse) -> None:
        if not batch.replies:
            # A heartbeat may have waited unread for any time, so its prefix is not fresh.
            return
        self.latest = batch
        self.id_prefix = batch.id_prefix
        self.heard_s = self.loop.time()
        for reply in batch.replies:
            if entry := self._pending.pop(reply.number, None):
                if not entry[0].done():
                    entry[0].set_result(reply)
            elif reply.number and reply.HasField("failure"):
                self._note_refusal(reply)
            elif reply.failure.reason == reasons.REASON_NOT_SERVING:
                self.draining = True
                self.untold.hurry()

    def _note_refusal(self, reply: Reply) -> None:
        # A copy, or it would keep its whole batch in memory.
        self.refusals[reply.number] = copy.deepcopy(reply.failure)
        if len(self.refusals) > _REFUSALS_KEPT:
            del self.refusals[next(iter(self.refusals))]

    def _sweep_soon(self) -> None:
        self._sweep = self.loop.call_later(_SWEEP_S, self._expire, self.loop.time() + _SWEEP_S)

    def _expire(self, due_s: float) -> None:
        """One timer for all requests. It is a backstop: the coordinator keeps the deadlines."""
        now_s = self.loop.time()
        # Never twice running, or a loop that keeps stalling would wait for good.
        if now_s - due_s > _STALL_S and due_s > self._excused_until_s + _SWEEP_S:
            self._excused_until_s = now_s + _SECOND_CHANCE_S
        if now_s < self._excused_until_s:
            self._sweep_soon()
            return
        for number in [n for n, (_, deadline_s) in self._pending.items() if deadline_s <= now_s]:
            future, _ = self._pending.pop(number)
            if not future.done():
                future.set_result(None)
        self._lingering = sum(number <= self._swept_number for number in self._pending)
        self._swept_number = self._number
        self._sweep = None
        if self._pending:
            self._sweep_soon()


def _wrap(requests: list[Request]) -> ExchangeRequest:
    return ExchangeRequest(requests=requests)


class Connection:
    def __init__(self, dialer: Dialer, random: Random, namespace: Namespace) -> None:
        self.dialer = dialer
        self.namespace = namespace
        self.random = random
        self.budget = RetryBudget()
        self.pacing = Pacing()
        # Lists of calls that were seen to make nested calls, and so need their own prepare round.
        self.nesting: set[tuple[tuple[str, str], ...]] = set()
        # Set if it is the connection of a participant's own client: its name, and its loop.
        self.participant_name = ""
        self.home: asyncio.AbstractEventLoop | None = None
        # The coordinator's settings, once it has been heard.
        self.timeout_s = 10.0
        self.prepare_timeout_s = 20.0
        self.loop: asyncio.AbstractEventLoop | None = None
        self._current: Session | None = None
        self._sessions: dict[Session, None] = {}
        self._connecting: asyncio.Task[None] | None = None
        # Set if the last attempt to connect had its token refused, which no waiting would mend.
        self._refusal: Failure | None = None
        self._failures = 0
        self._last_age = 0
        self._cause = "no answer"
        self.is_closed = False

    @property
    def process_id(self) -> str:
        """A dialer may name its process, whose branches the coordinator then keeps together."""
        return getattr(self.dialer, "process_id", "")

    def now_s(self) -> float:
        """The time, after checking that the connection is used where it can work."""
        loop = asyncio._get_running_loop()
        forking.check()
        if loop is None:
            # A blocking caller. An idle loop's own reading of this clock is out of date.
            return time.monotonic()
        now_s = loop.time()
        if loop is not self.loop:
            if self.loop is not None and (self._sessions or self._connecting):
                raise RuntimeError(
                    "This Client is in use on another event loop. Make one Client for each loop "
                    "and process, or use participant_sdk.sync.Client."
                )
            self.loop = loop
        return now_s

    def new_id(self, session: Session) -> str:
        return ids.new_transaction_id(session.id_prefix, self.random)

    def new_age(self, session: Session, now_s: float) -> int:
        """About what the coordinator would give a transaction that it heard of now."""
        elapsed_s = ids.stamp_of(session.id_prefix) / 1000 + now_s - session.heard_s
        self._last_age = max(self._last_age + 1, int(elapsed_s * 1e6))
        return self._last_age

    def redial_delay_s(self, failures: int) -> float:
        return _REDIAL.delay_s(failures, self.random)

    def ready(self, now_s: float, *, admitted: bool = False) -> Session | None:
        """The session, if it is fit for new work, or else for work that is already admitted."""
        session = self._current
        if session is None or session.ended or (session.draining and not admitted):
            return None
        return session if now_s - session.heard_s < _FRESH_S else None

    async def wait(self, deadline_s: float, *, admitted: bool = False) -> Session:
        has_stalled = False
        while (session := self.ready(now_s := self.now_s(), admitted=admitted)) is None:
            if self.is_closed:
                raise CoordinatorUnavailable("The client is closed. Nothing was sent.")
            if now_s >= deadline_s:
                raise CoordinatorUnavailable(
                    f"No coordinator is serving at {self.dialer} ({self._cause}). "
                    "Nothing was sent. Is `txcoord serve` running?"
                )
            if self._connecting is None:
                self._connecting = asyncio.create_task(self._connect())
            # A future for each. Thousands may wait, and to leave a shared one searches them all.
            tried: asyncio.Future[object] = asyncio.Future()
            self._connecting.add_done_callback(tried.set_result)
            wait_s = min(deadline_s - now_s, _STALL_S)
            done, _ = await asyncio.wait([tried], timeout=wait_s)
            if not has_stalled and self.now_s() - now_s > wait_s + _STALL_S:
                has_stalled = True
                deadline_s = max(deadline_s, self.now_s() + _SECOND_CHANCE_S)
            if done and self._refusal is not None:
                raise to_error(self._refusal)
        return session

    async def query(self, request: Request, deadline_s: float, overload_s: float) -> Reply:
        """For what is harmless to ask twice: asks until there is an answer. Raises a refusal."""
        while True:
            session = await self.wait(deadline_s, admitted=True)
            # A copy, as the last one may still be queued, and must keep its number.
            answer_by_s = max(deadline_s, self.now_s() + _STALL_S)
            reply = await session.ask(copy.deepcopy(request), answer_by_s)
            if reply is not None and not reply.HasField("failure"):
                return reply
            if reply is not None and reply.failure.reason != reasons.REASON_OVERLOADED:
                raise to_error(reply.failure)
            if self.now_s() >= deadline_s or self.is_closed:
                raise CoordinatorUnavailable(f"The coordinator at {self.dialer} did not answer.")
            await asyncio.sleep(ASK_AGAIN_S if reply is None else overload_s)

    async def _connect(self) -> None:
        refusal = None
        try:
            session = self._current
            if session is not None and not session.ended:
                stale = self.now_s() - session.heard_s >= _FRESH_S
                if stale or not session.draining:
                    await self._refresh(session)
                    return
            if self._failures:
                await asyncio.sleep(self.redial_delay_s(self._failures))
            self._failures += 1
            await self._dial()
        except LinkRefused as error:
            refusal = error.failure
        except LinkClosed as error:
            self._cause = str(error)
        finally:
            self._connecting, self._refusal = None, refusal

    async def _dial(self) -> None:
        session = Session(await self.dialer.dial_client())
        self._sessions[session] = None
        session.task.add_done_callback(lambda _: self._sessions.pop(session))
        await self._refresh(session)
        self.timeout_s = session.latest.transaction_timeout_ms / 1000
        self.prepare_timeout_s = session.latest.prepare_timeout_ms / 1000
        if not session.draining:
            self._failures = 0
        elif self._current is not None and not self._current.ended:
            session.end("it is stopping")
            raise LinkClosed(session.ended)
        self._current = session

    async def _refresh(self, session: Session) -> None:
        asked_s = self.now_s()
        reply = await session.ask(Request(), asked_s + _REFRESH_TIMEOUT_S)
        # A coordinator that answers earlier requests is only busy, and they would all be lost.
        if reply is None and (session.ended or session.heard_s <= asked_s):
            session.end("no answer")
            raise LinkClosed(session.ended)

    async def close(self) -> None:
        self.is_closed = True
        if forking.is_tainted():
            # The streams are the parent's, and their tasks will never run here.
            return
        tasks = [session.task for session in self._sessions]
        for session in self._sessions:
            session.end("the client was closed")
        if self._connecting is not None:
            self._connecting.cancel()
            tasks.append(self._connecting)
        await asyncio.gather(*tasks, return_exceptions=True)
        self._connecting = None
