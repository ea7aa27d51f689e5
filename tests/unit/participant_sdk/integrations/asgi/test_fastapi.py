"""Atomic and relayed requests, in a FastAPI application whose `get_db` knows nothing of them."""

import asyncio
import contextlib
from types import SimpleNamespace

import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Request, UploadFile
from fastapi.responses import StreamingResponse
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from starlette.authentication import SimpleUser
from starlette.middleware.sessions import SessionMiddleware

from participant_sdk import Client, Participant, TransactionAborted, current_transaction
from participant_sdk.integrations.asgi import IdempotencyMiddleware, TransactionMiddleware
from participant_sdk.sql import SQLAlchemy
from participant_sdk.testing import LocalCoordinator
from tests.support.waiting import until
from tests.unit.participant_sdk.integrations.asgi.test_transaction import serving

INSERT = text("insert into rows values (:n)")


def make_app(shop, engine, is_async, scope, lifespan):
    app = FastAPI(lifespan=lifespan)

    def get_db():
        with Session(engine) as session:
            yield session
            session.commit()

    async def get_async_db():
        async with AsyncSession(engine) as session:
            yield session
            await session.commit()

    db = Depends(get_async_db if is_async else get_db, scope=scope)

    def respond(tasks, status, megabytes):
        if status >= 400:
            raise HTTPException(status)
        tasks.add_task(lambda: shop.later.append((current_transaction(), shop.rows())))
        return StreamingResponse(iter([b"x" * (1 << 20)] * megabytes), status)

    def write(n: int, tasks: BackgroundTasks, status: int = 201, megabytes: int = 0, db=db):
        db.execute(INSERT, {"n": n})
        if status >= 400:
            db.commit()
        return respond(tasks, status, megabytes)

    async def write_async(
        n: int, tasks: BackgroundTasks, status: int = 201, megabytes: int = 0, db=db
    ):
        await db.execute(INSERT, {"n": n})
        if status >= 400:
            await db.commit()
        return respond(tasks, status, megabytes)

    app.post("/write/{n}")(write_async if is_async else write)

    @app.post("/look")
    async def look(request: Request, db=db):
        count = await db.scalar(text("select count(*) from rows"))
        state, is_own = request.state, request.app is app
        return [count, request.user.username, state.asked, state.pool, is_own, request.client.port]

    @app.post("/upload")
    async def upload(request: Request, file: UploadFile):
        request.session["files"] = [*request.session.get("files", []), file.filename]
        request.state.size = len(await file.read())
        return request.session

    return app


def signed_in(app):
    async def middleware(scope, receive, send):
        if scope["type"] == "http":
            scope["user"], scope["client"] = SimpleUser("ida"), ("10.1.2.3", 77)
            scope["state"]["asked"] = scope["state"]["pool"]

        async def send_with_size(message):
            if message["type"] == "http.response.start" and "size" in scope["state"]:
                message["headers"].append((b"size", b"%d" % scope["state"]["size"]))
            await send(message)

        await app(scope, receive, send_with_size)

    return middleware


@pytest.fixture
async def shop(postgres):
    # A second row of one number fails only at the real commit.
    postgres.query("create table rows (n int unique deferrable initially deferred)")
    shop = SimpleNamespace(later=[], apps=0)
    shop.rows = lambda: [n for (n,) in postgres.query("select n from rows order by n")]
    async with contextlib.AsyncExitStack() as stack:
        shop.coordinator = await stack.enter_async_context(LocalCoordinator())
        address = shop.coordinator.address
        shop.client = await stack.enter_async_context(Client(address))

        async def serve(is_async=True, scope=None, stacking=("key", "transaction"), between=False):
            if is_async:
                engine = create_async_engine(postgres.driver_url("asyncpg"))
                stack.push_async_callback(engine.dispose)
            else:
                engine = create_engine(postgres.driver_url("psycopg"))
                stack.callback(engine.dispose)
            orders = Participant("orders", SQLAlchemy(engine), address=address)
            if is_async:
                await stack.enter_async_context(orders)
            else:
                orders.start()
                stack.push_async_callback(asyncio.to_thread, orders.stop)
            number = shop.apps = shop.apps + 1

            @contextlib.asynccontextmanager
            async def lifespan(_):
                yield {"pool": f"pool {number}"}

            async def authenticate(request, call_next):
                async with AsyncSession(engine) as session:
                    await session.execute(text("select * from rows"))
                return await call_next(request)

            app = make_app(shop, engine, is_async, scope, lifespan)
            for layer in stacking:
                if layer == "key":
                    app.add_middleware(IdempotencyMiddleware, orders.client, caller=lambda _: "ida")
                    if between:
                        app.middleware("http")(authenticate)
                else:
                    app.add_middleware(TransactionMiddleware, orders, atomic_requests=True)
            app.add_middleware(signed_in)
            app.add_middleware(SessionMiddleware, secret_key="none")
            host = await stack.enter_async_context(serving(app, "on"))
            http = httpx.AsyncClient(base_url=f"http://{host}", trust_env=False, timeout=60)
            return await stack.enter_async_context(http)

        shop.serve = serve
        yield shop


