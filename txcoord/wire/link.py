"""The link seam, and the batching that runs on top of any link."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from operator import methodcaller
from typing import Generic, Protocol, TypeVar, runtime_checkable

from google.protobuf.message import Message

from txcoord.v1.coordinator_pb2 import ExchangeRequest, ExchangeResponse
from txcoord.v1.participant_pb2 import AttachRequest, AttachResponse
from txcoord.wire.failures import Failure
from txcoord.wire.limits import BATCH_BYTES, MAX_BACKLOG_BYTES

Out_contra = TypeVar("Out_contra", contravariant=True)
In_co = TypeVar("In_co", covariant=True)
Out = TypeVar("Out")
In = TypeVar("In")
M = TypeVar("M", bound=Message)

# A message's tag and length in its batch. Without it, empty messages would never fill one.
_FRAMING_BYTES = 5
_size_of = methodcaller("ByteSize")

# A batch costs each process on its way far more than a message does. Requests that arrive one by
# one would each get a batch, and fill the processors at a fifth of the possible rate. So a small
# batch is followed by a pause in step with the requests under way, which is a fraction of the
# latency that so many already have. Fewer than ten cause none.
_PAUSE_PER_REQUEST_S = 0.0001
_MIN_PAUSE_S = 0.001
_MAX_PAUSE_S = 0.01
_SMALL_BATCH = 64
# Where messages tend to come several at a time, the loop's next turns will bring more. Turns are
# short on an idle loop, so this waits only as long as there is other work to do. A lone caller
# sends at most two together, and the running mean never quite comes down to that.
_GATHERING_TURNS = 3
_SEVERAL = 2.25
# Callers that are answered together ask again together. In one batch they would stay so, and each
# process on their way would be idle while another has it. So they go in this many groups.
_GROUPS = 2


class LinkClosed(Exception):
    """The link is down. What was sent last may or may not have arrived."""


class LinkRefused(LinkClosed):
    """The coordinator does not accept the caller's token. Nothing was sent."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Link(Protocol[Out_contra, In_co]):
    """Carries batches both ways, in order and at most once, for one sender and one receiver."""

    async def send(self, batch: Out_contra) -> None:
        """Raises LinkClosed."""

    async def receive(self) -> In_co:
        """Raises LinkClosed."""

    async def close(self) -> None:
        """Ends the link, so that the other end gets LinkClosed. Never fails."""


@runtime_checkable
class Beating(Protocol):
    """A link whose ends show each other, by empty batches, that they are still there."""

    async def beat(self, send_empty: Callable[[], None]) -> None:
        """Runs as long as the link. Raises LinkClosed if the other end falls silent."""


class Dialer(Protocol):
    """Opens links to a coordinator. Each attempt is bounded in time, and raises LinkClosed."""

    async def dial_client(self) -> Link[ExchangeRequest, ExchangeResponse]: ...

    async def dial_participant(self) -> Link[AttachRequest, AttachResponse]: ...


