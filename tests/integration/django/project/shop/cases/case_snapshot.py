from asgiref.sync import sync_to_async
from django.db import transaction

from participant_sdk import AbortReason, TransactionAborted, TransactionError
from participant_sdk.integrations.django import atomic, snapshot
from shop.cases.base import Case, in_thread, names
from shop.models import Item

ALIASES = ("default", "billing")


def create(name):
    """From another thread, as another request would."""

    @atomic
    def in_both():
        for alias in ALIASES:
            Item.objects.using(alias).create(name=name)

    in_thread(in_both, inherit=False).result()


class Snapshots(Case):
    def test_every_alias_shows_one_moment(self):
        create("before")
        with snapshot():
            create("after")
            for alias in ALIASES:
                with transaction.atomic(using=alias), atomic():
                    self.assertEqual(names(alias), ["before"])
                self.assertEqual(len(list(Item.objects.using(alias).iterator())), 1)
        self.assertEqual(names("billing"), ["after", "before"])

    async def test_it_decorates_an_async_function(self):
        @snapshot("billing")
        async def count():
            await sync_to_async(create)("after")
            return await Item.objects.using("billing").acount()

        self.assertEqual(await count(), 0)

    def test_a_write_or_a_lock_is_refused(self):
        create("a")
        for items in (Item.objects.using(alias) for alias in ALIASES):
            for misuse in (items.all().delete, items.select_for_update().get):
                with self.assertRaises(TransactionAborted) as caught, snapshot():
                    misuse()
                self.assertIs(caught.exception.reason, AbortReason.READ_ONLY_VIOLATED)

    def test_an_alias_that_was_not_listed_is_refused(self):
        with self.assertRaisesRegex(TransactionError, "billing"), snapshot("default"):
            names("billing")

    def test_it_is_refused_inside_djangos_own_atomic(self):
        with self.assertRaises(TransactionError), transaction.atomic(), snapshot():
            names("default")
