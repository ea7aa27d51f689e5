import asyncio
import html

import aiohttp
import pytest

from coordinator.core import Stats
from coordinator.core.base.stats import Histogram
from coordinator.server.web import samples
from participant_sdk import Call, Command, TransactionAborted
from tests.integration.operating.browser import visit
from tests.integration.operating.console import die_prepared
from tests.support.secured import SecuredWorld
from tests.support.waiting import until
from txcoord.wire.failures import reasons

MARKUP = "<img src=x onerror=alert(1)>"
TEXT = html.escape(MARKUP, quote=False)


async def get(world, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"http://{world.daemon.http_address}{path}"
    async with aiohttp.request("GET", url, headers=headers) as response:
        return response.status, await response.text(), response.headers


async def test_the_pages_show_trouble_charts_and_users_text_as_text(world, client, monkeypatch):
    monkeypatch.setattr(samples, "INTERVAL_S", 0.1)
    await world.start_daemon()
    await world.start(world.counter("a"))
    [transaction_id] = await die_prepared(world, client, MARKUP)
    saga = [Command(MARKUP, "set", {"value": 1}, compensate=None)]
    await client.start_saga(saga, operation_id=f"order {MARKUP}")
    write = Call("a", "set", {"value": 1, "key": f"key {MARKUP}"})

    async def contend():
        await asyncio.gather(*(client.send(write) for _ in range(30)))
        return world.core.deadlocks.contention.top(1, world.core.clock.now_s)

    await until(contend)
    with pytest.raises(TransactionAborted):
        await client.transact([Call("a", "add", {"amount": 1, "then_raise": True})])

    async def is_sampled():
        return "application_error" in (await get(world, "/overview.json"))[1]

    await until(is_sampled)
    monkeypatch.setattr(samples, "INTERVAL_S", 3600)
    page, console = await visit(f"http://{world.daemon.http_address}/")
    assert console == []
    for text in (f'"{TEXT}" is not attached', f"key {TEXT}", f"order {TEXT}", "application error"):
        assert text in page
    assert (page.count("<svg"), page.count("<img"), "<rect" in page) == (3, 1, True)
    assert f'href="?id={transaction_id}"' in page

    page, console = await visit(f"http://{world.daemon.http_address}/?id={transaction_id}")
    assert (console, page.count("<img")) == ([], 1)
    for text in ("votes were requested", "unconfirmed", f"participants retire '{TEXT}'"):
        assert text in page


async def test_the_page_allows_nothing_from_outside_and_explains_a_bad_id(world):
    _, _, headers = await get(world, "/")
    policy = headers["Content-Security-Policy"]
    assert ("default-src 'none'" in policy, "unsafe" in policy) == (True, False)
    for query in (MARKUP, "", "%00", "%ff", "x" * 999):
        status, _, headers = await get(world, f"/transaction.json?id={query}")
        assert (status, headers["Content-Type"]) == (400, "text/plain; charset=utf-8")


async def test_the_pages_need_a_readers_token_and_keep_errors_from_a_monitor(tmp_path):
    world = SecuredWorld(tmp_path)
    await world.start_daemon()
    try:
        monitor, client = await world.token("eye", "monitor"), await world.client_of("shop")
        with pytest.raises(ValueError, match="card"):
            async with client.transaction() as transaction:
                raise ValueError("card number")
        await until(lambda: world.core.history.recent_abort(transaction.id))
        one = f"/transaction.json?id={transaction.id}"
        for path in ("/", "/page.js", "/overview.json", one):
            tokens = (None, world.tokens["shop"], monitor)
            assert [(await get(world, path, token))[0] for token in tokens] == [401, 403, 200]
        assert "card number" not in (await get(world, one, monitor))[1]
        assert "card number" in (await get(world, one, world.admin))[1]
    finally:
        await world.close()


def test_a_sample_covers_only_its_own_interval():
    stats = Stats(committed=5)
    stats.commit_s.observe(20)
    ring = samples.Samples(stats, 10)
    stats.committed += 100
    stats.aborts[reasons.REASON_DEADLOCK] += 2
    for _ in range(100):
        stats.commit_s.observe(0.007)
    ring.take(12)
    ring.take(14)
    assert list(ring.kept) == [
        samples.Sample(2, 100, {"deadlock": 2}, pytest.approx(0.0075), pytest.approx(0.00995)),
        samples.Sample(2, 0, {}, None, None),
    ]
    slow = Histogram()
    slow.observe(1000)
    assert samples.quantile_s(slow.counts, 0.5) == 30
