"""The project on real servers, with PostgreSQL and MariaDB."""

import asyncio
import itertools

import httpx
import pytest

from participant_sdk import Client, TransactionAborted
from tests.faults.web.trial import attached
from tests.support.waiting import until
from throwaway.site import GUNICORN, UVICORN, Site

WSGI = "django.core.wsgi:get_wsgi_application()"
ASGI = "django.core.asgi:get_asgi_application"


@pytest.fixture
def site(environment, postgres, mariadb, tmp_path, monkeypatch):
    columns = "name varchar(40) unique, count int, parent_id int, data json, at timestamp null"
    for database in (postgres, mariadb):
        database.query(f"create table shop_item (id serial primary key, {columns})")
    monkeypatch.setenv("PYTHONPATH", environment["PYTHONPATH"])
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
    site = Site(tmp_path, postgres, mariadb)
    with site.daemon:
        yield site


def connect(server):
    fresh = httpx.Limits(max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=server.url, limits=fresh, timeout=30, trust_env=False)


def counts(site):
    return [each.value("select count(*) from shop_item") for each in (site.orders, site.billing)]


@pytest.mark.parametrize(
    ("command", "app"),
    [(f"{GUNICORN} --preload", WSGI), (f"{UVICORN} --factory", ASGI)],
    ids=["gunicorn", "uvicorn"],
)
async def test_a_transactions_requests_may_reach_any_worker(site, command, app, monkeypatch):
    monkeypatch.setenv("CHANGE", "MIDDLEWARE.insert(0, 'shop.urls.name_the_worker')")
    with site.serving(command, app, workers=2) as server:
        await attached(site, 2)
        async with connect(server) as http, Client(site.address) as client:
            relayed = 0
            for n in itertools.count(1):
                async with client.transaction(timeout=30) as tx:
                    responses = await asyncio.gather(
                        *(
                            http.post(f"/add/{k}é{n}", data={"k": k}, headers=tx.headers())
                            for k in "abc"
                        )
                    )
                assert max(response.json()["count"] for response in responses) == 3 * n
                for k, response in zip("abc", responses, strict=True):
                    assert response.json()["form"] == {"k": k} and "last" in response.cookies
                    relayed += response.headers["worker"] != str(response.json()["pid"])
                if relayed >= 3:
                    break
                assert n < 300, "One worker took every request."

            with pytest.raises(TransactionAborted):
                async with client.transaction(timeout=60) as tx:
                    for m in range(300):
                        large = http.post("/ambient", content=bytes(3 << 20), headers=tx.headers())
                        small = http.post(f"/add/undone{m}", headers=tx.headers())
                        if (await asyncio.gather(small, large))[1].status_code == 413:
                            break
    assert counts(site) == [3 * n] * 2


async def test_a_new_worker_finishes_a_killed_ones_branches_with_no_request(site):
    with site.serving(GUNICORN, WSGI, workers=1) as server:
        await attached(site, 1)
        async with connect(server) as http:
            with pytest.raises(httpx.TransportError):
                await http.post("/die-at-commit/kept")
        await until(lambda: counts(site) == [1, 1], 60)
    assert site.orders.prepared() == site.billing.prepared() == []


async def test_runserver_attaches_before_any_request_with_no_middleware(site, monkeypatch):
    monkeypatch.setenv("CHANGE", "MIDDLEWARE = []; TXCOORD = {}")
    with site.serving("django runserver 127.0.0.1:{port}", "", workers=1) as server:
        await attached(site, 1)
        async with connect(server) as http:
            assert (await http.post("/by-hand/kept")).status_code == 201
    assert counts(site) == [1, 1]
