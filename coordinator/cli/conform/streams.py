"""Serves `Attach` on loopback, and hands each message over as it comes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.participant_pb2_grpc import ParticipantsServicer, add_ParticipantsServicer_to_server
from txcoord.wire.grpc_link import ADMITTED

_OPTIONS = (
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.so_reuseport", 0),
)


@dataclass(eq=False)
class Stream:
    hello: wire.Hello | None = None
    # The store's position when it said hello.
    position: int = 0
    welcomed: bool = False
    ended: bool = False
    waits: list[wire.Wait] = field(default_factory=list)
    # None ends the stream.
    outbox: asyncio.Queue[wire.AttachResponse | None] = field(default_factory=asyncio.Queue)

    def cut(self) -> None:
        """What was sent still arrives, and nothing more is heard."""
        self.ended = True
        self.outbox.put_nowait(None)


@dataclass
class _Service(ParticipantsServicer):
    on_batch: Callable[[Stream, wire.AttachRequest], None]
    on_end: Callable[[], None]

    async def Attach(self, batches: AsyncIterator[wire.AttachRequest], context: Any) -> None:
        stream = Stream()

        async def listen() -> None:
            try:
                async for batch in batches:
                    if not stream.ended:
                        self.on_batch(stream, batch)
            finally:
                stream.cut()

        await context.send_initial_metadata(((ADMITTED, "1"),))
        listener = asyncio.create_task(listen())
        try:
            # A write fails if the participant has died.
            with contextlib.suppress(Exception):
                while (batch := await stream.outbox.get()) is not None:
                    await context.write(batch)
            context.set_code(grpc.StatusCode.UNAVAILABLE)
            context.set_details("txcoord conform cut the stream.")
        finally:
            listener.cancel()
            stream.ended = True
            self.on_end()


@contextlib.asynccontextmanager
async def serving(
    on_batch: Callable[[Stream, wire.AttachRequest], None], on_end: Callable[[], None]
) -> AsyncIterator[str]:
    """Gives the address."""
    server = grpc.aio.server(options=_OPTIONS)
    add_ParticipantsServicer_to_server(_Service(on_batch, on_end), server)  # type: ignore[no-untyped-call]
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)
