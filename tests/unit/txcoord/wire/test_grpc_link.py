"""The gRPC link, and the facts about gRPC that it rests on."""

import asyncio
import contextlib

import grpc
import pytest

from coordinator.server.rpc.server import RpcServer
from tests.support.contracts.link import LinkContract, replies, requests
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import ExchangeRequest, ExchangeResponse, Reply, Request
from txcoord.v1.coordinator_pb2_grpc import CoordinatorServicer, add_CoordinatorServicer_to_server
from txcoord.wire.addresses import split_address
from txcoord.wire.grpc_link import ADMITTED, TRANSPORT_OPTIONS, GrpcDialer, GrpcLink
from txcoord.wire.limits import BATCH_BYTES
from txcoord.wire.link import LinkClosed, Stream


class Served(GrpcLink):
    """A server's stream ends when its handler returns, as the daemon's does after `close`."""

    def __init__(self, context):
        super().__init__(context)
        self.closed = asyncio.Event()

    async def close(self):
        await super().close()
        self.closed.set()


@pytest.fixture
async def ends():
    accepted = asyncio.get_running_loop().create_future()

    class Servicer(CoordinatorServicer):
        async def Exchange(self, _, context):
            await context.send_initial_metadata(((ADMITTED, "1"),))
            accepted.set_result(link := Served(context))
            await link.closed.wait()

    server = grpc.aio.server(options=TRANSPORT_OPTIONS)
    add_CoordinatorServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    dialled = await GrpcDialer(f"127.0.0.1:{port}").dial_client()
    yield dialled, await accepted
    await dialled.close()
    await server.stop(None)


class TestGrpcLink(LinkContract):
    pass


async def test_a_batch_over_4_mib_ends_the_stream(ends):
    dialled, served = ends
    too_large = replies(1)
    too_large.id_prefix = "x" * (4 << 20)
    sending = asyncio.create_task(served.send(too_large))
    with pytest.raises(LinkClosed, match="larger than max"):
        await dialled.receive()
    await asyncio.gather(sending, return_exceptions=True)


async def test_even_empty_messages_fill_a_batch(ends):
    dialled, served = ends
    stream = Stream(served, lambda queued: ExchangeResponse(replies=queued))
    empty, count = Reply(), BATCH_BYTES // 4
    for _ in range(count):
        stream.put(empty)
    running = asyncio.create_task(stream.run(lambda _: None))
    first, _ = await dialled.receive(), stream.finish()
    assert len(first.replies) < count
    await running


async def test_a_second_server_cannot_share_the_port(world):
    with pytest.raises(RuntimeError, match="bind"):
        await RpcServer(world.daemon.engine, world.daemon.gate, None).start(world.address)


async def test_dialling_a_daemon_that_has_stopped_fails(world):
    await world.stop_daemon()
    with pytest.raises(LinkClosed):
        await GrpcDialer(world.address).dial_participant()


@contextlib.asynccontextmanager
async def freezable_proxy(address, frozen):
    """Once `frozen` is set it passes nothing on, and keeps its connections open."""
    writers, pumps = [], []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            if not frozen.is_set():
                writer.write(data)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*split_address(address))
        writers.extend([writer, far_writer])
        pumps.extend(map(asyncio.create_task, [pump(reader, far_writer), pump(far_reader, writer)]))

    async with await asyncio.start_server(connect, "127.0.0.1", 0) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for writer in writers:
                writer.close()
            await asyncio.gather(*pumps, return_exceptions=True)


async def test_both_ends_of_an_idle_stream_notice_a_frozen_peer(world):
    await world.start_daemon(transaction_timeout_s=3600)
    frozen = asyncio.Event()
    async with freezable_proxy(world.address, frozen) as address:
        link = await GrpcDialer(address).dial_client()
        await link.send(ExchangeRequest(requests=[Request(number=1, begin={})]))
        assert (await link.receive()).replies[
            0
        ].begin.transaction_id in world.core.transactions.open
        frozen.set()
        with pytest.raises(LinkClosed):
            await asyncio.wait_for(link.receive(), 60)
        await until(lambda: not world.core.transactions.open)
        with pytest.raises(LinkClosed):
            await link.send(requests(2))
        await link.close()


async def test_a_writer_soon_waits_for_a_reader_that_is_behind(ends):
    """Only then does what queues meanwhile go as one batch."""
    dialled, _ = ends
    request = Request()
    request.get_outcome.operation_id = "x" * 1000
    for _ in range(1000):
        sending = asyncio.ensure_future(dialled.send(ExchangeRequest(requests=[request])))
        if not (await asyncio.wait([sending], timeout=0.3))[0]:
            sending.cancel()
            return
    pytest.fail("A megabyte of small batches went into gRPC's buffers.")
