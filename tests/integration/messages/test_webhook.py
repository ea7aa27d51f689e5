import json

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from participant_sdk import (
    Call,
    InvalidRequest,
    SagaCompensated,
    SagaEventKind,
    TransactionNotAllowed,
    TransactionOption,
)
from participant_sdk.integrations.webhook import offer_endpoint
from tests.integration.messages.failures import first_failure
from tests.support.waiting import until


class Provider:
    """Gives the `answers` in turn, and then 200. None hangs up."""

    def __init__(self):
        self.answers, self.requests, self.bodies = [], [], []

    async def handle(self, request):
        self.requests.append(request)
        self.bodies.append(await request.read())
        answer = self.answers.pop(0) if self.answers else web.json_response({"id": "ch-1"})
        if answer is None:
            request.transport.abort()
        return web.Response() if answer is None else answer

    def keys(self):
        return [request.headers["Idempotency-Key"] for request in self.requests]


@pytest.fixture
async def provider(world):
    provider = Provider()
    async with (
        RawTestServer(provider.handle, host="127.0.0.1") as server,
        httpx.AsyncClient(follow_redirects=True, trust_env=False) as provider.http,
    ):
        base, payments = f"http://127.0.0.1:{server.port}", world.participant("payments")
        url, undo_url = base + "/{shop}/charges?key=s3cret&note={note}", base + "/{shop}/refunds"
        offer_endpoint(payments, "charge", provider.http, url, undo_url=undo_url)
        await world.start(payments)
        yield provider


def charge(**arguments):
    arguments = {"shop": 7, "note": "tea", "body": {"cents": 900}} | arguments
    return Call("payments", "charge", arguments)


async def test_an_unknown_answer_is_repeated_with_the_same_key(provider, client):
    moved = web.Response(status=307, headers={"Location": "/elsewhere"})
    unknown = [None, moved, *(web.Response(status=s) for s in (401, 404, 409, 429, 500))]
    sagas = []
    for answer in unknown:
        provider.answers = [answer]
        sagas.append(await client.start_saga([charge()]))
        assert await sagas[-1].result() == [{"id": "ch-1"}]
        assert (await sagas[-1].report()).history[0].kind is SagaEventKind.UNKNOWN
    keys = provider.keys()
    assert keys[::2] == keys[1::2] and len(set(keys)) == len(unknown)
    assert {request.path for request in provider.requests} == {"/7/charges"}
    assert {json.loads(body)["cents"] for body in provider.bodies} == {900}


async def test_a_declined_step_is_not_undone_but_the_one_before_is(provider, client):
    provider.answers = [web.Response(), web.Response(status=402, text="s3cret")]
    saga = await client.start_saga([charge(), charge(shop=8)])
    with pytest.raises(
        SagaCompensated, match=r'Declined: The endpoint of "charge" answered 402\.$'
    ):
        await saga.result()
    assert [r.path for r in provider.requests] == ["/7/charges", "/8/charges", "/7/refunds"]
    assert provider.requests[2].headers["Undoes-Idempotency-Key"] == provider.keys()[0]
    assert len(set(provider.keys())) == 3


async def test_a_step_that_is_declined_after_an_unknown_answer_is_undone(provider, client):
    provider.answers = [None, web.Response(status=400)]
    with pytest.raises(SagaCompensated):
        await (await client.start_saga([charge()])).result()
    assert provider.requests[-1].path == "/7/refunds"


async def test_a_success_counts_whatever_its_body(provider, client):
    unkept = ["", "ok", json.dumps("x" * 70_000), "[" * 5000, "[" * 300 + "]" * 300, '"\\ud800"']
    odd = ['{"a\\u0000": "\\u0000"}', "9" * 40, "9" * 5000, "1e999", "NaN"]
    for text in unkept + odd:
        provider.answers, provider.requests = [web.Response(text=text)], []
        results = await (await client.start_saga([charge()])).result()
        assert len(provider.requests) == 1, text[:20]
        assert results == [None] or text in odd


async def test_the_clients_own_params_are_added_to_the_query(provider, client):
    provider.http.params = {"version": "2"}
    await (await client.start_saga([charge()])).result()
    assert dict(provider.requests[0].query) == {"version": "2", "key": "s3cret", "note": "tea"}


async def test_a_callers_text_stays_in_its_place_in_the_url(provider, client):
    text = "../a/@b?c=d&key=e#f%2F{shop}\r\nX: é"
    await (await client.start_saga([charge(shop=text, note=text)])).result()
    [request] = provider.requests
    assert request.rel_url.parts == ("/", text, "charges")
    assert list(request.query.items()) == [("key", "s3cret"), ("note", text)]


async def test_arguments_cannot_choose_another_path_or_host(provider, client):
    for arguments in ({"shop": ".."}, {"shop": "."}, {"shop": ""}, {"url": "/"}, {"headers": {}}):
        with pytest.raises(InvalidRequest):
            await client.start_saga([charge(**arguments)])
    assert provider.requests == []


def test_a_url_needs_a_fixed_host_and_plain_fields():
    for url in [
        "{url}",
        "/s3cret",
        "http://{host}/s3cret",
        "http://127.0.0.1{rest}",
        "http://127.0.0.1:{port}/",
        "http://127.0.0.1/s3cret/{a.b}",
        "http://127.0.0.1/{}",
        "http://127.0.0.1/{a!r}",
        "http://127.0.0.1/{body}",
    ]:
        for urls in ({"url": url}, {"url": "http://127.0.0.1", "undo_url": url}):
            with pytest.raises(ValueError, match='URL of "hook"') as raised:
                offer_endpoint(None, "hook", None, **urls)
            assert "s3cret" not in str(raised.value)


async def test_an_error_does_not_quote_a_header(provider, client):
    # A token that was read from a file, with its newline. httpx quotes it in its error.
    provider.http.headers["Authorization"] = "Bearer s3cret\n"
    message = await first_failure(await client.start_saga([charge()]))
    assert message == 'The endpoint of "charge" did not confirm: LocalProtocolError.'


async def test_an_enqueued_call_that_is_declined_is_kept_and_sent_again(provider, client):
    provider.answers = [web.Response(status=400)]
    async with client.transaction() as transaction:
        transaction.enqueue(charge())
    await until(lambda: len(provider.requests) == 2)
    assert len(set(provider.keys())) == 1


async def test_a_direct_call_sends_nothing(provider, client):
    with pytest.raises(TransactionNotAllowed, match=r"tx\.enqueue"):
        async with client.transaction(TransactionOption.CREATE):
            await client.call("payments", "charge", shop=7, note="tea")
    assert provider.requests == []
