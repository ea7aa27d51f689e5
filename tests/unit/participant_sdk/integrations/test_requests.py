"""The adapter for `requests`, against servers of the test's own."""

import asyncio
import contextlib
import contextvars
from types import SimpleNamespace

import pytest
import requests
from fastapi import Request
from fastapi.responses import RedirectResponse

from participant_sdk import TransactionAborted, TransactionNotAllowed, TransactionOption
from participant_sdk.integrations.asgi import TransactionMiddleware
from participant_sdk.integrations.requests import TransactionAdapter
from tests.unit.participant_sdk.integrations.asgi.test_transaction import make_app, serving


@pytest.fixture
async def shop(world, client):
    shop = SimpleNamespace(runs=0, gate=asyncio.Event(), strangers=[])
    shop.participant = await world.start(world.counter("shop"))
    shop.value = lambda: client.call("shop", "get")
    app = make_app(shop)

    @app.post("/moved")
    async def moved(to: str, status: int):
        return RedirectResponse(to, status)

    @app.api_route("/stranger", methods=["GET", "POST"])
    async def stranger(request: Request):
        shop.strangers.append("txcoord-context" in request.headers)

    async with serving(TransactionMiddleware(app, shop.participant)) as host, serving(app) as other:
        shop.url, shop.other = f"http://{host}", f"http://{other}/stranger"
        with requests.Session() as shop.http:
            shop.http.trust_env = False
            shop.http.mount(shop.url, TransactionAdapter())

            def post(path, **options):
                url = shop.url + path if path.startswith("/") else path
                return asyncio.to_thread(shop.http.post, url, **options)

            shop.post = post
            yield shop
            shop.gate.set()


async def test_requests_commit_with_their_transaction(shop, client):
    async with client.transaction():
        await shop.post("/add?status=204")
        await shop.post("/moved", params={"to": "/add", "status": 307})
        streamed = await shop.post("/stream", stream=True)
        assert await asyncio.to_thread(streamed.raw.read) == b"xxx"
        (await shop.post("/add", stream=True)).close()
    assert await shop.value() == 4
    await shop.post(shop.other)
    assert shop.strangers == [False]


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/add?status=404", {}),
        ("/slow", {"timeout": 0.2}),
        ("/stream", {"stream": True}),
        ("/stream?chunk_bytes=2000000&then=raise", {}),
        ("/moved?to=/add&status=307", {"allow_redirects": False}),
    ],
)
async def test_a_request_that_did_not_end_well_aborts_even_if_caught(shop, client, path, options):
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            await shop.post("/add")
            with contextlib.suppress(requests.RequestException):
                await shop.post(path, **options)
    shop.gate.set()
    assert await shop.value() == 0


async def test_a_retryable_cause_reaches_run(shop, client):
    async def work() -> None:
        (await shop.post("/victim")).raise_for_status()

    await client.run(work)
    assert await shop.value() == 1


@pytest.mark.parametrize("way", ["directly", "by a redirect", "by a longer port"])
async def test_a_write_to_another_host_is_refused(shop, client, way):
    if way == "by a longer port":
        shop.http.mount(shop.other.removesuffix("/stranger")[:-1], TransactionAdapter())
    with pytest.raises(TransactionNotAllowed):
        async with client.transaction():
            if way == "by a redirect":
                await shop.post("/moved", params={"to": shop.other, "status": 307})
            else:
                await shop.post(shop.other)
    assert shop.strangers == []


async def test_other_hosts_may_be_read_or_left_out_and_never_get_the_header(shop, client):
    async with client.transaction():
        await shop.post("/moved", params={"to": shop.other, "status": 303})
        async with client.transaction(TransactionOption.SUPPRESS):
            await shop.post(shop.other)
    assert shop.strangers == [False, False]


async def test_a_prepared_request_cannot_be_sent_from_outside(shop, client):
    with pytest.raises(TransactionNotAllowed):
        async with client.transaction():
            prepared = shop.http.prepare_request(requests.Request("POST", f"{shop.url}/add"))
            await asyncio.to_thread(contextvars.Context().run, shop.http.send, prepared)
    assert shop.runs == 0


async def test_it_cannot_be_mounted_on_every_host(shop):
    shop.http.mount("http://", TransactionAdapter())
    with pytest.raises(ValueError, match="is not a host"):
        await shop.post("/add")
