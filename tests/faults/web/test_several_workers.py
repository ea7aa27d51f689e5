"""The requests of one transaction, on whichever workers the server gives them to."""

import asyncio
import itertools

import httpx
import pytest

from participant_sdk import Client
from participant_sdk.integrations.httpx import AsyncTransactionTransport
from tests.faults.web.trial import attached
from throwaway.site import GUNICORN, UVICORN, Site

SERVERS = {
    "gunicorn": (GUNICORN, "tests.faults.web.marked:flask()"),
    "uvicorn": (f"{UVICORN} --factory", "tests.faults.web.marked:fastapi"),
}


@pytest.mark.parametrize("name", SERVERS)
async def test_all_commit_and_each_request_sees_the_earlier_writes(new_postgres, tmp_path, name):
    site = Site(tmp_path, new_postgres(), new_postgres())
    with site.daemon, site.serving(*SERVERS[name], workers=2) as server:
        await attached(site, 2)
        fresh = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
        transport = AsyncTransactionTransport(server.url, fresh)
        http = httpx.AsyncClient(base_url=server.url, transport=transport, timeout=30)

        def place(reference):
            return http.post("/orders", json={"reference": reference, "cents": 9})

        async with http, Client(site.address) as client:
            spread = 0
            for n in itertools.count(1):
                async with client.transaction(timeout=30):
                    if name == "uvicorn":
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
