"""The status page, in a browser."""

import asyncio
import contextlib
import json
import shlex

import msgspec
import pytest
import pytest_asyncio
from playwright.async_api import expect

from coordinator.core import Stats
from coordinator.server.certificates import Certificates, spell_time
from coordinator.server.web import pages, samples
from participant_sdk import Call, Command, Tls, TransactionAborted
from tests.integration.failover.site import get
from tests.integration.operating.browser import chromium
from tests.integration.operating.console import cli, die_prepared
from tests.integration.sagas.desk import Desk
from tests.support.secured import Authority, SecuredWorld
from tests.support.waiting import PATIENCE_S, until
from tests.support.world import World
from txcoord.wire import http_keys

# The tests share one browser, and so one loop.
pytestmark = pytest.mark.asyncio(loop_scope="module")
fixture = pytest_asyncio.fixture(loop_scope="module")

MARKUP = "<img src=x onerror=alert(1)>"
WRITE = [Call("a", "set", {"value": 1})]
HURRY = "{ const real = setTimeout; setTimeout = (call, ms) => real(call, Math.min(ms, 200)); }"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@fixture
async def page(browser, monkeypatch):
    monkeypatch.setattr(pages, "_FRESH_S", 0)
    async with await browser.new_context() as context:
        await context.add_init_script(HURRY)
        page, errors = await context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        yield page
        assert errors == []


@fixture
async def world(tmp_path):
    world = World(tmp_path)
    await world.start_daemon()
    yield world
    await world.close()


@fixture
async def secured(tmp_path):
    world = SecuredWorld(tmp_path)
    await world.start_daemon()
    yield world
    await world.close()


async def visit(page, world, query=""):
    return await page.goto(f"http://{world.daemon.http_address}/{query}")


async def shows(page, *texts):
    """Not by `expect`, which waits up to a second between two looks."""
    shown = ""

    async def has_all():
        nonlocal shown
        shown = " ".join((await page.inner_text("body")).split())
        return all(text in shown for text in texts)

    try:
        await until(has_all, PATIENCE_S / 2)
    finally:
        assert all(text in shown for text in texts), shown


async def enter(page, field, text):
    await page.fill(field, text)
    await page.press(field, "Enter")


async def contend(world, client, *keys):
    async def are_counted():
        writes = [Call("a", "set", {"value": 1, "key": key}) for key in keys]
        await asyncio.gather(*(client.send(write) for write in writes * 15))
        top = world.core.deadlocks.contention.top(9, world.core.clock.now_s)
        return all(any(key in counted for (_, counted), _ in top) for key in keys)

    await until(are_counted, 20)


async def test_a_fresh_daemon_says_where_to_attach_and_allows_nothing_from_outside(page, world):
    policy = (await visit(page, world)).headers["content-security-policy"]
    assert ("default-src 'none'" in policy, "unsafe" in policy) == (True, False)
    version = (await cli(world, "--version")).stdout.split()[-1]
    await shows(page, f"TXCOORD_ADDRESS={world.address}", f"txcoord {version}")
    await world.stop_daemon()
    await shows(page, "unreachable", "does not answer")


async def test_the_page_says_when_the_certificate_expires(browser, tmp_path):
    authority = Authority(tmp_path)
    certificates = Certificates(*authority.issue("daemon"))
    world = SecuredWorld(tmp_path, Tls(ca_file=authority.cert), certificates=certificates)
    await world.start_daemon()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(world.close)
        page = await stack.enter_async_context(await browser.new_page(ignore_https_errors=True))
        await page.goto(f"https://{world.daemon.http_address}/")
        await enter(page, "#token", world.admin)
        await shows(page, f"certificate expires {spell_time(certificates.validity().end_s)}")


