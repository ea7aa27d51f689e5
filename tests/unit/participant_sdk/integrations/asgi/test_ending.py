"""IdempotencyMiddleware in FastAPI applications, with and without `@app.middleware("http")`."""

import asyncio
import contextlib
import contextvars
import gzip
import time
from types import SimpleNamespace
from typing import Annotated

import httpx
import pytest
import sqlalchemy as sa
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Response, UploadFile
from fastapi.responses import RedirectResponse, StreamingResponse
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from participant_sdk import AbortReason, TransactionAborted, TransactionEnded, current_transaction
from participant_sdk.integrations.asgi import IdempotencyMiddleware
from participant_sdk.sql import SQLAlchemy
from tests.support.waiting import until


class Buffering:
    """Middleware that sends nothing until its app has returned, background tasks included."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        messages = asyncio.Queue()
        await self.app(scope, receive, messages.put)
        while not messages.empty():
            await send(messages.get_nowait())


class Copying:
    """Middleware that changes only a copy of the scope, as ASGI's specification asks."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(dict(scope), receive, send)


async def pass_on(request, call_next):
    return await call_next(request)


def make_site(client, layout, **options):
    api = app = FastAPI()
    options |= {"client": client, "caller": lambda _: "ida", "service": "site"}
    if "inside" in layout:
        api.middleware("http")(pass_on)
    if layout == "buffered":
        api.add_middleware(Buffering)
    if layout == "copied":
        api.add_middleware(Copying)
    if "wrapped" in layout:
        app = IdempotencyMiddleware(Copying(api) if "copied" in layout else api, **options)
    else:
        api.add_middleware(IdempotencyMiddleware, **options)
    if "outside" in layout:
        api.middleware("http")(pass_on)
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    headers = {"Idempotency-Key": "k"}
    return SimpleNamespace(
        api=api,
        app=app,
        http=httpx.AsyncClient(transport=transport, base_url="http://site", headers=headers),
        debit=lambda: client.call("a", "add", amount=1),
        total=lambda: client.call("a", "get"),
    )


@pytest.fixture(params=["plain", "inside", "outside", "inside and outside", "wrapped, inside"])
async def site(request, world, client):
    await world.start(world.counter("a"))
    return make_site(client, request.param)


one_layout = pytest.mark.parametrize("site", ["plain"], indirect=True)


class Unprintable(Exception):
    def __str__(self):
        raise TypeError("no text")


async def test_an_error_changes_nothing_and_its_repeat_runs(site):
    errors = [HTTPException(404), HTTPException(429), Unprintable()]

    @site.api.post("/pay")
    async def pay():
        total = await site.debit()
        if errors:
            raise errors.pop(0)
        return total

    replies = [await site.http.post("/pay") for _ in range(5)]
    assert [reply.status_code for reply in replies] == [404, 429, 500, 200, 200]
    assert (replies[-1].json(), await site.total()) == (1, 1)


async def test_redirects_are_followed_with_the_same_key(site):
    @site.api.post("/orders/")
    async def order():
        return RedirectResponse(f"/orders/{await site.debit()}", 303)

    @site.api.get("/orders/{number}")
    async def show(number: int):
        return [number, current_transaction() is None]

    for _ in range(2):
        reply = await site.http.post("/orders", follow_redirects=True)
        assert [hop.status_code for hop in reply.history] == [307, 303]
        assert reply.json() == [1, True]


@pytest.mark.parametrize(
    "site", ["plain", "inside", "outside", "wrapped, inside", "buffered"], indirect=True
)
@pytest.mark.parametrize("streams", [False, True])
async def test_background_tasks_run_once_after_the_commit_and_outside_it(site, client, streams):
    seen = []

    async def later():
        seen.append((current_transaction(), await site.total()))
        await client.run(site.debit)

    @site.api.post("/pay")
    async def pay(tasks: BackgroundTasks):
        await site.debit()
        tasks.add_task(later)
        tasks.add_task(lambda: seen.append(current_transaction()))
        return StreamingResponse(iter([b"a", b"b"])) if streams else "ok"

    assert [(await site.http.post("/pay")).status_code for _ in range(2)] == [200, 200]
    assert (seen, await site.total()) == ([(None, 1), None], 2)


