import contextlib
import contextvars
from concurrent.futures import ThreadPoolExecutor

from django.db import connections
from django.test import TransactionTestCase

from participant_sdk.integrations.django import atomic
from shop.models import Item


class Boom(Exception):
    pass


def names(alias="default"):
    return sorted(Item.objects.using(alias).values_list("name", flat=True))


def in_thread(function, *, inherit=True):
    def run():
        try:
            return function()
        finally:
            connections.close_all()

    context = contextvars.copy_context() if inherit else contextvars.Context()
    pool = ThreadPoolExecutor(1)
    future = pool.submit(context.run, run)
    pool.shutdown(wait=False)
    return future


@contextlib.contextmanager
def aborting(**options):
    with contextlib.suppress(Boom), atomic(**options):
        yield
        raise Boom


class Case(TransactionTestCase):
    databases = "__all__"

    def _should_reload_connections(self):
        return False

    def _fixture_teardown(self):
        """Much quicker than a flush."""
        for alias in connections:
            with connections[alias].cursor() as cursor:
                cursor.execute("DELETE FROM shop_item")