@pytest.mark.parametrize("scope", ["function", "request"])
@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
async def test_get_db_works_unchanged_and_success_follows_the_commit(shop, is_async, scope):
    http = await shop.serve(is_async, scope)
    keyed = await http.post("/write/1?status=409", headers={"Idempotency-Key": "k"})
    assert keyed.status_code == (await http.post("/write/1?status=409")).status_code == 409
    async with http.stream("POST", "/write/2?megabytes=6") as response:
        assert (response.status_code, shop.rows()) == (201, [2])
        assert len(await response.aread()) == 6 << 20
    await until(lambda: shop.later)
    response = await http.post("/write/2?megabytes=6")
    assert (response.status_code, "aborted" in response.text) == (500, True)
    assert shop.later == [(None, [2])]


@pytest.mark.parametrize("committed", [True, False])
async def test_doubt_is_never_reported_as_an_abort(shop, committed):
    http = await shop.serve()
    shop.coordinator.doubt_next(committed=committed)
    response = await http.post("/write/1")
    assert (response.status_code, "retry-after" in response.headers) == (500, False)
    assert "may or may not have taken effect" in response.text


@pytest.mark.parametrize(
    "options",
    [{}, {"between": True}, {"stacking": ("transaction", "key")}],
    ids=["key inside", "key inside authentication", "key outside"],
)
async def test_the_two_middlewares_stack(shop, options):
    http = await shop.serve(**options)
    first, again = [await http.post("/write/1", headers={"Idempotency-Key": "k"}) for _ in "12"]
    assert (first.status_code, again.status_code) == (201, 201)
    assert again.headers["idempotent-replayed"] == "true"
    assert await until(lambda: shop.later) == [(None, [1])]


async def test_a_relayed_request_keeps_its_user_and_gets_the_replicas_own_state(shop):
    first, second = await shop.serve(), await shop.serve()
    async with shop.client.transaction() as tx:
        await first.post("/write/1", headers=tx.headers())
        assert (await second.post("/write/2", headers=tx.headers())).status_code == 201
        seen = (await second.post("/look", headers=tx.headers())).json()
        assert seen == [2, "ida", "pool 2", "pool 1", True, 77]
    assert shop.rows() == [1, 2]


async def test_outer_middleware_sees_what_a_relayed_handler_did_to_the_session_and_state(shop):
    first, second = await shop.serve(), await shop.serve()
    async with shop.client.transaction() as tx:
        await first.post("/write/1", headers=tx.headers())
        for name in "ab":
            response = await second.post(
                "/upload", headers=tx.headers(), files={"file": (name, b"12345")}
            )
    assert (response.json(), response.headers["size"]) == ({"files": ["a", "b"]}, "5")


@pytest.mark.parametrize(("query", "size", "status"), [("", 3, 413), ("?megabytes=3", 0, 409)])
async def test_what_is_too_large_to_relay_changes_nothing(shop, query, size, status):
    first, second = await shop.serve(), await shop.serve()
    with pytest.raises(TransactionAborted):
        async with shop.client.transaction() as tx:
            await first.post("/write/1", headers=tx.headers())
            body = b"x" * (size << 20)
            response = await second.post(f"/write/2{query}", headers=tx.headers(), content=body)
            assert response.status_code == status
    assert shop.rows() == []
