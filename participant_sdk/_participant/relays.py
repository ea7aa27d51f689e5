"""Requests that reach one replica while another has their transaction (rules 8 and 9)."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from participant_sdk._base.errors import TransactionError, to_error, to_failure
from participant_sdk._base.logs import logger
from participant_sdk._client.standing import Standing
from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import GRACE_S
from participant_sdk._participant.branches import Send
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import ids, limits
from txcoord.wire.failures import Failure, Refused, fail, reasons

# Serves a request as if it had come with this txcoord-context header, and returns the response.
Handler = Callable[[str, bytes], Awaitable[bytes]]


@dataclass(eq=False)
class Elsewhere(Exception):
    """Another replica must serve this request. Its ticket is unspent, so nothing commits yet."""

    _relays: "Relays"
    _join: wire.Join
    _deadline_s: float

    async def relay(self, request: bytes) -> bytes:
        """The other replica's answer, on any loop. Raises TransactionError, as a join does."""
        asking = self._relays.ask(self._join, request, self._deadline_s)
        return await loop_thread.on_loop(asking, self._relays.loop)


class Relays:
    def __init__(self, standing: Standing, handlers: Mapping[str, Handler]) -> None:
        self.loop = asyncio.get_running_loop()
        self._standing = standing
        self._handlers = handlers
        # Those that it has sent, by number, and those that it serves.
        self._asked: dict[int, asyncio.Future[wire.Relayed]] = {}
        self._number = 0
        self.tasks: dict[asyncio.Task[None], None] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._asked or self.tasks)

    @property
    def serves(self) -> wire.Serves:
        return wire.Serves(kinds=list(self._handlers))

    def announce(self) -> None:
        if self._handlers and self._standing.send is not None:
            self._standing.send(wire.FromParticipant(serves=self.serves))

    # Sending

    def elsewhere(self, join: wire.Join, joined: wire.Joined) -> Elsewhere:
        return Elsewhere(self, join, self.loop.time() + joined.relay_within_ms / 1000 + GRACE_S)

    async def ask(self, join: wire.Join, request: bytes, deadline_s: float) -> bytes:
        failure = _size_failure(request, "The request")
        if failure is None:
            relayed = await self._ask(join, request, deadline_s)
            if not relayed.HasField("failure"):
                return relayed.answer
            failure = relayed.failure
        failure.transaction_id = join.transaction_id
        raise to_error(failure)

    async def _ask(self, join: wire.Join, request: bytes, deadline_s: float) -> wire.Relayed:
        if self._standing.send is None:
            return wire.Relayed(failure=self._standing.detached_failure())
        number = self._number = self._number + 1
        self._asked[number] = self.loop.create_future()
        relay = wire.Relay(
            number=number,
            transaction_id=join.transaction_id,
            ticket=join.ticket,
            kind=join.kind,
            request=request,
        )
        try:
            self._standing.send(wire.FromParticipant(relay=relay))
            async with asyncio.timeout_at(deadline_s):
                return await self._asked[number]
        except TimeoutError:
            message = "The replica that has the transaction did not answer in time."
            return wire.Relayed(failure=fail(reasons.REASON_TRANSACTION_TIMEOUT, message))
        finally:
            del self._asked[number]

    def on_relayed(self, relayed: wire.Relayed) -> None:
        if (answered := self._asked.get(relayed.number)) and not answered.done():
            answered.set_result(relayed)

    def on_detach(self) -> None:
        for number in self._asked:
            self.on_relayed(wire.Relayed(number=number, failure=self._standing.detached_failure()))

    # Serving

    def on_relay(self, relay: wire.Relay, send: Send) -> None:
        task = self.loop.create_task(self._serve(relay, send), context=contextvars.Context())
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)

    async def _serve(self, relay: wire.Relay, send: Send) -> None:
        answer = b""
        try:
            # The coordinator stops counting them when a stream ends, but they run on.
            if len(self.tasks) > limits.MAX_RELAYS * 2:
                raise to_error(fail(reasons.REASON_OVERLOADED, "Too many requests still run."))
            header = ids.format_header(relay.transaction_id, relay.ticket)
            answer = await self._handlers[relay.kind](header, relay.request)
            failure = _size_failure(answer, "The answer")
        except (Exception, asyncio.CancelledError) as error:
            # No server is there to log it.
            if not isinstance(error, TransactionError | asyncio.CancelledError):
                logger.exception('A request that was relayed to "%s" failed.', self._standing.name)
            failure = to_failure(error)
        answer = answer if failure is None else b""
        relayed = wire.Relayed(number=relay.number, answer=answer, failure=failure)
        send(wire.FromParticipant(relayed=relayed))


def _size_failure(content: bytes, what: str) -> Failure | None:
    try:
        limits.check_relayed(len(content), what)
    except Refused as refusal:
        return refusal.failure
    return None
