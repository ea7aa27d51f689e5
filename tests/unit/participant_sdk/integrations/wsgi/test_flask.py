"""The WSGI middleware, around a Flask-SQLAlchemy application that knows nothing of it."""

import contextlib
import contextvars
import dataclasses
import io
import time
import uuid
from types import SimpleNamespace

import flask
import flask_sqlalchemy
import pytest
from sqlalchemy.exc import IntegrityError

from participant_sdk import AbortReason, Participant, TransactionAborted, current_transaction, sync
from participant_sdk.integrations.wsgi import IdempotencyMiddleware, TransactionMiddleware
from participant_sdk.integrations.wsgi._environ import environ_of, facts_of
from participant_sdk.sql import SQLAlchemy
from participant_sdk.testing import LocalCoordinator

KEY = {"Idempotency-Key": "k"}
tenant = contextvars.ContextVar("tenant", default=None)


def make_app(orders, billing, events):
    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = orders.driver_url("psycopg2")
    app.config["SQLALCHEMY_BINDS"] = {"billing": billing.driver_url("psycopg")}
    app.secret_key = "none"
    db = flask_sqlalchemy.SQLAlchemy(app)

    class Order(db.Model):
        __tablename__ = "rows"
        n = db.Column(db.Integer, primary_key=True)

    class Invoice(db.Model):
        __tablename__, __bind_key__ = "rows", "billing"
        n = db.Column(db.Integer, primary_key=True)

    def write(n=1):
        db.session.add_all([Order(n=n), Invoice(n=n)])
        db.session.commit()

    @app.post("/write/<int:n>")
    def plain(n):
        write(n)
        request = flask.request
        if "raise" in request.args:
            raise ValueError("no")
        response = flask.make_response(request.data, int(request.args.get("status", 201)))
        response.call_on_close(lambda: events.append((current_transaction(), orders.rows())))
        return response

    @app.post("/twice")
    def twice():
        write()
        db.session.expunge_all()
        write()

    @app.errorhandler(IntegrityError)
    def duplicate(_):
        db.session.rollback()
        return "exists", int(flask.request.args["status"])

    @app.post("/teardown")
    def left_to_teardown():
        db.session.add_all([Order(n=1), Invoice(n=1)])
        db.session.flush()
        flask.g.commits = "commit" in flask.request.args
        return ""

    @app.teardown_request
    def commit(_):
        if flask.g.get("commits"):
            db.session.commit()

    @app.post("/stream")
    def stream():
        @flask.stream_with_context
        def chunks():
            yield from [b"x" * (1 << 20)] * 6
            write()
            if "raise" in flask.request.args:
                raise ValueError("no")

        return chunks()

    @app.post("/endless")
    def endless():
        return iter(lambda: time.sleep(0.01) or b"x", None)

    @app.post("/look")
    def look():
        request = flask.request
        user = request.environ["shop.user"]
        seen = db.session.query(Order).count(), db.session.query(Invoice).count()
        return [*seen, user.name, str(user.id), request.remote_addr, tenant.get(), request.json]

    @app.post("/receipt")
    def receipt():
        write(len(flask.session.setdefault("files", [])))
        upload = flask.request.files["file"]
        flask.session["files"] += [upload.filename]
        flask.request.environ["shop.log"].append(flask.request.environ["PATH_INFO"])
        return flask.send_file(io.BytesIO(upload.read()), download_name=upload.filename)

    @app.post("/lock")
    def lock():
        return str(bool(flask.request.environ["shop.file"]))

    with app.app_context():
        return app, db.engines[None], db.engines["billing"]


@pytest.fixture
def shop(new_postgres):
    databases = new_postgres(), new_postgres()
    for database in databases:
        database.query("create table rows (n int primary key)")

    def rows():
        first, second = (
            [n for (n,) in d.query("select n from rows order by n")] for d in databases
        )
        assert first == second
        return first

    with contextlib.ExitStack() as stack:
        coordinator = stack.enter_context(LocalCoordinator())
        client = stack.enter_context(sync.Client(coordinator.address))
        shop = SimpleNamespace(coordinator=coordinator, client=client, rows=rows, events=[])

        def serve(order="key outside", **options):
            orders = SimpleNamespace(driver_url=databases[0].driver_url, rows=rows)
            app, *engines = make_app(orders, databases[1], shop.events)
            for name, engine in zip(("billing", "orders"), reversed(engines), strict=True):
                stack.callback(engine.dispose)
                participant = Participant(name, SQLAlchemy(engine), address=coordinator.address)
                stack.enter_context(participant)
            layers = [
                lambda a: TransactionMiddleware(a, participant, **options),
                lambda a: IdempotencyMiddleware(a, client, service="s", caller=lambda _: "ida"),
            ]
            for layer in layers if order == "key outside" else reversed(layers):
                app.wsgi_app = layer(app.wsgi_app)
            return app.test_client()

        shop.serve = serve
        yield shop


def test_an_atomic_request_keeps_both_writes_or_neither(shop):
    http = shop.serve(atomic_requests=True)
    assert http.post("/write/1?status=404").status_code == 404
    assert http.post("/write/1?raise").status_code == 500
    assert http.post("/twice?status=409").text == "exists"
    assert http.post("/teardown").status_code == 200
    with pytest.raises(ValueError, match="no"):
        http.post("/stream?raise")
    assert shop.rows() == []
    assert http.post("/teardown?commit").status_code == 200
    assert http.post("/write/2?status=307", buffered=True).status_code == 307
    assert shop.events[-1] == (None, [1, 2])


def test_an_error_handler_that_rolls_back_may_answer_success(shop):
    assert shop.serve(atomic_requests=True).post("/twice?status=200").text == "exists"
    assert shop.rows() == [1]