class Stream(Generic[M, Out, In]):
    """Sends whatever queued during the last write as the next batch."""

    def __init__(
        self,
        link: Link[Out, In],
        wrap: Callable[[list[M]], Out],
        count_under_way: Callable[[], int] = lambda: 0,
        on_backlog: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_backlog = on_backlog
        self._count_under_way = count_under_way
        self._link = link
        self._wrap = wrap
        self._batches: deque[list[M]] = deque()
        self._last_bytes = 0
        # Of the batches before the last, which are full.
        self._sizes_bytes: deque[int] = deque()
        self.backlog_bytes = 0
        self._shrunk = asyncio.Event()
        self._wake = asyncio.Event()
        self._finishing = False
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def put(self, message: M) -> None:
        if not self._batches or self._last_bytes > BATCH_BYTES:
            if self._batches and not self._ended.done():
                self._sizes_bytes.append(self._last_bytes)
                self.backlog_bytes += self._last_bytes
                self._on_backlog()
                if len(self._batches) * BATCH_BYTES > MAX_BACKLOG_BYTES:
                    self.give_up()
            if self._ended.done():
                return
            self._batches.append([])
            self._last_bytes = 0
            self._wake.set()
        self._batches[-1].append(message)
        self._last_bytes += message.ByteSize() + _FRAMING_BYTES

    def put_all(self, messages: list[M]) -> None:
        """Like `put` for each, of which there is at least one."""
        first, *rest = messages
        self.put(first)
        last_bytes = self._last_bytes + sum(map(_size_of, rest)) + len(rest) * _FRAMING_BYTES
        if self._batches and last_bytes <= BATCH_BYTES:
            self._batches[-1] += rest
            self._last_bytes = last_bytes
        else:
            for message in rest:
                self.put(message)

    def _send_empty(self) -> None:
        if not self._batches:
            self._batches.append([])
            self._last_bytes = 0
            self._wake.set()

    async def catch_up(self, backlog_bytes: int) -> None:
        """For `on_batch`. Waits until no more than this is unsent."""
        while self.backlog_bytes > backlog_bytes:
            self._shrunk.clear()
            await self._shrunk.wait()

    def give_up(self) -> None:
        self.end("the other end does not read")
        self._sizes_bytes.clear()
        self.backlog_bytes = 0

    def end(self, why: str) -> None:
        """Ends `run` now."""
        if not self._ended.done():
            self._ended.set_result(why)

    def finish(self) -> None:
        """Ends `run` once the queue is sent, or after a second."""
        self._finishing = True
        self._wake.set()
        timer = asyncio.get_running_loop().call_later(1, self.end, "closed")
        self._ended.add_done_callback(lambda _: timer.cancel())

    async def run(self, on_batch: Callable[[In], Awaitable[None] | None]) -> str:
        """Pumps both ways until the link ends, closes it, and says why it ended."""
        tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read(on_batch))]
        if isinstance(self._link, Beating):
            tasks.append(asyncio.create_task(self._link.beat(self._send_empty)))
        for task in tasks:
            task.add_done_callback(self._on_done)
        try:
            return await self._ended
        finally:
            self._batches.clear()
            for task in tasks:
                task.cancel()
            await self._link.close()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error is None or isinstance(error, LinkClosed):
            self.end(str(error or "closed"))
        elif not self._ended.done():
            self._ended.set_exception(error)

    async def _read(self, on_batch: Callable[[In], Awaitable[None] | None]) -> None:
        while True:
            # A handler that returns something to await holds back the other end.
            if (handling := on_batch(await self._link.receive())) is not None:
                await handling

    async def _write(self) -> None:
        usual_size = 1.0
        while True:
            await self._wake.wait()
            self._wake.clear()
            sent = 0
            while self._batches:
                if _SEVERAL < usual_size < _SMALL_BATCH:
                    for _ in range(_GATHERING_TURNS):
                        await asyncio.sleep(0)
                size = len(batch := self._batches.popleft())
                usual_size += (size - usual_size) / 4
                sent += size
                if self._sizes_bytes:
                    self.backlog_bytes -= self._sizes_bytes.popleft()
                    self._shrunk.set()
                is_small = size <= _SMALL_BATCH
                for part in [batch] if is_small else _split(batch, self._count_under_way()):
                    await self._link.send(self._wrap(part))
            if self._finishing:
                return
            pause_s = self._count_under_way() * _PAUSE_PER_REQUEST_S
            if sent < _SMALL_BATCH and pause_s >= _MIN_PAUSE_S:
                await asyncio.sleep(min(pause_s, _MAX_PAUSE_S))


def _split(batch: list[M], under_way: int) -> list[list[M]]:
    """Even parts, none of them small, if it holds every request that is under way."""
    count = min(_GROUPS, len(batch) // _SMALL_BATCH)
    if count < 2 or not 0 < under_way <= len(batch):
        return [batch]
    return [batch[len(batch) * n // count : len(batch) * (n + 1) // count] for n in range(count)]