async def test_no_background_task_runs_if_the_commit_fails(site, client):
    ran = []

    @site.api.post("/pay")
    async def pay(tasks: BackgroundTasks):
        tasks.add_task(ran.append, True)
        with contextlib.suppress(TransactionAborted):
            await client.call("a", "add", amount=1, then_raise=True)

    reply = await site.http.post("/pay")
    assert (reply.status_code, ran, await site.total()) == (500, [], 0)
    assert "outside the transaction remain" in reply.text


async def test_a_task_that_the_handler_left_behind_stays_barred(site):
    answered, left = asyncio.Event(), []

    async def late():
        await answered.wait()
        await site.debit()

    @site.api.post("/pay")
    async def pay():
        left.append(asyncio.create_task(late()))
        await site.debit()

    await site.http.post("/pay")
    answered.set()
    with pytest.raises(TransactionEnded):
        await left[0]


@pytest.mark.parametrize("in_background", [False, True])
async def test_what_follows_a_dependency_s_yield_is_in_the_transaction(site, client, in_background):
    failures, files = [ValueError("the flush failed")], []

    async def unit_of_work():
        async with client.transaction():
            yield
            await site.debit()
            if failures:
                raise failures.pop()

    async def keep(file):
        files.append(await file.read())

    @site.api.post("/pay", dependencies=[Depends(unit_of_work)])
    async def pay(file: UploadFile, tasks: BackgroundTasks):
        await site.debit()
        if in_background:
            tasks.add_task(keep, file)

    for expected in [(500, 0), (200, 2), (200, 2)]:
        reply = await site.http.post("/pay", files={"file": b"scan"})
        assert (reply.status_code, await site.total()) == expected
    assert files == [b"scan"] * in_background


@pytest.mark.parametrize("site", ["copied", "wrapped, copied"], indirect=True)
@pytest.mark.parametrize("in_background", [False, True])
async def test_a_copied_scope_lets_no_dependency_outlast_the_commit(site, client, in_background):
    failures, seen, label = [ValueError("the flush failed")], [], contextvars.ContextVar("label")

    async def unit_of_work():
        token = label.set("request 1")
        yield
        label.reset(token)
        await client.run(site.debit)
        if failures:
            raise failures.pop()

    @site.api.post("/pay", dependencies=[Depends(unit_of_work)])
    async def pay(tasks: BackgroundTasks):
        await site.debit()
        if in_background:
            tasks.add_task(lambda: seen.append((current_transaction(), label.get())))

    for expected in [(500, 0), (200, 2), (200, 2)]:
        assert ((await site.http.post("/pay")).status_code, await site.total()) == expected
    assert seen == [(None, "request 1")] * in_background


