import io
import logging
from concurrent import futures
from unittest import mock

from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.core.signals import got_request_exception
from django.db import connections
from django.test import AsyncClient, Client, override_settings

from participant_sdk import TransactionAborted
from participant_sdk.integrations.django import atomic
from shop.cases.base import Boom, Case, in_thread, names
from shop.models import Item
from shop.urls import committed, entered, go_on

KEY = {"idempotency-key": "1", "x-user": "ida"}


def post(*arguments, **options):
    """From a thread that is in no transaction, like a server's."""
    http = Client(raise_request_exception=False)
    return in_thread(lambda: http.post(*arguments, **options), inherit=False).result()


class Requests(Case):
    def setUp(self):
        committed.clear()
        self.enterContext(mock.patch.object(logging.getLogger("django.request"), "disabled", True))

    def test_only_a_success_commits(self):
        statuses = {"kept": 201, "refused": 402, "missing": 404, "raises": 500, "deadlock": 503}
        with self.assertLogs("participant_sdk"):
            assert {name: post(f"/add/{name}").status_code for name in statuses} == statuses
        assert names() == names("billing") == committed == ["kept"]

    def test_a_commit_that_fails_takes_the_place_of_the_success(self):
        with self.assertLogs("participant_sdk"):
            response = post("/add/orphan")
        assert response.status_code == 500 and not response.cookies
        assert names() == names("billing") == committed == []

    def test_what_handles_a_views_error_runs_after_the_rollback(self):
        def record(**_):
            Item.objects.create(name=f"error {len(names())}")
            connections.close_all()

        got_request_exception.connect(record)
        self.addCleanup(got_request_exception.disconnect, record)
        assert post("/add/raises").status_code == 500
        assert post("/add/raises", headers=KEY | {"x-user": "eva"}).status_code == 500
        asgi = AsyncClient(raise_request_exception=False)
        assert async_to_sync(asgi.post)("/add/raises").status_code == 500
        assert (names(), names("billing")) == (["error 0", "error 1", "error 2"], [])

    def test_an_aliass_own_atomic_requests_never_undoes_that_alias_alone(self):
        self.enterContext(mock.patch.dict(connections.settings["default"], ATOMIC_REQUESTS=True))
        assert post("/add/marked").status_code == 201
        with self.assertLogs("participant_sdk"):
            assert post("/add/caught").status_code == 500
        assert post("/add/kept").status_code == 201
        assert names() == names("billing") == ["kept"]

    def test_a_header_may_be_required(self):
        with override_settings(TXCOORD={"REQUIRE_HEADER": True, "CALLER": "shop.urls.caller"}):
            assert post("/add/refused").status_code == 428
            assert self.client.get("/ambient").status_code == 200
            with atomic() as tx:
                post("/add/joined", headers=tx.headers())
        assert names() == ["joined"]

    def test_a_request_that_outlasts_the_timeout_aborts(self):
        self.enterContext(override_settings(TXCOORD=settings.TXCOORD | {"TIMEOUT": 0.5}))
        for headers in ({}, KEY | {"x-user": "max"}):
            with self.assertLogs("participant_sdk"):
                assert post("/linger/a", headers=headers).status_code == 503
        assert names() == names("billing") == []

    def test_a_repeated_key_waits_only_if_that_is_asked_for(self):
        def send():
            return post("/slow/a", headers=KEY | {"idempotency-key": "waits"})

        first = in_thread(send)
        assert entered.wait(10)
        assert send().status_code == 409
        with override_settings(TXCOORD=settings.TXCOORD | {"WAIT": True}):
            second = in_thread(send)
            assert not futures.wait([second], 0.2).done
            go_on.set()
            assert second.result().json() == first.result().json()

    def test_safe_methods_and_non_atomic_views_get_no_transaction(self):
        assert post("/ambient").json()["inside"]
        assert not post("/alone").json()["inside"]
        assert not self.client.get("/ambient").json()["inside"]

    def test_a_stream_is_held_until_the_commit(self):
        response = self.client.post("/stream/a")
        assert names() == names("billing") == ["a"]
        assert response.getvalue() == b"first,last"

    async def test_sync_and_async_views_work_under_asgi(self):
        for path, status in {"async/a": 201, "async/refused": 402, "add/b": 201}.items():
            assert (await self.async_client.post(f"/{path}")).status_code == status
        assert await sync_to_async(lambda: names() + names("billing"))() == ["a", "b"] * 2

    def test_an_async_view_works_under_wsgi(self):
        assert [post(f"/async/{name}").status_code for name in ("a", "refused")] == [201, 402]
        assert names() == names("billing") == ["a"]

    def test_joined_requests_share_their_callers_fate(self):
        with self.assertRaises(Boom), atomic() as tx:
            assert post("/add/a", headers=tx.headers()).json()["count"] == 1
            assert post("/add/b", headers=tx.headers()).json()["count"] == 2
            raise Boom
        with self.assertRaisesRegex(TransactionAborted, "ValueError"), atomic() as tx:
            assert post("/add/raises", headers=tx.headers()).status_code == 500
        with atomic() as tx:
            post("/add/c", headers=tx.headers())
        assert names() == names("billing") == ["c"]

    def test_a_malformed_header_is_refused(self):
        assert post("/add/a", headers={"txcoord-context": "nonsense"}).status_code == 400
        assert names() == []

    def test_a_repeated_key_gets_the_saved_response(self):
        def send(name):
            upload = io.BytesIO(b"x" * (3 << 20))
            return post(f"/add/{name}", {"note": "é", "file": upload}, headers=KEY)

        assert send("refused").status_code == 402
        first, second = send("a"), send("a")
        assert first.json()["form"] == {"note": "é"} and first.json()["files"] == [3 << 20]
        assert (second.status_code, second.json()) == (201, first.json())
        assert second["idempotent-replayed"] == "true"
        assert second.cookies.output() == first.cookies.output()
        assert send("b").status_code == 422
        assert post("/add/b", headers={"idempotency-key": "1"}).status_code == 403
        assert names() == names("billing") == committed == ["a"]
