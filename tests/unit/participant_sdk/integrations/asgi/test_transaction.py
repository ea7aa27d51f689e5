"""The ASGI middleware on uvicorn, called through the httpx transports."""

import asyncio
import contextlib
import contextvars
import socket
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from participant_sdk import (
    AbortReason,
    Participant,
    TransactionAborted,
    TransactionEnded,
    current_transaction,
)
from participant_sdk.integrations import OutgoingCall
from participant_sdk.integrations.asgi import TransactionMiddleware
from participant_sdk.integrations.httpx import AsyncTransactionTransport, TransactionTransport
from tests.support.waiting import until

HEADER = "txcoord-context"


class Unprintable(Exception):
    def __str__(self):
        raise TypeError("no text")


def make_app(shop):
    app = FastAPI()

    async def add():
        shop.runs += 1
        await shop.participant.numbers["k"].update(lambda n: setattr(n, "value", n.value + 1))

    @app.post("/add")
    async def plain(status: int = 200):
        await add()
        return Response(status_code=status)

    @app.post("/raise")
    async def raising():
        await add()
        raise ValueError("no")

    @app.post("/swallow")
    async def swallow():
        await add()
        with contextlib.suppress(ZeroDivisionError):
            await shop.participant.numbers["k"].update(lambda _: 1 / 0)

    @app.post("/abort")
    async def abort():
        await add()
        current_transaction().abort()

    @app.post("/victim")
    async def victim():
        await add()
        if shop.runs == 1:
            error = TransactionAborted(AbortReason.LOCK_TIMEOUT, "held too long")
            shop.participant._host.abort(current_transaction().id, error)
            await add()

    @app.post("/stream")
    async def stream(chunk_bytes: int = 1, then: str = "add"):
        async def chunks():
            for _ in range(3):
                yield b"x" * chunk_bytes
                await asyncio.sleep(0)
            await add()
            if then == "raise":
                raise ValueError("no")
            if then == "abort":
                current_transaction().abort()

        length = {"content-length": str(3 * chunk_bytes)}
        return StreamingResponse(chunks(), headers=length)

    @app.post("/background")
    async def background(tasks: BackgroundTasks):
        async def later():
            await shop.gate.wait()
            try:
                await add()
            except TransactionEnded as error:
                shop.late = error

        await add()
        tasks.add_task(later)

    @app.post("/upload")
    async def upload(request: Request, tasks: BackgroundTasks):
        await request.body()
        tasks.add_task(shop.gate.wait if current_transaction() else add_alone)

    async def add_alone():
        shop.runs += 1
        shop.late = current_transaction()

    @app.post("/slow")
    async def slow():
        await add()
        await shop.gate.wait()

    @app.post("/redirect")
    async def redirect(to: str, status: int = 307):
        return RedirectResponse(to, status)

    @app.api_route("/look", methods=["GET", "POST"])
    async def look(request: Request):
        return [current_transaction() is not None, HEADER in request.headers]

    return app


@contextlib.asynccontextmanager
async def serving(app, lifespan="off"):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan=lifespan))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    listener = socket.create_server(("127.0.0.1", 0))
    await server.startup([listener])
    try:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await server.shutdown([listener])


@pytest.fixture
async def shop(world, client):
    shop = SimpleNamespace(runs=0, gate=asyncio.Event(), late=None)
    shop.participant = await world.start(world.counter("shop"))
    shop.value = lambda: client.call("shop", "get")
    async with serving(TransactionMiddleware(make_app(shop), shop.participant)) as shop.host:
        shop.url = f"http://{shop.host}"
        transport = AsyncTransactionTransport(shop.host, httpx.AsyncHTTPTransport(verify=False))
        options = {"base_url": shop.url, "timeout": 60, "trust_env": False, "verify": False}
        async with (
            httpx.AsyncClient(transport=transport, **options) as shop.http,
            httpx.AsyncClient(**options) as shop.bare,
        ):
            yield shop
            shop.gate.set()
    await world.settled()


