"""Did this order go through? `txcoord show` and the status page ask the same search."""

import asyncio

import aiohttp
import httpx
import pytest

from coordinator import core
from coordinator.core.base import scopes
from coordinator.core.operating import search
from participant_sdk import Call, Client, Command, Wait
from participant_sdk.integrations.asgi import IdempotencyMiddleware
from tests.integration.operating.console import cli
from tests.support.secured import SecuredWorld
from tests.support.waiting import until
from txcoord.v1.monitor_pb2 import SearchRequest, SearchResponse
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
    await until(lambda: not world.core.confirmations.pending)
    assert len(world.core.scopes.known) == 2
    assert "too many namespaces" in (await show(world, "order-2"))[1]
    assert (await show(world, "user-2/order-2"))[0] == 0
    await world.start_daemon(restored=True)
    assert "Warning: This log was restored" in (await show(world, "order-9"))[1]


async def test_a_log_that_lists_no_scopes_is_searched_under_revoked_tokens(world, client):
    # Version 0.1 wrote none.
    world.core.scopes.note = lambda _: None
    await client.transact(WRITE, operation_id="order-1")
    await world.settled()
    await world.revoke(world.tokens["shop"])
    await world.start_daemon()
    assert "Operation: order-1 Begun by: shop" in (await show(world, "order-1"))[1]


async def test_a_partial_answer_warns_even_if_it_found_something(world, client, monkeypatch):
    await client.transact(WRITE, operation_id="ORDER-1")
    await world.start_daemon(restored=True)
    assert "Warning" not in (await show(world, "ORDER-1"))[1]
    assert "Warning: This log was restored" in (await show(world, "order-1"))[1]
    monkeypatch.setattr(search, "MAX_NAMES", 2)
    for text, code in (("ORDER-1", 0), ("order-1", 1)):
        ended, shown = await show(world, text)
        assert ended == code and "cut short" in shown


async def test_unused_namespaces_make_room_and_unfinished_work_is_still_found(
    world, client, monkeypatch
):
    monkeypatch.setattr(scopes, "MAX_PER_IDENTITY", 3)
    await client.start_saga([Wait("paid")], operation_id="trips/trip-1")
    slow = await world.start(await world.counter_of("slow"))
    slow.resource.commit = lambda _: asyncio.sleep(0, {})
    await client.transact([Call("slow", "set", {"value": 1})], operation_id="late/order-1")
    slow._runner._is_busy = lambda: False
    await world.stop(slow)
    for user in range(2):
        await client.transact(WRITE, operation_id=f"user-{user}/cart")
    await until(lambda: len(world.core.confirmations.pending) == 1)
    assert "too many namespaces" in (await show(world, "order-2"))[1]

    world.core.clock._origin_s -= 3 * world.core.settings.operation_retention_s
    await client.transact(WRITE, operation_id="billing/order-2")
    await world.start_daemon()
    assert world.core.scopes.known == ["shop\x1fbilling/"]
    assert "Warning" not in (await show(world, "order-3"))[1]
    assert "Status: running" in (await show(world, "trip-1"))[1]
    for text in ("order-1", "order-2"):
        assert "Decision: commit" in (await show(world, text))[1]
    await world.start(world.counter("slow"))
    await until(lambda: not world.core.confirmations.pending)
    assert "Decision: commit" in (await show(world, "order-1"))[1]


async def test_only_a_few_searches_read_the_log_at_once(world):
    command, epoch = core.Command(SearchRequest(text="order-1")), world.daemon.engine.epoch
    *answers, last = await asyncio.gather(*(epoch.command(command) for _ in range(9)))
    assert "Too many searches" in last.message
    answers.append(await epoch.command(command))
    assert all(isinstance(answer, SearchResponse) for answer in answers)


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