def test_no_byte_of_a_long_success_precedes_the_commit(shop):
    http = shop.serve(atomic_requests=True)
    shop.coordinator.abort_next(AbortReason.DEADLOCK)
    refused = http.post("/stream")
    assert (refused.status_code, refused.headers["retry-after"], shop.rows()) == (503, "1", [])
    response = http.post("/stream")
    assert shop.rows() == [1]
    assert response.data == b"x" * (6 << 20)


def test_a_function_chooses_the_atomic_requests_and_a_timeout_bounds_them(shop):
    http = shop.serve(
        atomic_requests=lambda environ: "write" not in environ["PATH_INFO"], timeout=1
    )
    http.post("/write/1?status=404")
    assert shop.rows() == [1]
    assert "took longer" in http.post("/endless").text


def test_doubt_is_said_and_invites_no_repeat(shop):
    http = shop.serve(atomic_requests=True)
    fault = shop.coordinator.doubt_next(committed=True)
    response = http.post("/write/1")
    assert (response.status_code, response.headers.get("retry-after")) == (500, None)
    assert "may or may not" in response.text
    assert fault.transaction_ids[0] in response.text


@pytest.mark.parametrize("order", ["key outside", "key inside"])
def test_a_key_takes_effect_once_in_either_order(shop, order):
    http = shop.serve(order, atomic_requests=True)
    assert http.post("/write/1?status=400", headers=KEY).status_code == 400
    first, again = (http.post("/write/1", headers=KEY, data="hello") for _ in range(2))
    assert (first.status_code, first.text) == (again.status_code, again.text) == (201, "hello")
    assert again.headers["idempotent-replayed"] == "true"
    assert http.post("/write/1", headers=KEY, data="other").status_code == 422
    short = {"input_stream": io.BytesIO(b"x"), "environ_overrides": {"CONTENT_LENGTH": "9"}}
    assert http.post("/write/2", headers={"Idempotency-Key": "j"}, **short).status_code == 400
    assert shop.rows() == [1]


def test_a_request_joins_its_callers_transaction(shop):
    http = shop.serve(require_header=True)
    assert http.post("/write/1").status_code == 428
    assert http.post("/write/1", headers={"txcoord-context": "junk"}).status_code == 400
    with pytest.raises(TransactionAborted, match="answered 404"), shop.client.transaction() as tx:
        http.post("/write/1", headers=tx.headers())
        assert "txcoord-failure" in http.post("/write/2?status=404", headers=tx.headers()).headers
    with shop.client.transaction() as tx:
        http.post("/write/3", headers=tx.headers())
        assert shop.rows() == []
    assert shop.rows() == [3]


@dataclasses.dataclass
class User:
    name: str
    id: uuid.UUID


def post(http, tx, path, **options):
    """As from a thread of a server, behind middleware that knows the user and the tenant."""
    environ = {"REMOTE_ADDR": "10.1.2.3", "shop.user": User("idá", uuid.UUID(int=7))}
    context = contextvars.Context()
    context.run(tenant.set, "north")
    environ["shop.file"] = io.BytesIO()
    return context.run(http.post, path, headers=tx.headers(), environ_base=environ, **options)


def test_a_relayed_request_sees_earlier_writes_and_what_outer_middleware_knew(shop):
    first, second = shop.serve(), shop.serve()
    with shop.client.transaction() as tx:
        post(first, tx, "/write/1")
        assert post(second, tx, "/write/2").status_code == 201
        seen = post(second, tx, "/look", json={"a": 1}).json
        assert seen == [2, 2, "idá", str(uuid.UUID(int=7)), "10.1.2.3", "north", {"a": 1}]
    assert shop.rows() == [1, 2]


def test_a_session_an_upload_and_a_file_work_in_atomic_and_relayed_requests(shop):
    first, second, log = shop.serve(), shop.serve(atomic_requests=True), []

    def upload(name, **options):
        options |= {"data": {"file": (io.BytesIO(b"123"), name)}, "environ_base": {"shop.log": log}}
        return contextvars.Context().run(second.post, "/receipt", buffered=True, **options)

    assert upload("a").data == b"123"
    shop.coordinator.abort_next(AbortReason.DEADLOCK)
    assert "set-cookie" not in upload("lost").headers
    with shop.client.transaction() as tx:
        post(first, tx, "/write/9")
        assert upload("b", headers=tx.headers()).data == b"123"
    with second.session_transaction() as session:
        assert (session["files"], shop.rows(), log) == (["a", "b"], [0, 1, 9], ["/receipt"] * 3)


def test_the_environment_of_the_process_is_not_relayed(monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "secret")
    facts = facts_of({"SHOP_PASSWORD": "secret", "PATH_INFO": "/"})
    assert "secret" not in repr(facts)
    assert environ_of(facts, b"")["SHOP_PASSWORD"] == "secret"


@pytest.mark.parametrize(
    ("path", "size", "status"),
    [("/write/2", 3 << 20, 413), ("/write/2?status=404", 0, 404), ("/lock", 0, 500)],
    ids=["too large", "an error status", "a value that cannot be copied"],
)
def test_a_relayed_request_that_fails_changes_nothing(shop, path, size, status):
    first, second = shop.serve(), shop.serve()
    with pytest.raises(TransactionAborted), shop.client.transaction() as tx:
        post(first, tx, "/write/1")
        assert post(second, tx, path, data=b"x" * size).status_code == status
    assert shop.rows() == []


def test_options_that_exclude_each_other_are_refused():
    with pytest.raises(ValueError, match="Pass one of them"):
        TransactionMiddleware(None, Participant("p"), atomic_requests=True, require_header=True)
