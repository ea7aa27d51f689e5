import asyncio
import logging
from base64 import b64encode

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from coordinator.server.security import Security
from coordinator.server.web.protection import protect


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def get(world, path, headers=None, method="GET"):
    url = f"http://{world.daemon.http_address}{path}"
    async with aiohttp.request(method, url, headers=headers) as response:
        await response.read()
        return response


async def test_every_route_with_data_needs_a_monitor_or_an_admin(secured):
    callers = {"none": {}, "wrong": bearer("txc_wrong"), "odd": {"Authorization": "Basic ?"}}
    for role in ("client", "participant", "monitor", "admin"):
        callers[role] = bearer(await secured.token(f"a-{role}", role))
    paths = {route.resource.canonical for route in secured.daemon.web.app.router.routes()}
    assert "/metrics" in paths
    public = ("/healthz", "/readyz", "/", "/static/{name}")
    for path in paths | {"/no/such/page"}:
        url = path.format(name="page.js")
        statuses = {who: (await get(secured, url, h)).status for who, h in callers.items()}
        refused = {who: status for who, status in statuses.items() if status in (401, 403)}
        expected = {"none": 401, "wrong": 401, "odd": 401, "client": 403, "participant": 403}
        assert refused == ({} if path in public else expected), path


async def test_no_method_that_could_change_something_is_served(secured):
    for method in ("POST", "PUT", "DELETE"):
        response = await get(secured, "/metrics", bearer(secured.admin), method)
        assert response.status == 405 and "read-only" in await response.text()


async def test_browser_is_asked_for_the_token_as_a_password(secured):
    assert (await get(secured, "/metrics")).headers["WWW-Authenticate"].startswith("Basic ")
    for login in (f"anyone:{secured.admin}", f"{secured.admin}:"):
        headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}"}
        response = await get(secured, "/metrics", headers)
        assert response.status == 200
    assert response.headers["Cache-Control"] == "no-store"
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


async def test_loopback_answers_only_to_its_own_names(world):
    world.security = Security(http_hosts=("status.example",))
    await world.start_daemon()
    served = ("localhost:7421", "LOCALHOST", "127.0.0.1:1", "[::1]:7421", "status.example:443")
    rebound = ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example:7421", "")
    for host in served + rebound:
        for path in ("/metrics", "/readyz"):
            response = await get(world, path, {"Host": host})
            assert response.status == (200 if host in served else 421), host


async def test_revoking_cuts_off_a_response_that_streams(secured):
    async def events(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        await asyncio.Event().wait()

    app = web.Application()
    app.router.add_get("/events", events)
    protect(app, secured.daemon.gate, hosts=())
    token = await secured.token("watcher", "monitor")
    async with TestClient(TestServer(app)) as browser:
        response = await browser.get("/events", headers=bearer(token))
        assert await response.content.readline() == b"first\n"
        await secured.revoke(token)
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.content.read()


async def test_malformed_request_does_not_put_its_token_in_the_log(secured, caplog):
    caplog.set_level(logging.DEBUG)
    reader, writer = await asyncio.open_connection(*secured.daemon.http_address.split(":"))
    writer.write(f"GET / HTTP/1.1\r\nAuthorization: Bearer {secured.admin}\0\r\n\r\n".encode())
    assert b" 400 " in await reader.read()
    writer.close()
    assert secured.admin not in caplog.text