async def test_changes_that_a_session_never_sent_are_not_reported_as_saved(postgres, world, client):
    class Base(DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id: Mapped[int] = mapped_column(primary_key=True)

    engine = sa.create_engine(postgres.driver_url("psycopg"))
    await world.start(world.participant("orders", SQLAlchemy(engine)))
    site = make_site(client, "plain")
    # As when outer middleware owns the session, and would commit it after the response.
    with Session(engine) as session:

        @site.api.post("/orders")
        def order():
            session.add(Order())

        assert (await site.http.post("/orders")).status_code == 500
    engine.dispose()


async def test_a_session_that_its_dependency_commits_is_part_of_the_request(
    postgres, world, client, caplog
):
    engine = sa.create_engine(postgres.driver_url("psycopg"))
    with engine.begin() as connection:
        connection.execute(sa.text("create table orders (id serial)"))
    await world.start(world.participant("orders", SQLAlchemy(engine)))
    site, statuses = make_site(client, "inside"), [201, 402]

    def get_db():
        with Session(engine) as session:
            yield session
            session.commit()

    @site.api.post("/orders")
    def order(session: Annotated[Session, Depends(get_db)]):
        session.execute(sa.text("insert into orders default values"))
        return Response(status_code=statuses.pop())

    replies = [await site.http.post("/orders") for _ in range(3)]
    with engine.connect() as connection:
        count = connection.scalar(sa.text("select count(*) from orders"))
    engine.dispose()
    assert ([reply.status_code for reply in replies], count) == ([402, 201, 201], 1)
    assert "joined no" not in caplog.text


async def test_a_stream_that_breaks_off_commits_nothing(site):
    @site.api.post("/pay")
    async def pay():
        async def chunks():
            yield b"%d" % await site.debit()
            raise ValueError("no")

        return StreamingResponse(chunks())

    assert ((await site.http.post("/pay")).status_code, await site.total()) == (500, 0)


@pytest.mark.parametrize("headers", [{}, {"content-length": "2"}])
async def test_a_stream_whose_caller_leaves_commits_nothing(site, headers):
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request"})

    @site.api.post("/pay")
    async def pay():
        async def chunks():
            yield b"%d" % await site.debit()
            messages.put_nowait({"type": "http.disconnect"})
            await asyncio.Event().wait()

        return StreamingResponse(chunks(), headers=headers)

    scope = {"type": "http", "method": "POST", "path": "/pay", "query_string": b""}
    scope["headers"] = [(b"idempotency-key", b"k")]
    # Starlette's middleware raises when it gets no response.
    with contextlib.suppress(RuntimeError):
        await site.app(scope, messages.get, asyncio.Queue().put)
    assert await site.total() == 0


@one_layout
async def test_a_4xx_for_a_caught_lock_timeout_asks_for_a_repeat(site, client):
    @site.api.post("/pay")
    async def pay():
        with contextlib.suppress(TransactionAborted):
            async with client.transaction():
                await site.debit()
                raise TransactionAborted(AbortReason.LOCK_TIMEOUT, "held too long")
        raise HTTPException(402)

    reply = await site.http.post("/pay")
    assert (reply.status_code, reply.headers["retry-after"], await site.total()) == (503, "1", 0)


@pytest.mark.parametrize("joins", [False, True])
async def test_no_answer_to_a_timeout_claims_that_nothing_changed(world, client, joins):
    await world.start(world.counter("a"))
    site, rows = make_site(client, "plain", timeout=0.5), []

    @site.api.post("/rows", status_code=201)
    async def insert():
        rows.append(await site.debit() if joins else 1)
        await until(lambda: not world.core.transactions.open)

    reply = await site.http.post("/rows")
    if joins:
        assert (reply.status_code, "outside the transaction remain" in reply.text) == (503, True)
    else:
        # An error would make the caller repeat it, and write a second row.
        assert (reply.status_code, rows) == (201, [1])


async def test_a_route_that_joins_nothing_is_logged_once(site, caplog):
    @site.api.post("/notes/{number}")
    async def note(number: int):
        return number

    @site.api.post("/pay")
    async def pay():
        return await site.debit()

    for path in ("/notes/1", "/notes/2", "/pay", "/missing"):
        await site.http.post(path, headers={"Idempotency-Key": path})
    (warning,) = [record for record in caplog.records if "joined no" in record.getMessage()]
    assert (warning.levelname, "POST /notes/{number}" in warning.getMessage()) == ("WARNING", True)


async def test_an_upload_is_replayed_whatever_its_boundary(site):
    @site.api.post("/scans")
    async def upload(file: UploadFile):
        return [await site.debit(), (await file.read()).decode()]

    replies = [await site.http.post("/scans", files={"file": text}) for text in (b"a", b"a", b"b")]
    assert [reply.json() for reply in replies[:2]] == [[1, "a"]] * 2
    assert replies[2].status_code == 422


def typed(kind, content, **headers):
    return {"content": content, "headers": {"content-type": kind, **headers}}


def as_json(text):
    return typed("application/json", text)


def as_form(text):
    return typed("application/x-www-form-urlencoded", text)


def zipped(data, mtime):
    return typed("text/plain", gzip.compress(data, mtime=mtime), **{"content-encoding": "gzip"})


SAME = [
    (as_json('{"a": [1, {"c": "é", "b": 2}]}'), as_json('{"a":[1,{"b":2,"c":"\\u00e9"}]}\n')),
    (as_json("{}"), typed("Application/JSON; charset=UTF-8", "{ }")),
    (as_form("a=x+y&b=%2f"), as_form("b=/&a=x%20y")),
    ({"params": {"a": 1, "b": 2}}, {"params": {"b": 2, "a": 1}}),
    ({"files": {"a": b"1", "b": b"2"}}, {"files": {"b": b"2", "a": b"1"}}),
    (zipped(b"a", 1), zipped(b"a", 2)),
    (as_json("[" * 100_000), as_json("[" * 100_000)),
    (typed(b"\xff; a*=\xff''%ff; boundary", b"\xff"),) * 2,
    (typed("text/plain; a*=1; a*0=2", "a"),) * 2,
]
DIFFERENT = [
    *(
        (as_json(one), as_json(other))
        for one, other in [
            ("[1, 2]", "[2, 1]"),
            ("1", "1.0"),
            ("1", '"1"'),
            ("1", "true"),
            ("0.10000000000000000001", "0.1"),
            ('{"a": 1, "a": 2}', '{"a": 2, "a": 1}'),
            ('{"a": 1, "a": 2}', '{"a": 2}'),
            ('{"a": 1}', '[["a", 1]]'),
            ('"a b"', '"a  b"'),
        ]
    ),
    *(
        (as_form(one), as_form(other))
        for one, other in [
            ("a=1&a=2", "a=2&a=1"),
            ("sku=a&count=2&sku=b", "sku=a&sku=b&count=2"),
            ("a=1&b=2", "a=1%26b%3D2"),
            ("a=1;b=2", "a=1%3Bb%3D2"),
            ("a=x+y", "a=x%2By"),
            ("a=%fe", "a=%ff"),
            ('{"a":"x+y="}', '{"a":"x y="}'),
        ]
    ),
    (typed("text/plain", "{}"), typed("text/plain", "{ }")),
    (typed("text/plain", "a=1"), as_form("a=1")),
    ({"files": {"a": ("one.txt", b"1")}}, {"files": {"a": ("two.txt", b"1")}}),
    ({"files": [("a", b"1"), ("a", b"2")]}, {"files": [("a", b"2"), ("a", b"1")]}),
    ({"files": {"a": b"1"}, "data": {"to": "ida"}}, {"files": {"a": b"1"}, "data": {"to": "xi"}}),
    (zipped(b"a", 1), zipped(b"b", 1)),
    [typed("application/json", f'{{"a":{n}}}', **{"content-encoding": "gzip"}) for n in (10, 99)],
]


@one_layout
@pytest.mark.parametrize(
    ("pairs", "status"), [(SAME, 200), (DIFFERENT, 422)], ids=["same", "other"]
)
async def test_a_request_is_replayed_only_if_it_was_merely_encoded_again(site, pairs, status):
    @site.api.post("/")
    async def take():
        return await site.debit()

    for number, (first, second) in enumerate(pairs):
        site.http.headers["Idempotency-Key"] = str(number)
        replies = [await site.http.post("/", **options) for options in (first, second)]
        assert [reply.status_code for reply in replies] == [200, status], (first, second)
    assert await site.total() == len(pairs)


@one_layout
async def test_a_long_content_type_does_not_stall_the_server(site):
    began_s = time.thread_time()
    await site.http.post("/", **typed('text/plain; a="' + ";" * 100_000, "a"))
    assert time.thread_time() - began_s < 1
