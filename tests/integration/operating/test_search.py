"""Did this order go through? `txcoord show` and the status page ask the same search."""

import aiohttp
import httpx
import pytest

from coordinator.core.base import scopes
from participant_sdk import Call, Client, Command
from participant_sdk.integrations.asgi import IdempotencyMiddleware
from tests.integration.operating.console import cli
from tests.support.secured import SecuredWorld
from tests.support.waiting import until
from txcoord.wire.limits import MAX_SHOWN_KEY_BYTES, abridged

WRITE = [Call("a", "set", {"value": 1})]


@pytest.fixture
async def world(tmp_path):
    world = SecuredWorld(tmp_path)
    await world.start_daemon()
    await world.start(await world.counter_of("a"))
    await world.token("eye", "monitor")
    yield world
    await world.close()


@pytest.fixture
async def client(world):
    return await world.client_of("shop")


async def show(world, *words):
    result = await cli(world, "show", *words, token=world.tokens["eye"])
    return result.exit_code, " ".join(result.output.split())


async def test_an_operation_id_is_found_under_any_identity_and_namespace(world):
    token = await world.token("shop")
    async with Client(world.address, token=token, namespace="billing") as billing:
        await billing.transact(WRITE, operation_id="order-1")
    await world.settled()
    await world.revoke(token)
    await world.start_daemon()
    for text in ("order-1", " order-1\t", "billing/order-1", "ORDER-1"):
        code, shown = await show(world, text)
        assert code == 0 and "Decision: commit Operation: billing/order-1 Begun by: shop" in shown
        assert ("letter case" in shown) == (text == "ORDER-1")
        assert ("in a namespace" in shown) == (text != "billing/order-1")


async def test_ids_that_look_alike_are_never_mistaken_for_each_other(world, client):
    other = await world.client_of("other")
    await client.transact(WRITE, operation_id="order-1")
    await other.transact(WRITE, operation_id="order-1")
    await other.transact(WRITE, operation_id="ORDER-1")
    code, shown = await show(world, "order-1")
    assert code == 1 and 'order-1 by "other"' in shown and 'order-1 by "shop"' in shown
    assert "ORDER-1" not in shown
    assert "Begun by: shop" in (await show(world, "order-1", "--identity", "shop"))[1]
    assert "Operation: ORDER-1" in (await show(world, "ORDER-1"))[1]


async def test_an_attempt_that_is_still_open_is_found(world):
    async with (
        Client(world.address, token=await world.token("shop"), namespace="new") as client,
        client.transaction(operation_id="order-1", request=None),
    ):
        await client.call("a", "set", value=1)
        assert "State: active" in (await show(world, "order-1"))[1]


async def test_a_saga_is_found_and_shows_its_data_to_no_operator(world, client):
    steps = [Command("a", "add", {"amount": 4242424242, "then_raise": True}, compensate="add")]
    saga = await client.start_saga(steps, operation_id="trip-1")

    async def has_ended():
        return "Status: compensated" in (await show(world, "trip-1"))[1]

    await until(has_ended)
    for text in ("trip-1", saga.id.upper()):
        code, shown = await show(world, text)
        assert code == 0 and "Begun by: shop" in shown and "ValueError" in shown
        assert "4242424242" not in shown and "a refuses" not in shown
    admins = (await cli(world, "sagas", "show", "trip-1", token=world.admin)).output
    assert "a refuses" in admins and "4242424242" not in admins
    await world.token("other")
    for words in (["show"], ["sagas", "show"]):
        refused = await cli(world, *words, "trip-1", token=world.tokens["other"])
        assert refused.exit_code == 1 and saga.id not in refused.output


@pytest.mark.parametrize(("service", "options"), [("a", []), ("web", ["--service", "web"])])
async def test_an_idempotency_key_is_found_with_its_caller(world, client, service, options):
    async def api(scope, receive, send):
        await client.call("a", "set", value=1)
        await send({"type": "http.response.start", "status": 201, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    app = IdempotencyMiddleware(api, client, caller=lambda _: "ann", service=service)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        await http.post("http://shop/orders", headers={"Idempotency-Key": "K-1"})
    assert "also give its caller" in (await show(world, "K-1"))[1]
    assert "Decision: commit" in (await show(world, '"K-1"', "--caller", "ann", *options))[1]
    assert (await show(world, "K-1", "--caller", "bob", *options))[0] == 1


async def test_no_record_comes_with_the_reasons_to_doubt_it(world, client, monkeypatch):
    code, shown = await show(world, "order-1")
    assert code == 1 and "No commit is on record" in shown and "kept for 24 hours" in shown
    assert "knows of nothing earlier" in shown and "Warning" not in shown
    assert "once it is delivered" in (await show(world, f"saga-{0:012}-{0:020}"))[1]
    monkeypatch.setattr(scopes, "MAX_PER_IDENTITY", 2)
    for user in range(3):
        await client.transact(WRITE, operation_id=f"user-{user}/order-{user}")
    assert len(world.core.scopes.known) == 2
    assert "too many namespaces" in (await show(world, "order-2"))[1]
    assert (await show(world, "user-2/order-2"))[0] == 0
    await world.start_daemon(restored=True)
    assert "Warning: This log was restored" in (await show(world, "order-9"))[1]


async def test_a_bad_id_is_refused_as_plain_text(world):
    headers = {"Authorization": f"Bearer {world.admin}"}
    for query in ("", "%20", "%00", "x" * 999, "x&caller=%00", "shop%1Forder-1"):
        url = f"http://{world.daemon.http_address}/search.json?id={query}"
        async with aiohttp.request("GET", url, headers=headers) as response:
            assert (response.status, response.content_type) == (400, "text/plain")


def test_keys_too_long_to_report_whole_stay_distinct():
    first, second = (abridged("é" * 400 + middle + "é" * 400) for middle in "ab")
    assert first != second and len(first.encode()) <= MAX_SHOWN_KEY_BYTES
    assert abridged(first) == first