async def test_search_with_tokens_on_says_whose_it_is_and_keeps_errors_for_admins(page, secured):
    await secured.start(await secured.counter_of("a"))
    shop, other = await secured.client_of("shop"), await secured.client_of("other")
    await shop.transact(WRITE, operation_id="order-1")
    await other.start_saga([Command("a", "set", {"value": 1}, compensate=None)], operation_id="x")
    await shop.transact(WRITE, operation_id="x")
    with pytest.raises(ValueError, match="card"):
        async with shop.transaction() as failed:
            raise ValueError("card number")
    await visit(page, secured)
    await enter(page, "#token", await secured.token("eye", "monitor"))
    await enter(page, "#id", " order-1 ")
    await shows(page, "It committed", "Begun by shop")
    await enter(page, "#id", "x")
    await page.locator("tr", has_text="other").get_by_role("link").click()
    await shows(page, "Every step happened", "Begun by other")
    await enter(page, "#id", "order-2")
    await shows(page, "No commit is on record", "kept for 24 hours")
    await enter(page, "[name=caller]", "ann")
    await shows(page, "Caller ann", "its exact caller")
    await enter(page, "#id", failed.id.upper())
    await shows(page, "It did not commit")
    assert "card number" not in await page.content()
    await secured.revoke(secured.tokens["eye"])
    await enter(page, "#token", secured.admin)
    await shows(page, "card number")


async def test_a_key_is_found_by_a_caller_typed_while_the_page_updates(page, world):
    await world.start(world.counter("a"))
    client = await world.client()
    await client.transact(WRITE, operation_id=http_keys.operation_id("a", "ann", "K-1"))
    await world.start_daemon(restored=True)
    await visit(page, world, "?id=K-1")
    await shows(page, "No commit is on record", "This log was restored")
    await page.fill("[name=caller]", "an")
    # The second question is asked only after the first answer has been shown.
    for _ in range(2):
        await page.wait_for_event("request")
    await page.keyboard.type("n\n")
    await shows(page, "It committed")


async def test_a_prompt_says_why_and_asks_once(page, secured):
    await visit(page, secured)
    await shows(page, "This coordinator needs a token")
    await enter(page, "#token", await secured.token("shop"))
    await shows(page, 'It needs the role admin or monitor, and "shop" has client')
    await enter(page, "#token", "pässword €")
    await shows(page, "The token is wrong")
    await enter(page, "#token", f" {await secured.token('eye', 'monitor')} ")
    await shows(page, "Throughput")
    refusals = secured.daemon.engine.stats.refusals
    before = refusals.total()
    await secured.revoke(secured.tokens["eye"])
    await shows(page, "revoked")
    text = await page.inner_text("body")
    assert "unreachable" not in text and "Throughput" not in text
    # Each of these timers lasts as long as the page waits between two questions.
    for _ in range(3):
        await page.evaluate("new Promise((done) => setTimeout(done, 200))")
    assert refusals.total() - before <= 1
    await enter(page, "#token", secured.admin)
    await shows(page, "Throughput")


async def test_updates_keep_focus_selection_and_scrolling(page, world):
    name = "b `x`  y"
    await world.start(world.counter("a"))
    client = await world.client()
    [transaction_id] = await die_prepared(world, client, name)
    await page.set_viewport_size({"width": 1280, "height": 300})
    await visit(page, world)
    link = page.get_by_role("link", name=transaction_id)
    await link.focus()
    top = (await link.bounding_box())["y"]
    assert await page.evaluate("scrollY") > 0
    await world.stop(await world.start(world.counter("a-gone")))
    await shows(page, '"a-gone" is not attached')
    await expect(link).to_be_focused()
    assert (await link.bounding_box())["y"] == pytest.approx(top, abs=2)

    await link.press("Enter")
    await page.locator("code", has_text="retire").click()
    selected = await page.evaluate("String(getSelection())")
    assert shlex.split(selected) == ["txcoord", "participants", "retire", name]
    await shows(page, "`txcoord recover URL`")
    timeline = page.locator("section", has_text="Timeline")
    await expect(timeline).not_to_have_text(await timeline.text_content())
    assert await page.evaluate("String(getSelection())") == selected
    await world.start(world.counter(name))
    await shows(page, "Nothing is left to do")
    assert "retire" not in await page.inner_text("main")


