"""What holds on each engine, inside a transaction."""

import datetime
import functools
import io
import threading
import unittest

from django.db import IntegrityError, OperationalError, connections, transaction
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext

from participant_sdk import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionNotAllowed,
    TransactionOption,
)
from participant_sdk.integrations.django import atomic, client
from shop.cases.base import Boom, Case, aborting, in_thread, names
from shop.models import Item

INSERT = "INSERT INTO shop_item (name, count) VALUES (%s, 0)"


class OnEachEngine:
    def setUp(self):
        self.items = Item.objects.using(self.alias)
        self.connection = connections[self.alias]
        self.is_postgres = self.connection.vendor == "postgresql"
        self.log = []

    def add(self, name, **fields):
        return self.items.create(name=name, **fields)

    def inner(self, **options):
        return transaction.atomic(using=self.alias, **options)

    def hook(self, name, **options):
        transaction.on_commit(lambda: self.log.append(name), using=self.alias, **options)

    def run_sql(self, sql, *parameters):
        with connections[self.alias].cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return cursor.fetchone() if cursor.description else None

    def stored(self):
        return names(self.alias)

    def test_nobody_sees_a_write_before_the_commit(self):
        with atomic():
            self.add("a")
            assert in_thread(self.stored, inherit=False).result() == []
            assert self.stored() == ["a"]
        assert self.stored() == ["a"]

    def test_values_read_back_as_they_do_outside(self):
        at = datetime.datetime(2026, 3, 28, 9, tzinfo=datetime.UTC)
        with atomic():
            self.items.bulk_create([Item(name="é☃'%", at=at, data={"a": [1]})])
            inside = list(self.items.values_list("name", "at", "data"))
        assert inside == list(self.items.values_list("name", "at", "data"))
        assert inside == [("é☃'%", at, {"a": [1]})]

    def test_an_inner_atomic_is_a_savepoint(self):
        with atomic():
            with self.inner():
                self.add("kept")
                with self.assertRaises(Boom), self.inner():
                    self.add("raised")
                    raise Boom
            with self.inner():
                self.add("marked")
                transaction.set_rollback(True, using=self.alias)
        assert self.stored() == ["kept"]

    def test_an_integrity_error_is_djangos_and_a_savepoint_undoes_it(self):
        with atomic():
            self.add("a")
            with self.assertRaises(IntegrityError), self.inner():
                self.add("a")
            assert self.items.get_or_create(name="b")[1]
        assert self.stored() == ["a", "b"]

    def test_get_or_create_that_loses_a_race_gets_the_winners_row(self):
        def overtake():
            in_thread(lambda: self.add("a", count=1), inherit=False).result()
            return 2

        with atomic():
            item, is_new = self.items.get_or_create(name="a", defaults={"count": overtake})
            self.items.bulk_create([Item(name="a"), Item(name="b")], ignore_conflicts=True)
        assert (item.count, is_new, self.stored()) == (1, False, ["a", "b"])

    def test_an_error_that_is_caught_with_no_savepoint_aborts(self):
        with self.assertRaisesRegex(TransactionAborted, "was caught"), atomic():
            self.add("a")
            with self.assertRaises(IntegrityError):
                self.add("a")
            with self.assertRaises(TransactionManagementError):
                self.add("b")
        assert self.stored() == []

    def test_an_error_in_a_block_with_no_savepoint_aborts(self):
        with self.assertRaises(TransactionAborted), atomic():  # noqa: SIM117
            with self.assertRaises(Boom), self.inner(savepoint=False):
                self.add("a")
                raise Boom
        assert self.stored() == []

    def test_set_rollback_aborts_in_silence(self):
        with atomic():
            self.add("a")
            self.hook("a")
            transaction.set_rollback(True, using=self.alias)
        assert self.stored() == self.log == []

    def test_a_foreign_key_that_fails_at_the_commit_is_an_integrity_error(self):
        with self.assertRaises(IntegrityError), atomic():
            self.add("a", parent_id=999_999)
        assert self.stored() == []

    def test_what_atomic_forbids_is_forbidden(self):
        with atomic():
            with self.assertRaisesRegex(RuntimeError, "durable"), self.inner(durable=True):
                pass
            manual = functools.partial(transaction.set_autocommit, True)
            for end in (transaction.commit, transaction.rollback, manual):
                self.assertRaises(TransactionManagementError, end, self.alias)
            assert not transaction.get_autocommit(self.alias)
        assert transaction.get_autocommit(self.alias)

    def test_it_is_refused_inside_djangos_own_transaction(self):
        with self.assertRaisesRegex(TransactionNotAllowed, "outside"), self.inner(), atomic():
            self.add("a")

    def test_hooks_run_in_order_after_the_real_commit(self):
        with atomic():
            self.add("a")
            self.hook(1)
            with self.inner():
                self.hook(2)
            with self.assertRaises(Boom), self.inner():
                with self.inner():
                    self.hook("undone")
                raise Boom
            transaction.on_commit(lambda: self.add(f"after {self.stored()}"), self.alias)
            assert self.log == []
        with aborting():
            self.hook("aborted")
        assert self.log == [1, 2]
        assert self.stored() == ["a", "after ['a']"]

    def test_a_hooks_error_is_raised_unless_it_is_robust(self):
        with self.assertLogs("participant_sdk"), self.assertRaises(ZeroDivisionError), atomic():
            self.add("a")
            transaction.on_commit(lambda: int("x"), self.alias, robust=True)
            self.hook("runs")
            transaction.on_commit(lambda: 1 / 0, self.alias)
            self.hook("skipped")
        assert (self.stored(), self.log) == (["a"], ["runs"])

    def test_select_for_update_locks_until_the_decision(self):
        def lock(**options):
            with self.inner():
                return len(self.items.select_for_update(**options))

        def try_inside():
            with atomic():
                self.assertRaises(OperationalError, lock, nowait=True)
                self.add("b")
                return lock(skip_locked=True)

        self.add("a")
        with atomic():
            assert len(self.items.select_for_update()) == 1
            assert in_thread(try_inside, inherit=False).result() == 1
        assert self.stored() == ["a", "b"]

    def test_a_lock_timeout_is_an_operational_error_that_run_retries(self):
        def update():
            self.log.append("tried")
            try:
                with self.inner():
                    self.items.update(count=2)
            except OperationalError as error:
                self.log.append(error.reason)
                timed_out.set()
                raise

        self.add("a")
        timed_out = threading.Event()
        with atomic():
            self.items.update(count=1)
            retrying = in_thread(lambda: client().run(update), inherit=False)
            assert timed_out.wait(10)
        retrying.result()
        assert self.log[:3] == ["tried", AbortReason.LOCK_ACQUIRE_TIMEOUT, "tried"]
        assert self.items.get().count == 2

    def test_iterator_works_and_may_be_left_open(self):
        with atomic():
            self.items.bulk_create(Item(name=str(n)) for n in range(5))
            for item in self.items.iterator(chunk_size=2):
                self.add(f"of {item.name}")
            next(unfinished := self.items.iterator(chunk_size=1))
        unfinished.close()
        assert len(self.stored()) == 10

    def test_an_iterator_from_outside_feeds_transactions(self):
        self.items.bulk_create(Item(name=str(n)) for n in range(3))
        for item in self.items.iterator(chunk_size=1):
            with atomic():
                self.add(f"of {item.name}")
        assert len(self.stored()) == 6

    def test_a_cursor_from_outside_follows_the_running_code(self):
        for logs in (False, True):
            self.connection.force_debug_cursor = logs
            self.addCleanup(setattr, self.connection, "force_debug_cursor", False)
            with self.connection.cursor() as cursor:
                with aborting():
                    cursor.execute(INSERT, ["undone"])
                cursor.execute(INSERT, [str(logs)])
        assert self.stored() == ["False", "True"]

    def test_a_cursor_from_inside_is_refused_elsewhere(self):
        with atomic():
            cursor = self.connection.cursor()
        self.assertRaises(TransactionEnded, cursor.execute, INSERT, ["late"])
        with self.assertRaises(TransactionNotAllowed), atomic():
            cursor = self.connection.cursor()
            in_thread(lambda: cursor.execute(INSERT, ["stray"]), inherit=False).result()
        assert self.stored() == []

    def test_hidden_commits_are_refused(self):
        commits = [lambda: self.run_sql("COMMIT"), lambda: self.connection.connection.commit()]
        commits.append(lambda: self.connection.cursor().connection.commit())
        if not self.is_postgres:
            commits.append(lambda: self.run_sql("CREATE TABLE other (n int)"))
        for commit in commits:
            with self.assertRaises(TransactionAborted), atomic():
                self.add("a")
                self.assertRaises(TransactionNotAllowed, commit)
        assert self.stored() == []

    def test_each_transaction_finds_the_session_as_it_was_set_up(self):
        name = "app.tenant" if self.is_postgres else "@tenant"
        read = f"SELECT current_setting('{name}')" if self.is_postgres else f"SELECT {name}"
        who = "SELECT pg_backend_pid()" if self.is_postgres else "SELECT connection_id()"
        seen = []
        for number in range(6):
            with atomic():
                assert self.run_sql(read) == ("set up",)
                self.run_sql(f"SET {name} = 'changed'")
                self.add(str(number))
                seen.append(self.run_sql(who))
        assert len(set(seen)) < len(seen)

    def test_a_thread_with_the_context_is_inside(self):
        with aborting():
            in_thread(lambda: self.add("a")).result()
            assert self.stored() == ["a"]
        assert self.stored() == []

    def test_parallel_threads_may_each_have_savepoints(self):
        first_in, second_in, first_out = (threading.Event() for _ in range(3))

        def second():
            first_in.wait(10)
            with self.inner():
                second_in.set()
                first_out.wait(10)
                self.add("second")

        with atomic():
            other = in_thread(second)
            with self.inner():
                first_in.set()
                second_in.wait(10)
                self.add("first")
            first_out.set()
            other.result()
        assert self.stored() == ["first", "second"]

    def test_a_rollback_never_undoes_a_parallel_threads_write_in_silence(self):
        entered = threading.Event()
        with self.assertRaisesRegex(TransactionAborted, "ORPHAN_CALL"), atomic():
            other = in_thread(lambda: entered.wait(10) and self.add("theirs"))
            with self.assertRaises(TransactionAborted), self.inner():
                entered.set()
                other.result()
                raise Boom
        assert self.stored() == []

    def test_closing_the_connection_leaves_the_transaction_alone(self):
        with atomic():
            self.add("a")
            self.connection.close_if_unusable_or_obsolete()
            self.connection.close()
            self.add("b")
        assert self.stored() == ["a", "b"]

    def test_suppress_and_create_leave_the_transaction(self):
        with aborting():
            self.add("undone")
            with atomic(TransactionOption.SUPPRESS):
                self.add("suppressed")
            with atomic(TransactionOption.CREATE):
                self.add("created")
                transaction.on_commit(lambda: self.add("hooked"), self.alias)
        assert self.stored() == ["created", "hooked", "suppressed"]

    def test_read_only_refuses_a_write(self):
        with self.assertRaisesRegex(TransactionAborted, "READ_ONLY"), atomic(read_only=True):
            assert list(self.items.iterator()) == []
            self.add("a")

    def test_only_the_applications_queries_are_logged(self):
        with CaptureQueriesContext(self.connection) as queries, atomic():
            self.add("a")
        assert [query["sql"][:6] for query in queries] == ["INSERT"]


class OnDefault(OnEachEngine, Case):
    alias = "default"

    def test_copy_and_composed_sql_are_inside(self):
        def copy(name):
            sql = "COPY shop_item (name, count) FROM STDIN"
            with self.connection.cursor() as cursor:
                if hasattr(cursor, "copy_expert"):
                    return cursor.copy_expert(sql, io.StringIO(f"{name}\t0\n"))
                with cursor.copy(sql) as copying:
                    return copying.write_row((name, 0))

        with aborting():
            copy("undone")
        with atomic():
            copy("kept")
            assert self.connection.ops.compose_sql("%s", ["a"]) == "'a'"
        assert self.stored() == ["kept"]


@unittest.skipIf(connections["billing"].vendor != "mysql", "The same engine as the default.")
class OnBilling(OnEachEngine, Case):
    alias = "billing"
