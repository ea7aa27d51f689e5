import io
import logging
from unittest import mock

from asgiref.sync import sync_to_async
from django.test import Client

from participant_sdk import TransactionAborted
from participant_sdk.integrations.django import atomic
from shop.cases.base import Boom, Case, in_thread, names
from shop.urls import committed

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
        statuses = {"kept": 201, "refused": 402, "missing": 404, "raises": 500}
        assert {name: post(f"/add/{name}").status_code for name in statuses} == statuses
        assert names() == names("billing") == committed == ["kept"]

    def test_a_commit_that_fails_takes_the_place_of_the_success(self):
        with self.assertLogs("participant_sdk"):
            response = post("/add/orphan")
        assert response.status_code == 500 and not response.cookies
        assert names() == names("billing") == committed == []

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