async def test_a_stuck_saga_and_a_stuck_call_show_in_full_with_a_way_out(page, world):
    await world.start_daemon(confirmation_retry_limit=1)
    desk, client = Desk(world, "desk"), await world.client()
    await world.start(desk.participant)
    desk.script["do b"] = [ValueError("sold out")]
    desk.script["undo a"] = desk.script["do c"] = [ValueError(MARKUP)] * 999
    saga = await client.start_saga([desk.step("a"), desk.step("b")], operation_id="trip")
    async with client.transaction() as transaction:
        transaction.enqueue(Call("desk", "do", {"what": "c"}), order_key="line-1")
    for row, texts, verb, end in (
        (
            "trip",
            (saga.id, '{"what":"b"}', "undo 0: desk.undo", "sold out"),
            "mark-done",
            "was undone",
        ),
        ("enqueued call", ("line-1", '{"what":"c"}'), "discard", "discarded"),
    ):
        await visit(page, world)
        await page.locator("tr", has_text=row).get_by_role("link").click()
        await shows(page, "keeps failing", f"ValueError: {MARKUP}", *texts)
        command = await page.locator("code", has_text=verb).inner_text()
        assert (await cli(world, *command.split()[1:], "--yes")).exit_code == 0
        await shows(page, end)


async def test_long_names_and_keys_are_exact_and_readable_on_a_phone(page, world):
    name = MARKUP.ljust(250, "n")
    keys = ["k" * 200 + end for end in "12"]
    await world.start(world.counter("a"))
    client = await world.client()
    [transaction_id] = await die_prepared(world, client, name)
    saga = await client.start_saga([Command(name, "set", {}, compensate=None)], operation_id=name)
    await contend(world, client, *keys)
    for query, texts in (("", keys), (f"?id={transaction_id}", []), (f"?id={saga.id}", [])):
        await visit(page, world, query)
        await shows(page, name, *texts)
        assert await page.locator("img").count() == 1
        for width in (360, 920, 1280):
            await page.set_viewport_size({"width": width, "height": 700})
            faults = await page.evaluate("""[...document.querySelectorAll("html, main section, td")]
                .filter((node) => node.scrollWidth > node.clientWidth + 1
                    || node.textContent && !node.checkVisibility()
                    || node.textContent.length > 100 && node.clientWidth < 120)
                .map((node) => node.outerHTML.slice(0, 80))""")
            assert faults == [], (query, width)


async def test_a_commit_every_5_s_is_drawn_as_a_steady_rate(page, world):
    stats = Stats()
    taken = samples.Samples(stats, 0)
    for second in range(1, 301):
        if second % 5 == 0:
            stats.committed += 1
            stats.commit_s.observe(0.003)
        if second % samples.INTERVAL_S == 0:
            taken.take(second)
    overview = json.loads((await get(world.daemon, "/overview.json"))[1])
    overview |= {"samples": msgspec.to_builtins(list(taken.kept)), "sample_count": taken.count}
    await page.route("**/overview.json", lambda route: route.fulfill(json=overview))
    await visit(page, world)
    await shows(page, "Throughput 0.2")
    bars = await page.locator("rect").evaluate_all(
        "(bars) => bars.map((bar) => [bar.getBBox().width, bar.getBBox().height])"
    )
    [(width, height)] = {(round(width), round(height)) for width, height in bars}
    assert width >= 5 and height >= 40
    [line, _] = await page.locator("polyline").evaluate_all(
        "(all) => all.map((l) => l.points.length)"
    )
    assert line == len(bars) == 30
    await page.unroute_all(behavior="wait")


async def test_a_reason_keeps_its_colour_when_another_comes(page, world, monkeypatch):
    monkeypatch.setattr(samples, "INTERVAL_S", 0.1)
    await world.start_daemon()
    await world.start(world.counter("a"))
    client = await world.client()
    await visit(page, world)
    async with client.transaction() as transaction:
        await client.call("a", "set", value=1)
        transaction.abort()
    mark = page.locator(".legend span", has_text="requested").locator("i")
    colour = await mark.get_attribute("class")
    with pytest.raises(TransactionAborted):
        await client.transact([Call("a", "add", {"amount": 1, "then_raise": True})])
    await shows(page, "application error")
    assert await mark.get_attribute("class") == colour
    await expect(page.locator(f"rect.{colour}").first).to_be_visible()