async def test_requests_commit_and_abort_with_their_transaction(shop, client):
    async with client.transaction():
        await asyncio.gather(*(shop.http.post("/add") for _ in range(3)))
        assert (await shop.http.post("/look")).json() == [True, False]
    async with client.transaction() as tx:
        await shop.http.post("/add")
        tx.abort()
    assert await shop.value() == 3
    assert (await shop.http.post("/look")).json() == [False, False]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/add?status=404", 404),
        ("/add?status=503", 503),
        ("/raise", 500),
        ("/swallow", 409),
        ("/abort", 409),
        ("/stream?then=raise", 500),
        ("/stream?then=abort", 409),
    ],
)
async def test_the_service_alone_dooms_a_failed_request(shop, client, path, status):
    with pytest.raises(TransactionAborted):
        async with client.transaction() as tx:
            response = await shop.bare.post(path, headers=tx.headers())
    assert response.status_code == status
    assert await shop.value() == 0


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
async def test_a_streamed_response_is_complete_only_once_its_call_is(shop, client, chunk_bytes):
    async with client.transaction() as tx:
        response = await shop.bare.post(f"/stream?chunk_bytes={chunk_bytes}", headers=tx.headers())
    assert len(response.content) == 3 * chunk_bytes
    assert await shop.value() == 1


async def test_a_long_response_of_a_failed_call_is_broken_off(shop, client):
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            with pytest.raises(httpx.TransportError):
                await shop.http.post(f"/stream?chunk_bytes={1 << 20}&then=abort")
    assert await shop.value() == 0


async def test_a_background_task_is_outside_the_call(shop, client):
    async with client.transaction():
        await shop.http.post("/background")
    shop.gate.set()
    await until(lambda: shop.late)
    assert await shop.value() == 1


async def test_a_background_task_is_not_barred_by_the_connection_s_last_request(shop, client):
    # Reading a long body makes uvicorn hand the handler's context on to the next request.
    async with client.transaction():
        await shop.http.post("/upload", content=b"x" * 1_000_000)
    await shop.http.post("/upload")
    await until(lambda: shop.runs)
    assert shop.late is None


async def test_a_caught_timeout_dooms_although_the_service_finishes(shop, client):
    with pytest.raises(TransactionAborted, match="ReadTimeout"):
        async with client.transaction() as tx:
            with contextlib.suppress(httpx.ReadTimeout):
                await shop.http.post("/slow", timeout=httpx.Timeout(60, read=0.05))
            shop.gate.set()
            branches = shop.participant._host.branches.table
            await until(lambda: tx.id in branches and branches[tx.id].calls)
    assert await shop.value() == 0


async def test_a_cancelled_or_running_request_dooms(shop, client):
    for cancel in (True, False):
        shop.runs = 0
        with pytest.raises(TransactionAborted, match="ORPHAN_CALL"):
            async with client.transaction():
                request = asyncio.create_task(shop.http.post("/slow"))
                await until(lambda: shop.runs)
                if cancel:
                    request.cancel()
                    await asyncio.wait([request])
    shop.gate.set()
    await request
    assert await shop.value() == 0


async def test_a_retryable_abort_at_the_service_is_retried(shop, client):
    async def order():
        (await shop.http.post("/victim")).raise_for_status()

    await client.run(order)
    assert await shop.value() == 1


async def test_a_malformed_or_forged_header_runs_nothing_and_disturbs_nobody(
    shop, client, monkeypatch
):
    monkeypatch.setattr("participant_sdk._participant.joins._TICKET_WAIT_S", 0)
    async with client.transaction() as tx:
        real = tx.headers()[HEADER]
        await tx._local.settle()
        for values in ([""], ["nonsense"], [b"\xff"], [real, real], [f"1.{tx.id}.{'0' * 32}"]):
            response = await shop.bare.post("/add", headers=[(HEADER, value) for value in values])
            assert response.status_code == 400
        assert shop.runs == 0
        await shop.bare.post("/add", headers={"TxCoord-Context": real})
    assert (await shop.bare.post("/add", headers={HEADER: real})).status_code == 400
    assert (shop.runs, await shop.value()) == (1, 1)


