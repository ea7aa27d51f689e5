"""Starting a server costs most, so each takes its turn at both checks."""

import asyncio
import itertools

import httpx
import pytest

from participant_sdk import Client
from participant_sdk.integrations.httpx import AsyncTransactionTransport
from tests.faults.web.servers import SERVERS
from tests.faults.web.trial import run_trial, running


@pytest.mark.parametrize("name", SERVERS)
async def test_several_workers_never_split_an_order_even_when_killed(new_postgres, tmp_path, name):
    async with running(tmp_path, SERVERS[name], (new_postgres(), new_postgres())) as started:
        # Django's own tests relay, on both its kinds of server.
        if name != "django":
            await check_that_requests_see_earlier_writes(*started, in_parallel=name == "fastapi")
        report = await run_trial(*started, 1, kills=2)
    assert report.kills == 2
    assert report.answers["placed"] >= 15


async def check_that_requests_see_earlier_writes(site, server, *, in_parallel):
    """Those of one transaction, on whichever workers the server gives them to."""
    fresh = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
    transport = AsyncTransactionTransport(server.url, fresh)
    http = httpx.AsyncClient(base_url=server.url, transport=transport, timeout=30)

    def place(reference):
        return http.post("/orders", json={"reference": reference, "cents": 9})

    async with http, Client(site.address) as client:
        spread = 0
        for n in itertools.count(1):
            async with client.transaction(timeout=30):
                if in_parallel:
                    placed = await asyncio.gather(place(f"a{n}"), place(f"b{n}"))
                else:
                    placed = [await place(f"a{n}"), await place(f"b{n}")]
                seen = await http.get(f"/orders/a{n}")
                assert seen.json() == placed[0].json() | {"cents": 9}
                assert site.orders.value("select count(*) from orders") == 2 * n - 2
            spread += len({response.headers["worker"] for response in (*placed, seen)}) > 1
            if n >= 30 and spread >= 3:
                break
            assert n < 500, "One worker took every request."
    assert site.orders.value("select count(*) from orders") == 2 * n
    assert site.billing.value("select count(*) from invoices") == 2 * n
