"""Each kind of RPC, between async and blocking clients and servers."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from participant_sdk import AbortReason, TransactionAborted, current_transaction
from participant_sdk._context.loop_thread import run
from participant_sdk.integrations.grpc import (
    ServerInterceptor,
    SyncClientInterceptor,
    SyncServerInterceptor,
    client_interceptors,
)
from tests.support.waiting import until

KINDS = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]
HEADER = "txcoord-context"
Code = grpc.StatusCode


class Unprintable(Exception):
    def __str__(self):
        raise TypeError("no text")


def service(shop, blocking):
    """Each handler adds 1, and then does what its request says."""
    loop = asyncio.get_running_loop()
    entry = shop.participant.numbers["k"]

    async def act(order, context):
        shop.runs += 1
        shop.metadata = dict(context.invocation_metadata())
        if order == b"look":
            return str(current_transaction()).encode()
        await entry.update(lambda number: setattr(number, "value", number.value + 1))
        match order:
            case b"raise":
                raise ValueError("no")
            case b"unprintable":
                raise Unprintable
            case b"set_code":
                context.set_code(Code.NOT_FOUND)
            case b"swallow":
                with contextlib.suppress(ZeroDivisionError):
                    await entry.update(lambda _: 1 / 0)
            case b"victim" if shop.runs == 1:
                error = TransactionAborted(AbortReason.LOCK_TIMEOUT, "held too long")
                shop.participant._host.abort(current_transaction().id, error)
                await entry.read()
            case b"slow":
                await until(shop.gate.is_set)
        return b"done"

    async def unary(request, context):
        order = request if isinstance(request, bytes) else await anext(aiter(request))
        reply = await act(order, context)
        if order == b"abort":
            await context.abort(Code.FAILED_PRECONDITION, "no")
        return reply

    async def stream(request, context):
        yield b"early"
        yield await unary(request, context)

    def unary_blocking(request, context):
        order = request if isinstance(request, bytes) else next(iter(request))
        reply = run(act(order, context), loop)
        if order == b"abort":
            context.abort(Code.FAILED_PRECONDITION, "no")
        return reply

    def stream_blocking(request, context):
        yield b"early"
        yield unary_blocking(request, context)

    one, many = (unary_blocking, stream_blocking) if blocking else (unary, stream)
    handlers = {
        kind: getattr(grpc, f"{kind}_rpc_method_handler")(many if kind.endswith("stream") else one)
        for kind in KINDS
    }
    return [grpc.method_handlers_generic_handler(name, handlers) for name in ("Shop", "grpc.Own")]


# For a request that is to be refused: grpc.aio reports a write that meets a refusal as INTERNAL.
NOTHING = b""


async def call(channel, kind, order, service="Shop", **options):
    request = iter([order] if order else []) if kind.startswith("stream") else order
    method = getattr(channel, kind)(f"/{service}/{kind}")
    if isinstance(channel, grpc.aio.Channel):
        rpc = method(request, **options)
        return [reply async for reply in rpc][-1] if kind.endswith("stream") else await rpc
    if kind.endswith("stream"):
        return await asyncio.to_thread(lambda: list(method(request, **options))[-1])
    if kind == "stream_unary":
        return await asyncio.to_thread(lambda: method.future(request, **options).result())
    return await asyncio.to_thread(method, request, **options)


@pytest.fixture
def require_header():
    return False


@pytest.fixture(params=["aio", "blocking", "blocking handlers on aio"])
async def shop(request, world, client, require_header):
    shop = SimpleNamespace(runs=0, gate=threading.Event(), flavour=request.param)
    shop.participant = await world.start(world.counter("shop"))
    shop.value = lambda: client.call("shop", "get")
    handlers = service(shop, request.param != "aio")
    options = [("grpc.enable_http_proxy", 0)]
    async with contextlib.AsyncExitStack() as stack:
        pool = ThreadPoolExecutor(4)
        stack.push_async_callback(asyncio.to_thread, pool.shutdown)
        if request.param == "blocking":
            server = grpc.server(
                pool,
                handlers,
                [SyncServerInterceptor(shop.participant, require_header=require_header)],
            )
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            stack.push_async_callback(asyncio.to_thread, lambda: server.stop(None).wait())
            shop.bare = stack.enter_context(grpc.insecure_channel(address, options))
            shop.channel = grpc.intercept_channel(shop.bare, SyncClientInterceptor())
        else:
            server = grpc.aio.server(
                pool, handlers, [ServerInterceptor(shop.participant, require_header=require_header)]
            )
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            await server.start()
            stack.push_async_callback(server.stop, None)
            shop.bare = await stack.enter_async_context(grpc.aio.insecure_channel(address, options))
            shop.channel = await stack.enter_async_context(
                grpc.aio.insecure_channel(address, options, interceptors=client_interceptors())
            )
        yield shop
        shop.gate.set()
        await world.settled()


async def test_every_kind_of_rpc_follows_the_transaction(shop, client):
    for kind in KINDS:
        async with client.transaction():
            assert await call(shop.channel, kind, b"add", metadata=(("mine", "1"),)) == b"done"
        assert (shop.metadata["mine"], HEADER in shop.metadata) == ("1", False)
        async with client.transaction() as tx:
            await call(shop.channel, kind, b"add")
            tx.abort()
        assert await call(shop.channel, kind, b"look") == b"None"
    assert await shop.value() == len(KINDS)


async def test_the_service_alone_dooms_a_failed_rpc(shop, client):
    codes = {
        b"raise": Code.UNKNOWN,
        b"unprintable": Code.UNKNOWN,
        b"set_code": Code.NOT_FOUND,
        b"abort": Code.FAILED_PRECONDITION,
        b"swallow": Code.ABORTED,
    }
    for kind in KINDS:
        for order, code in codes.items():
            with pytest.raises(TransactionAborted, match="APPLICATION_ERROR"):
                async with client.transaction() as tx:
                    with pytest.raises(grpc.RpcError) as raised:
                        await call(
                            shop.bare, kind, order, metadata=tuple(tx.headers().items()), timeout=10
                        )
            assert raised.value.code() is code
    assert await shop.value() == 0


async def test_a_caught_deadline_dooms(shop, client):
    # grpc.aio itself never frees the thread of a blocking generator whose caller has gone.
    for kind in KINDS[::2] if shop.flavour == "blocking handlers on aio" else KINDS:
        shop.gate.clear()
        with pytest.raises(TransactionAborted, match="DEADLINE_EXCEEDED"):
            async with client.transaction():
                with contextlib.suppress(grpc.RpcError):
                    await call(shop.channel, kind, b"slow", timeout=0.05)
                shop.gate.set()
    assert await shop.value() == 0


async def test_a_retryable_abort_at_the_service_is_retried(shop, client):
    for kind in KINDS:
        shop.runs = 0
        await client.run(lambda kind=kind: call(shop.channel, kind, b"victim"))
    assert await shop.value() == len(KINDS)


async def test_a_bad_header_runs_nothing(shop, client, monkeypatch):
    monkeypatch.setattr("participant_sdk._participant.joins._TICKET_WAIT_S", 0)

    async def code_for(kind, header):
        with pytest.raises(grpc.RpcError) as raised:
            await call(shop.bare, kind, NOTHING, metadata=((HEADER, header),))
        return raised.value.code()

    with pytest.raises(TransactionAborted, match="used twice"):
        async with client.transaction() as tx:
            real = tx.headers()[HEADER]
            await tx._local.settle()
            for kind in KINDS:
                for header in ("nonsense", f"1.{tx.id}.{'0' * 32}"):
                    assert await code_for(kind, header) is Code.INVALID_ARGUMENT
            await call(shop.bare, "unary_unary", b"add", metadata=((HEADER, real),))
            assert await code_for("unary_unary", real) is Code.ABORTED
    assert (shop.runs, await shop.value()) == (1, 0)


@pytest.mark.parametrize("shop", ["aio"], indirect=True)
async def test_an_rpc_driven_by_read_and_write_joins(shop, client):
    async with client.transaction():
        one = shop.channel.stream_unary("/Shop/stream_unary")()
        many = shop.channel.stream_stream("/Shop/stream_stream")()
        for rpc in (one, many):
            await rpc.write(b"add")
        assert await one == b"done"
        assert [await many.read() for _ in range(3)] == [b"early", b"done", grpc.aio.EOF]
    assert await shop.value() == 2


@pytest.mark.parametrize("shop", ["aio"], indirect=True)
async def test_a_cancelled_rpc_dooms(shop, client):
    with pytest.raises(TransactionAborted, match="CANCELLED"):
        async with client.transaction():
            calling = asyncio.create_task(call(shop.channel, "unary_unary", b"slow"))
            await until(lambda: shop.runs)
            calling.cancel()
            await asyncio.wait([calling])
    assert await shop.value() == 0


@pytest.mark.parametrize("require_header", [True, lambda method: method.startswith("/Shop/")])
async def test_a_service_can_require_the_header(shop, client):
    for kind in KINDS:
        with pytest.raises(grpc.RpcError) as raised:
            async with client.transaction():
                await call(shop.bare, kind, NOTHING)
        assert (raised.value.code(), shop.runs) == (Code.FAILED_PRECONDITION, 0)
    assert await call(shop.bare, "unary_unary", b"look", service="grpc.Own") == b"None"
    async with client.transaction():
        await call(shop.channel, "unary_unary", b"add")
    assert await shop.value() == 1


@pytest.mark.parametrize("shop", ["aio"], indirect=True)
async def test_an_rpc_stays_in_its_transaction_whichever_task_awaits_it(shop, client):
    jobs = asyncio.Queue()

    async def work():
        return await (await jobs.get())

    worker = asyncio.create_task(work())
    async with client.transaction() as tx:
        jobs.put_nowait(shop.channel.unary_unary("/Shop/unary_unary")(b"add"))
        assert await worker == b"done"
        tx.abort()
    assert await shop.value() == 0
