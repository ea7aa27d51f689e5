"""A request that may write is part of its transaction, or is refused."""

import asyncio
import contextlib
import inspect
from unittest import mock

import httpx
import pytest

from participant_sdk import (
    TransactionAborted,
    TransactionEnded,
    TransactionNotAllowed,
    TransactionOption,
)
from participant_sdk.integrations.httpx import AsyncTransactionTransport, TransactionTransport

HEADER = "txcoord-context"
NAMED = "http://127.0.0.1:8000"


class Wire(httpx.MockTransport):
    """Notes where each request went, and whether it had the header."""

    def __init__(self):
        super().__init__(self._answer)
        self.seen = []

    def _answer(self, request):
        self.seen.append((request.url.netloc.decode(), HEADER in request.headers))
        to = request.url.params.get("to")
        return httpx.Response(307, headers={"location": to}) if to else httpx.Response(200)


class Around(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Stands for a transport that retries or traces."""

    def __init__(self, inner):
        self.inner = inner

    def handle_request(self, request):
        return self.inner.handle_request(request)

    async def handle_async_request(self, request):
        return await self.inner.handle_async_request(request)


ROUTES = {
    "transport": lambda ours, wire: {"transport": ours},
    "mounted past it": lambda ours, wire: {"transport": ours, "mounts": {"http://": wire}},
    "only mounted": lambda ours, wire: {"transport": wire, "mounts": {NAMED: ours}},
    "wrapped": lambda ours, wire: {"transport": Around(ours), "mounts": {"all://": wire}},
    "unmounted": lambda ours, wire: {"transport": ours, "mounts": {"all://": None}},
}


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
def http(wire):
    return httpx.AsyncClient(transport=AsyncTransactionTransport(NAMED, wire))


@pytest.fixture(params=["async", "blocking"])
def make_sender(request, wire):
    def make(route="transport", hosts="127.0.0.1:8000"):
        if request.param == "async":
            options = ROUTES[route](AsyncTransactionTransport(hosts, wire), wire)
            return httpx.AsyncClient(follow_redirects=True, **options).request
        options = ROUTES[route](TransactionTransport(hosts, wire), wire)
        http = httpx.Client(follow_redirects=True, **options)
        return lambda *arguments, **more: asyncio.to_thread(http.request, *arguments, **more)

    return make


async def is_refused(client, send, *arguments, **options):
    with pytest.raises(TransactionAborted, match="was not sent"):
        async with client.transaction():
            with pytest.raises(TransactionNotAllowed, match="SUPPRESS") as raised:
                await send(*arguments, **options)
    return str(raised.value)


async def test_a_write_to_an_unnamed_host_is_refused_and_dooms(client, wire, make_sender):
    for method in ("POST", "PUT", "PATCH", "DELETE", "MKCOL"):
        text = await is_refused(client, make_sender(hosts="127.0.0.1"), method, NAMED)
        assert NAMED in text
    text = await is_refused(client, make_sender(), "POST", "http://u:secret@localhost:8000/?secret")
    assert "secret" not in text
    await is_refused(
        client, make_sender(), "GET", "http://a.test", headers={"upgrade": "websocket"}
    )
    assert wire.seen == []


@pytest.mark.parametrize("route", ROUTES)
async def test_no_mount_leads_around_the_transaction(client, wire, make_sender, route):
    send = make_sender(route)
    await is_refused(client, send, "POST", "http://other.test")
    async with client.transaction() as tx:
        await send("POST", NAMED)
        await send("GET", "http://other.test", headers=tx.headers())
        tx.abort()
    assert wire.seen == [("127.0.0.1:8000", True), ("other.test", False)]


async def test_a_write_is_not_redirected_to_an_unnamed_host(client, wire, make_sender):
    await is_refused(client, make_sender(), "POST", f"{NAMED}/?to=http://other.test/")
    assert wire.seen == [("127.0.0.1:8000", True)]


async def test_reads_and_declared_effects_go_to_any_host(world, client, wire, make_sender):
    send = make_sender()
    mail = world.participant("mail")

    @mail.method(external=True)
    async def declared() -> None:
        await send("POST", "http://other.test")

    @mail.method
    async def undeclared() -> None:
        await send("POST", "http://other.test")

    await world.start(mail)
    await send("POST", "http://other.test")
    async with client.transaction():
        await send("GET", "http://other.test")
        async with client.transaction(TransactionOption.SUPPRESS):
            await send("POST", "http://other.test")
        await client.call("mail", "declared")
    with pytest.raises((TransactionNotAllowed, TransactionAborted), match="was not sent"):
        await client.call("mail", "undeclared")
    assert wire.seen == [("other.test", False)] * 4


async def test_a_client_without_the_transport_is_left_alone(client, wire):
    async with client.transaction():
        await httpx.AsyncClient(transport=wire).post("http://other.test")
    assert wire.seen == [("other.test", False)]


@pytest.mark.parametrize("how", ["post", "request", "built"])
async def test_a_write_that_an_outside_task_sends_is_refused_and_dooms(client, wire, http, how):
    jobs = asyncio.Queue()

    async def work():
        job = await jobs.get()
        await (http.send(job) if how == "built" else job)

    worker = asyncio.create_task(work())
    make = {"request": http.request, "built": http.build_request}.get(how)
    with pytest.raises(TransactionAborted, match="outside"):
        async with client.transaction():
            jobs.put_nowait(make("POST", NAMED) if make else http.post(NAMED))
            with pytest.raises(TransactionNotAllowed):
                await worker
    assert wire.seen == []


async def test_a_built_request_may_be_sent_under_suppress_or_afterwards(client, wire, http):
    async with client.transaction():
        request = http.build_request("POST", NAMED)
        async with client.transaction(TransactionOption.SUPPRESS):
            await http.send(request)
    await http.send(request)
    assert wire.seen == [("127.0.0.1:8000", False)] * 2


@pytest.mark.parametrize("url", [NAMED, "http://other.test"])
async def test_a_write_that_has_not_begun_stops_the_commit(client, wire, http, url):
    with pytest.raises(TransactionAborted, match="ORPHAN_CALL"):
        async with client.transaction():
            late = asyncio.create_task(http.post(url))
    with contextlib.suppress(TransactionEnded):
        await late
    assert wire.seen == []


async def test_the_client_s_methods_can_still_be_inspected_and_mocked(http):
    assert inspect.iscoroutinefunction(http.post)
    for target in (http, httpx.AsyncClient):
        with mock.patch.object(target, "post", return_value="mocked"):
            assert await http.post(NAMED) == "mocked"
