"""What Django loads."""

from django.db.backends.mysql import base, creation

from participant_sdk.integrations.django._engine import Creation, Engine


class DatabaseCreation(Creation, creation.DatabaseCreation):
    pass


class DatabaseWrapper(Engine, base.DatabaseWrapper):
    creation_class = DatabaseCreation
