from unittest import mock

from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, User
from django.db import connections
from django.test import TransactionTestCase

from participant_sdk import TransactionNotAllowed, current_transaction
from participant_sdk.integrations.django import atomic


def row(sql, alias="default"):
    with connections[alias].cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()


class NewProject(TransactionTestCase):
    databases = "__all__"

    def _fixture_teardown(self):
        """No case minds another's rows, and a flush is slow."""

    def test_the_admin_logs_in_and_saves(self):
        def fail(*_):
            assert current_transaction() is not None
            raise ZeroDivisionError

        User.objects.create_superuser("ida", password="pw")
        self.client.post("/admin/login/", {"username": "ida", "password": "pw"})
        for _ in range(2):
            form, key = {"name": "kept"}, {"idempotency-key": "1"}
            saved = self.client.post("/admin/auth/group/add/", form, headers=key)
            self.assertContains(self.client.get(saved["location"]), "kept")
        with (
            mock.patch("django.contrib.auth.admin.GroupAdmin.response_add", fail),
            self.assertLogs("django.request"),
            self.assertRaises(ZeroDivisionError),
        ):
            self.client.post("/admin/auth/group/add/", {"name": "undone"})
        assert Group.objects.get().name == LogEntry.objects.get().object_repr == "kept"

    def test_options_and_the_time_zone_hold_inside(self):
        settings = "current_setting('transaction_isolation'), current_setting('role')"
        user = connections["billing"].settings_dict["USER"]
        for _ in range(2):
            with atomic():
                isolation, role, at = row(f"SELECT {settings}, 'epoch'::timestamptz", "billing")
                connections["billing"].cursor().execute("SET TIME ZONE 'UTC'; RESET ROLE")
            assert (isolation, role, at.hour) == ("repeatable read", user, 9)

    def test_a_replica_is_read_and_never_written(self):
        with self.assertRaises(TransactionNotAllowed), atomic():
            assert not Group.objects.using("replica").filter(name="stray").exists()
            Group.objects.using("replica").create(name="stray")

    def test_a_connection_that_died_while_idle_is_replaced(self):
        with atomic():
            (pid,) = row("SELECT pg_backend_pid()")
        row(f"SELECT pg_terminate_backend({pid}, 5000)")
        for _ in range(3):
            with atomic():
                assert row("SELECT pg_backend_pid()") != (pid,)

    def test_types_are_registered_as_outside(self):
        with atomic():
            assert row("SELECT 'a=>b'::hstore") == ({"a": "b"},)
