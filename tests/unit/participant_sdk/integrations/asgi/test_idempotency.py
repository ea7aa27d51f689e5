import asyncio
import contextlib
import hashlib
import json
import socket
from collections import Counter

import grpc
import httpx
import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from coordinator.log.sqlite import SqliteLog
from participant_sdk import Client, TransactionAborted, current_transaction
from participant_sdk.integrations.asgi import IdempotencyMiddleware
from participant_sdk.sql import Postgres
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import BeginRequest, CommitRequest
from txcoord.v1.coordinator_pb2_grpc import CoordinatorStub


def user_of(scope):
    return dict(scope["headers"]).get(b"x-user", b"ida").decode()


class Site:
    """POST /add adds 1 to a counter, and then does what its query says."""

    def __init__(self, client):
        self.client = client
        self.app = app = FastAPI()
        self.runs = 0
        self.gate = asyncio.Event()
        self.background = []

        @app.api_route("/{path}", methods=["POST", "PUT"])
        async def add(request: Request, tasks: BackgroundTasks, then: str = "", status: int = 201):
            self.runs += 1
            body = await request.body()
            try:
                total = await client.call("a", "add", amount=1, then_raise=then == "catch")
            except TransactionAborted:
                total = 0
            tasks.add_task(self.background.append, total)
            if then == "wait":
                await self.gate.wait()
            elif then == "raise":
                raise KeyError("oops")
            elif then == "abort":
                current_transaction().abort()
            elif then == "flood":
                return StreamingResponse(self._flood())
            response = Response(b"\xff%d " % total + body, status)
            response.set_cookie("one", "1")
            response.set_cookie("two", "2")
            return response

    async def _flood(self):
        while True:
            yield b"x" * 100_000

    def serve(self, service="site", **options):
        app = IdempotencyMiddleware(
            self.app, self.client, caller=user_of, service=service, **options
        )
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        self.http = httpx.AsyncClient(transport=transport, base_url="http://site")

    def post(self, url="/add", key="k", content=b"", method="POST", **headers):
        headers = {"idempotency-key": key} | {k.replace("_", "-"): v for k, v in headers.items()}
        return self.http.request(method, url, headers=headers, content=content)

    async def total(self):
        return await self.client.call("a", "get")


@pytest.fixture
async def site(world, client):
    await world.start(world.counter("a"))
    site = Site(client)
    site.serve()
    return site


async def test_a_repeat_gets_the_saved_response_and_runs_nothing(world, site):
    first = await site.post(content=b"hello")
    await world.start_daemon()
    again = await site.post(content=b"hello", key=' "k" ')
    assert (first.status_code, first.content) == (201, b"\xff1 hello")
    assert (again.status_code, again.content) == (201, first.content)
    assert again.headers.raw == [*first.headers.raw, (b"idempotent-replayed", b"true")]
    assert (site.runs, site.background, await site.total()) == (1, [1], 1)


async def test_repeats_that_come_together_all_get_the_saved_response(site):
    await site.post()
    replies = await asyncio.gather(site.post(content=b"other"), *(site.post() for _ in range(9)))
    assert [reply.status_code for reply in replies] == [422] + [201] * 9


@pytest.mark.parametrize("wait", [False, True])
async def test_a_repeat_while_the_first_runs(site, wait):
    site.serve(wait=wait)
    first = asyncio.create_task(site.post("/add?then=wait"))
    await until(lambda: site.runs)
    second = asyncio.create_task(site.post("/add?then=wait"))
    if not wait:
        assert (await second).status_code == 409
        assert (await site.post("/other")).status_code == 422
    site.gate.set()
    assert (await first).status_code == 201
    assert (await second).status_code == (201 if wait else 409)
    assert site.runs == 1


@pytest.mark.parametrize(
    "change", [{"method": "PUT"}, {"url": "/other"}, {"url": "/add?x=1"}, {"content": b"x"}]
)
async def test_the_same_key_with_another_request_gets_422(site, change):
    await site.post()
    assert (await site.post(**change)).status_code == 422
    assert site.runs == 1


async def test_keys_belong_to_their_caller_and_service(site):
    replies = [await site.post(key="b/c", x_user="a"), await site.post(key="c", x_user="a/b")]
    replies.append(await site.post(key="c", x_user="xiao"))
    site.serve(service="other")
    replies.append(await site.post(key="c", x_user="xiao"))
    assert [reply.content for reply in replies] == [b"\xff%d " % n for n in (1, 2, 3, 4)]
    assert (await site.post(x_user="")).status_code == 403


@pytest.mark.parametrize(
    ("query", "status"),
    [
        *((f"status={status}", status) for status in (307, 308, 400, 404, 429, 503)),
        ("then=raise", 500),
        ("then=catch&status=402", 402),
        ("then=abort&status=409", 409),
        # The app reports a success that did not commit.
        ("then=catch", 500),
    ],
)
async def test_a_failure_changes_nothing_and_frees_the_key(site, query, status):
    assert (await site.post(f"/add?{query}")).status_code == status
    assert (await site.post()).content == b"\xff1 "


async def test_a_response_too_large_to_save_aborts_and_names_the_limit(site):
    reply = await site.post("/add?then=flood")
    assert (reply.status_code, "512 KiB" in reply.text) == (500, True)
    assert "nothing" not in reply.text
    assert (await site.total(), site.background) == (0, [])
    assert len((await site.post(content=b"x" * 500_000)).content) > 500_000


@pytest.mark.parametrize("key", ["", '""', "k" * 256, '"open', b"caf\xc3\xa9", "a\x7fb"])
async def test_a_malformed_or_oversized_key_gets_400(site, key):
    assert (await site.post(key=key)).status_code == 400
    assert not site.runs


