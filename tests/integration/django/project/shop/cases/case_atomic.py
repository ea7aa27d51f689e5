"""Transactions across aliases, and under TestCase."""

import asyncio
import functools

from asgiref.sync import sync_to_async
from django.core.management import call_command
from django.db import connections, transaction
from django.db.backends.signals import connection_created
from django.test import SimpleTestCase, TestCase

from participant_sdk import (
    AbortReason,
    AlreadyCommitted,
    TransactionAborted,
    TransactionNotAllowed,
    TransactionOption,
)
from participant_sdk.integrations.django import atomic, client, snapshot
from shop.cases.base import Boom, Case, aborting, in_thread, names
from shop.models import Item
from shop.urls import add_both, committed


class AcrossAliases(Case):
    def test_both_commit_or_neither(self):
        with aborting():
            add_both("undone")
        with atomic() as tx:
            add_both("abandoned")
            tx.abort()
        atomic(add_both)("bare")
        atomic(timeout=20)(add_both)("with options")
        assert names() == names("billing") == ["bare", "with options"]

    def test_a_clients_transaction_is_as_good(self):
        with client().transaction():
            add_both("by a client")
        assert names() == names("billing") == committed[-1:] == ["by a client"]

    def test_a_method_uses_the_orm_in_its_callers_transaction(self):
        with aborting():
            client().call("billing", "add", name="undone")
        with atomic():
            client().call("billing", "add", name="kept")
            assert names("billing") == ["kept"]
        assert names("billing") == ["kept"]

    def test_an_operation_id_commits_once(self):
        once = atomic(operation_id="once", request=None)(add_both)
        once("a")
        self.assertRaises(AlreadyCommitted, once, "b")
        assert names() == ["a"]

    async def test_async_code_is_inside(self):
        @atomic
        async def add(name):
            await asyncio.gather(
                *(Item.objects.using(alias).acreate(name=name) for alias in ("default", "billing"))
            )
            assert name in [item.name async for item in Item.objects.aiterator()]
            if name == "undone":
                raise Boom

        await add("kept")
        with self.assertRaises(Boom):
            await add("undone")
        for alias in ("default", "billing"):
            assert [item.name async for item in Item.objects.using(alias)] == ["kept"]

    def test_a_write_to_a_stock_engine_is_refused_even_if_that_is_caught(self):
        stock, early = Item.objects.using("stock"), connections["stock"].cursor()
        writes = [
            lambda: stock.create(name="a"),
            lambda: early.execute("DELETE FROM shop_item"),
            lambda: early.executescript("DELETE FROM shop_item"),
        ]
        for write in writes:
            with self.assertRaisesRegex(TransactionAborted, "ENGINE"), atomic():
                add_both("a")
                self.assertRaises(TransactionNotAllowed, write)
        assert names() == names("stock") == []

    def test_a_stock_engine_may_be_read_and_written_on_purpose(self):
        stock = Item.objects.using("stock")
        with atomic():
            with atomic(TransactionOption.SUPPRESS):
                stock.create(name="a")
            with transaction.atomic(using="stock"):
                assert stock.extra(select={"update": "1"}).get().name == "a"
                assert stock.explain()
            transaction.on_commit(lambda: stock.create(name="b"))
        assert names("stock") == ["a", "b"]

    def test_a_hook_on_a_stock_engine_waits_for_the_commit(self):
        log, stock = [], transaction.atomic(using="stock")

        def hook(name):
            transaction.on_commit(lambda: log.append(name), using="stock")

        with aborting():
            hook("aborted")
        with atomic():
            hook("bare")
            with stock:
                hook("inner")
            with self.assertRaises(Boom), stock:
                hook("undone")
                raise Boom
            assert log == []
        with stock:
            atomic(hook)("outer")
            assert log == ["bare", "inner"]
        assert log == ["bare", "inner", "outer"]

    def test_closing_an_abandoned_generator_leaves_the_running_code_inside(self):
        def rows():
            with atomic():
                yield

        in_thread(functools.partial(next, abandoned := rows())).result()
        with aborting():
            abandoned.close()
            add_both("undone")
        assert names() == names("billing") == []

    async def test_threads_of_asgirefs_pool_are_inside(self):
        def add(name):
            add_both(name)
            connections.close_all()

        with self.assertRaises(Boom):
            async with atomic():
                await sync_to_async(add, thread_sensitive=False)("undone")
                assert await Item.objects.aexists()
                raise Boom
        assert not await Item.objects.aexists()

    def test_a_stock_engine_may_connect_inside(self):
        def set_up(connection, **_):
            connection.cursor().execute("PRAGMA cache_size = 100")

        copy = connections["stock"].copy()
        connection_created.connect(set_up, type(copy))
        with atomic(), copy.cursor() as cursor:
            assert cursor.execute("SELECT 1").fetchone() == (1,)

    def test_migrations_run_beside_running_participants(self):
        atomic(add_both)("before")
        for alias in ("default", "billing"):
            call_command("migrate", "shop", "zero", database=alias, verbosity=0)
            call_command("migrate", database=alias, verbosity=0)
        atomic(add_both)("after")
        assert names() == names("billing") == ["after"]


class UnderTestCase(TestCase):
    databases = "__all__"

    @classmethod
    def setUpTestData(cls):
        add_both("fixture")

    def test_a_transaction_sees_the_tests_rows_and_an_abort_undoes_only_its_own(self):
        with self.captureOnCommitCallbacks() as hooks:
            with aborting():
                assert names() == names("billing") == ["fixture"]
                add_both("undone")
            with atomic():
                add_both("kept")
        assert names() == names("billing") == ["fixture", "kept"]
        assert len(hooks) == 1

    def test_an_atomic_request_aborts_on_an_error_status(self):
        assert self.client.post("/add/refused").status_code == 402
        assert self.client.post("/add/kept").status_code == 201
        assert names() == names("billing") == ["fixture", "kept"]

    def test_an_abort_undoes_a_joined_request(self):
        with atomic() as tx:
            assert self.client.post("/add/undone", headers=tx.headers()).status_code == 201
            tx.abort()
        assert names() == names("billing") == ["fixture"]

    def test_read_only_work_cannot_write(self):
        for block in (snapshot, functools.partial(atomic, read_only=True)):
            for alias in ("default", "billing"):
                with self.subTest(block=block, alias=alias):
                    with self.assertRaises(TransactionAborted) as caught, block():
                        assert "fixture" in names(alias)
                        Item.objects.using(alias).create(name="refused")
                    assert caught.exception.reason is AbortReason.READ_ONLY_VIOLATED
        add_both("later")
        assert names() == names("billing") == ["fixture", "later"]


class WithNoDatabase(SimpleTestCase):
    def test_a_view_can_be_posted_to(self):
        assert self.client.post("/ambient").status_code == 200