async def test_a_replayed_header_runs_nothing_and_aborts(shop, client):
    with pytest.raises(TransactionAborted, match="used twice"):
        async with client.transaction() as tx:
            headers = tx.headers()
            statuses = [(await shop.bare.post("/add", headers=headers)).status_code for _ in "12"]
    assert (statuses, shop.runs, await shop.value()) == ([200, 409], 1, 0)


async def test_each_redirect_gets_a_header_of_its_own(shop, client):
    async with client.transaction():
        await shop.http.post("/redirect?to=/add", follow_redirects=True)
    with pytest.raises(TransactionAborted, match="ORPHAN_CALL"):
        async with client.transaction():
            await shop.http.post("/redirect?to=/add")
    assert await shop.value() == 1


async def test_a_redirect_to_another_host_carries_no_header(shop, client):
    async with serving(make_app(shop)) as other, client.transaction():
        path = f"/redirect?status=303&to=http://{other}/look"
        response = await shop.http.post(path, follow_redirects=True, headers={HEADER: "stale"})
    assert response.json() == [False, False]


async def test_the_blocking_transport_joins_and_dooms(shop, client):
    transport = TransactionTransport([shop.url], httpx.HTTPTransport(verify=False))
    with httpx.Client(transport=transport, base_url=shop.url, timeout=60) as http:
        async with client.transaction():
            await asyncio.to_thread(http.post, "/add")
        with pytest.raises(TransactionAborted, match="ReadTimeout"):
            async with client.transaction():
                with contextlib.suppress(httpx.ReadTimeout):
                    await asyncio.to_thread(
                        http.post, "/slow", timeout=httpx.Timeout(60, read=0.05)
                    )
    assert await shop.value() == 1


async def test_any_transport_can_account_for_its_call(shop, client):
    with pytest.raises(TransactionAborted, match="lost"):
        async with client.transaction():
            with contextlib.suppress(OSError), OutgoingCall() as call:
                await shop.bare.post("/add", headers=call.headers)
                raise OSError("lost")
    assert await shop.value() == 0


@pytest.mark.parametrize("fault", ["status", "body"])
async def test_the_caller_alone_dooms_when_a_proxy_spoils_a_good_reply(shop, client, fault):
    class Broken(httpx.AsyncByteStream):
        async def __aiter__(self):
            yield b"x"
            raise httpx.ReadError("cut")

    async def proxy(request):
        await shop.bare.post("/add", headers={HEADER: request.headers[HEADER]})
        if fault == "status":
            return httpx.Response(504, headers={"txcoord-failure": "not base64"})
        return httpx.Response(200, stream=Broken())

    transport = AsyncTransactionTransport("shop.test", httpx.MockTransport(proxy))
    with pytest.raises(TransactionAborted, match=r"504|cut"):
        async with client.transaction(), httpx.AsyncClient(transport=transport) as http:
            with contextlib.suppress(httpx.ReadError):
                await http.post("http://shop.test/")
    assert await shop.value() == 0


async def test_the_header_goes_only_to_named_hosts(client):
    names = [" Orders.Test ", "stock.test:8000", "HTTPS://pay.test/", "[::1]:81", "bücher.test"]
    expected = {
        "http://orders.test/a": True,
        "https://ORDERS.test.:443/a": True,
        "http://orders.test:8000/": False,
        "http://a.orders.test/": False,
        "http://orders.test.evil.test/": False,
        "http://orders.test@evil.test/": False,
        "http://stock.test:8000/": True,
        "http://stock.test/": False,
        "https://pay.test/": True,
        "http://pay.test/": False,
        "http://[::1]:81/": True,
        "http://xn--bcher-kva.test/": True,
    }
    echo = httpx.MockTransport(lambda request: httpx.Response(200, json=HEADER in request.headers))
    transport = AsyncTransactionTransport(names, echo)
    async with client.transaction() as tx, httpx.AsyncClient(transport=transport) as http:
        assert {url: (await http.get(url)).json() for url in expected} == expected
        assert (await http.get("http://evil.test/", headers=tx.headers())).json() is False
        tx.abort()


@pytest.mark.parametrize(
    "hosts", [[], [""], "*.test", "a.test,b.test", "a.test/v1", "ftp://a.test", "a:x", "u:p@a.test"]
)
def test_what_is_not_a_host_is_refused(hosts):
    with pytest.raises(ValueError, match="host"):
        TransactionTransport(hosts)