async def test_other_requests_that_cannot_be_made_idempotent_are_refused(site):
    site.serve(max_request_bytes=10)
    two_keys = [("idempotency-key", "a"), ("idempotency-key", "b")]
    assert (await site.http.post("/add", headers=two_keys)).status_code == 400
    assert (await site.post(txcoord_context="1.x.y")).status_code == 400
    assert (await site.post(content=b"x" * 11)).status_code == 413
    assert not site.runs


async def test_a_request_without_a_key_passes_through(site):
    @site.app.get("/where")
    async def where():
        return current_transaction() is None

    await site.post()
    assert (await site.http.get("/where")).json() is True


async def test_a_handler_that_dies_leaves_no_key_in_progress(world, site):
    crashing = Site(await world.client())
    crashing.serve()
    first = asyncio.create_task(crashing.post("/add?then=wait"))
    await until(lambda: any(t.branches for t in world.core.transactions.open.values()))
    await crashing.client.close()
    await until(lambda: not world.core.transactions.open)
    site.gate.set()
    assert (await site.post("/add?then=wait")).content == b"\xff1 "
    crashing.gate.set()
    assert (await first).status_code >= 500


async def test_no_response_leaves_before_the_commit_and_doubt_asks_for_a_repeat(world, site):
    writing, release = asyncio.Event(), asyncio.Event()

    class Held(SqliteLog):
        async def write(self, write):
            await super().write(write)
            if write.decisions:
                writing.set()
                await release.wait()

    await world.start_daemon(Held(world.folder / "log"))
    first = asyncio.create_task(site.post())
    await writing.wait()
    assert not first.done()
    await site.client.close()
    reply = await first
    assert (reply.status_code, site.background) == (503, [])
    assert "may or may not" in reply.text
    assert "same Idempotency-Key" in reply.text
    release.set()
    await site.client.__aenter__()
    site.serve(wait=True)
    assert (await site.post()).content == b"\xff1 "
    assert site.runs == 1


@contextlib.asynccontextmanager
async def served(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
                yield http
        finally:
            server.should_exit = True
            await serving


@pytest.mark.parametrize("wait", [False, True])
async def test_fifty_concurrent_copies_insert_one_row(postgres, world, client, wait):
    db = Postgres(postgres.url)
    await world.start(world.participant("orders", db))
    async with client.transaction(), db.connection() as connection:
        await connection.execute("create table orders (id serial)")
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, client=client, caller=user_of, service="s", wait=wait)

    @app.post("/orders", status_code=201)
    async def create():
        async with db.connection() as connection:
            return await connection.fetchval("insert into orders default values returning id")

    async with served(app) as http:
        posts = (http.post("/orders", headers={"Idempotency-Key": "k"}) for _ in range(50))
        replies = await asyncio.gather(*posts)
    statuses = Counter(reply.status_code for reply in replies)
    assert statuses[201] + (0 if wait else statuses[409]) == 50
    assert {reply.json() for reply in replies if reply.status_code == 201} == {1}
    async with client.transaction(), db.connection() as connection:
        assert await connection.fetchval("select count(*) from orders") == 1


async def test_a_plain_client_needs_a_service_name(client):
    with pytest.raises(ValueError, match="service="):
        IdempotencyMiddleware(FastAPI(), client, caller=user_of)


async def test_the_parameters_of_a_quoted_key_are_ignored(site):
    keys = ['"k";v=1', "k", '"k"; a;b="x;\\"";c=?0', "k;v=1"]
    assert [(await site.post(key=key)).content[1:2] for key in keys] == [b"1", b"1", b"1", b"2"]


@pytest.mark.parametrize("namespace", [None, "shop"])
@pytest.mark.parametrize(("service", "address"), [(b"site", []), (b"", [b"site", b""])])
async def test_a_key_that_version_0_1_stored_is_replayed(world, site, namespace, service, address):
    def digest(*parts):
        return hashlib.sha256(b"".join(b"%d:%b" % (len(p), p) for p in parts)).hexdigest()

    body = b'{"b": 1, "a": 2}'
    saved = {"status": 404, "headers": [["eA==", "eQ=="]], "body": "b2xk", "version": 1}
    async with grpc.aio.insecure_channel(world.address) as channel:
        stub = CoordinatorStub(channel)
        begin = BeginRequest(
            operation_id=f"http/{digest(service, b'ida', b'k')}",
            request_json=json.dumps(digest(b"POST", b"/add", b"y=1&x=2", body, *address)),
        )
        begun = await stub.Begin(begin)
        await stub.Commit(
            CommitRequest(transaction_id=begun.transaction_id, result_json=json.dumps(saved))
        )
    async with Client(world.address, namespace=namespace) as site.client:
        site.serve()
        again = await site.post("/add?y=1&x=2", content=body, content_type="application/json")
        other = await site.post("/add?y=1&x=2", content=b"{}", content_type="application/json")
    assert (again.status_code, again.headers["x"], again.text) == (404, "y", "old")
    assert (other.status_code, site.runs) == (422, 0)


async def test_a_participant_s_application_has_its_own_keys_at_any_host(world, site):
    shop, bank = [Site((await world.start(world.participant(name))).client) for name in "sb"]
    shop.serve(service="")
    bank.serve(service="")
    replies = [await shop.post(), await bank.post(), await shop.post(host="replica")]
    assert [reply.content for reply in replies] == [b"\xff%d " % n for n in (1, 2, 1)]


async def test_a_background_task_can_run_transactions_as_it_can_without_a_key(site):
    @site.app.post("/then/more")
    async def more(tasks: BackgroundTasks):
        tasks.add_task(add_later)

    async def add_later():
        await site.client.call("a", "set", value=5)

    assert (await site.post("/then/more")).status_code == 200
    assert await site.total() == 5
