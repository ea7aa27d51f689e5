import os

from django.apps import AppConfig
from django.db.backends.signals import connection_created

from participant_sdk.integrations.django import participant


def set_up(connection, **_):
    statements = {"postgresql": "SET app.tenant = 'set up'", "mysql": "SET @tenant = 'set up'"}
    if connection.vendor in statements:
        with connection.cursor() as cursor:
            cursor.execute(statements[connection.vendor])


class Shop(AppConfig):
    name = "shop"

    def ready(self):
        connection_created.connect(set_up)
        if "CHANGE" not in os.environ:
            participant("billing").method(self.add)

    def add(self, name: str) -> None:
        self.get_model("Item").objects.using("billing").create(name=name)
