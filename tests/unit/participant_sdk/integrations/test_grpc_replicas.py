"""RPCs that reach one replica while another has their transaction."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from participant_sdk import TransactionAborted
from participant_sdk._context.loop_thread import run
from participant_sdk.integrations.grpc import (
    ServerInterceptor,
    SyncServerInterceptor,
    client_interceptors,
)
from participant_sdk.sql import Postgres
from tests.unit.participant_sdk.integrations.test_grpc import KINDS, call


def service(database, blocking):
    loop = asyncio.get_running_loop()

    async def act(order, context):
        assert context.peer().startswith("ipv4:127.0.0.1")
        async with database.connection() as connection:
            await connection.execute("insert into rows values (1)")
            count = await connection.fetchval("select count(*) from rows")
        if order == "missing":
            context.set_code(grpc.StatusCode.NOT_FOUND)
        return count

    async def unary(request, context):
        return await act(request if isinstance(request, str) else await anext(request), context)

    async def stream(request, context):
        yield await unary(request, context)

    def unary_blocking(request, context):
        return run(act(request if isinstance(request, str) else next(request), context), loop)

    def stream_blocking(request, context):
        yield unary_blocking(request, context)

    one, many = (unary_blocking, stream_blocking) if blocking else (unary, stream)
    handlers = {
        kind: getattr(grpc, f"{kind}_rpc_method_handler")(
            many if kind.endswith("stream") else one, bytes.decode, b"%d".__mod__
        )
        for kind in KINDS
    }
    return [grpc.method_handlers_generic_handler("Shop", handlers)]


async def nothing() -> None:
    pass


class Counting(grpc.aio.ServerInterceptor):
    count = 0

    def intercept_service(self, continuation, details):
        self.count += 1
        return continuation(details)


@pytest.fixture(params=["aio", "blocking", "blocking handlers on aio"])
async def replicas(request, postgres, world):
    postgres.query("create table rows (n int)")
    async with contextlib.AsyncExitStack() as stack:
        pool, channels = ThreadPoolExecutor(4), []
        stack.push_async_callback(asyncio.to_thread, pool.shutdown)
        for _ in range(2):
            database, inner = Postgres(postgres.url), Counting()
            participant = world.participant("shop", database)
            participant.method(nothing)
            await world.start(participant)
            handlers = service(database, request.param != "aio")
            if request.param == "blocking":
                server = grpc.server(pool, handlers, [SyncServerInterceptor(participant), inner])
                port = server.add_insecure_port("127.0.0.1:0")
                server.start()
                stack.push_async_callback(asyncio.to_thread, lambda s=server: s.stop(None).wait())
            else:
                server = grpc.aio.server(pool, handlers, [ServerInterceptor(participant), inner])
                port = server.add_insecure_port("127.0.0.1:0")
                await server.start()
                stack.push_async_callback(server.stop, None)
            channel = grpc.aio.insecure_channel(
                f"127.0.0.1:{port}",
                [("grpc.enable_http_proxy", 0)],
                interceptors=client_interceptors(),
            )
            channels.append((await stack.enter_async_context(channel), inner))
        yield channels


async def test_each_kind_of_rpc_is_relayed_through_the_inner_interceptors(
    postgres, replicas, client
):
    (first, inner), (second, _) = replicas
    async with client.transaction():
        await call(first, "unary_unary", b"add")
        assert [await call(second, kind, b"add") for kind in KINDS] == [b"2", b"3", b"4", b"5"]
    assert inner.count == 5
    for kind, order, code in [
        ("unary_unary", b"missing", grpc.StatusCode.NOT_FOUND),
        ("unary_stream", b"missing", grpc.StatusCode.NOT_FOUND),
        ("stream_unary", b"x" * (3 << 20), grpc.StatusCode.RESOURCE_EXHAUSTED),
    ]:
        with pytest.raises(TransactionAborted):
            async with client.transaction():
                await call(first, "unary_unary", b"add")
                with pytest.raises(grpc.RpcError) as raised:
                    await call(second, kind, order)
                assert raised.value.code() == code
    assert postgres.value("select count(*) from rows") == 5


async def test_a_replica_that_gets_no_rpcs_is_not_given_the_transaction(replicas, client):
    (channel, _), _ = replicas
    async with client.transaction():
        await call(channel, "unary_unary", b"add")
    for count in (b"2", b"3", b"4"):
        async with client.transaction():
            await client.call("shop", "nothing")
            assert await call(channel, "unary_unary", b"add") == count