async def test_a_service_that_is_cut_off_answers_503(world):
    participant = await world.start(world.counter("shop"))
    participant.client._connection.timeout_s = 0.01
    await world.stop_daemon()
    await until(lambda: not participant.is_attached)
    transport = httpx.ASGITransport(TransactionMiddleware(None, participant))
    async with httpx.AsyncClient(transport=transport) as http:
        header = f"1.{'0' * 16}-{'0' * 12}-{'0' * 20}.{'0' * 32}"
        assert (await http.get("http://shop.test/", headers={HEADER: header})).status_code == 503


async def test_a_request_inherits_an_open_transaction_but_never_an_ended_one(client):
    seen = []

    async def app(*_):
        seen.append(current_transaction())

    middleware = TransactionMiddleware(app, Participant("idle"))
    async with client.transaction() as tx:
        await middleware({"type": "http", "method": "GET", "headers": []}, None, None)
        leaked = contextvars.copy_context()
    await asyncio.create_task(
        middleware({"type": "http", "method": "GET"}, None, None), context=leaked
    )
    assert seen == [tx, None]


async def test_a_websocket_with_the_header_is_refused():
    sent = asyncio.Queue()
    scope = {"type": "websocket", "headers": [(HEADER.encode(), b"any")]}
    await TransactionMiddleware(None, Participant("idle"))(scope, None, sent.put)
    assert sent.get_nowait()["type"] == "websocket.close"


async def test_a_service_can_require_the_header_of_what_may_write(shop, client):
    app = TransactionMiddleware(make_app(shop), shop.participant, require_header=True)
    async with serving(app) as host:
        refused = await shop.bare.post(f"http://{host}/add")
        assert (refused.status_code, HEADER in refused.text, shop.runs) == (428, True, 0)
        assert (await shop.bare.get(f"http://{host}/look")).status_code == 200
        async with client.transaction() as tx:
            await shop.bare.post(f"http://{host}/add", headers=tx.headers())
    assert await shop.value() == 1


async def test_a_function_can_say_which_requests_need_the_header(shop):
    app = TransactionMiddleware(
        make_app(shop), shop.participant, require_header=lambda scope: scope["path"] != "/look"
    )
    async with serving(app) as host:
        replies = [await shop.bare.post(f"http://{host}{path}") for path in ("/add", "/look")]
    assert [reply.status_code for reply in replies] == [428, 200]


async def test_a_service_that_ignores_the_header_stops_the_commit(shop, client):
    async with serving(make_app(shop)) as host:
        transport = AsyncTransactionTransport(host, httpx.AsyncHTTPTransport(verify=False))
        async with httpx.AsyncClient(transport=transport) as http:
            with pytest.raises(TransactionAborted, match="reached no participant") as raised:
                await client.run(lambda: http.post(f"http://{host}/look"))
    assert not raised.value.retryable


async def test_a_stream_that_breaks_under_http_middleware_dooms(shop, client):
    app = make_app(shop)
    app.middleware("http")(lambda request, call_next: call_next(request))
    async with serving(TransactionMiddleware(app, shop.participant)) as host:
        with pytest.raises(TransactionAborted, match="ValueError"):
            async with client.transaction() as tx:
                await shop.bare.post(f"http://{host}/stream?then=raise", headers=tx.headers())
    assert await shop.value() == 0


async def test_an_exception_that_cannot_be_printed_dooms(shop, client):
    app = FastAPI()

    @app.post("/")
    async def handler():
        raise Unprintable

    async with serving(TransactionMiddleware(app, shop.participant)) as host:
        with pytest.raises(TransactionAborted, match="APPLICATION_ERROR"):
            async with client.transaction() as tx:
                reply = await shop.bare.post(f"http://{host}/", headers=tx.headers())
    assert reply.status_code == 500
    with pytest.raises(TransactionAborted, match="Unprintable"):
        async with client.transaction():
            with contextlib.suppress(Unprintable), OutgoingCall():
                raise Unprintable
