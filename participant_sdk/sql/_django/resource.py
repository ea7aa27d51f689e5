"""One alias of Django's DATABASES, as a resource."""

import dataclasses
from typing import Any
from urllib.parse import quote

from django.db import connections

from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk.resource import Host
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._dialects.dialect import Dialect
from participant_sdk.sql._dialects.mysql import Mysql
from participant_sdk.sql._dialects.postgresql import Postgresql
from participant_sdk.sql._django.gate import BranchConnection
from participant_sdk.sql._django.pool import DjangoPool
from participant_sdk.sql._resource.open_database import OpenDatabase
from participant_sdk.sql._resource.resource import SqlResource


class DjangoDatabase(SqlResource):
    def __init__(self, alias: str, vendor: str) -> None:
        self._alias, self._vendor = alias, vendor
        settings = connections.settings[alias]
        # On MariaDB and MySQL, Django sets the level for the whole session.
        level = settings["OPTIONS"].get("isolation_level") if vendor == "postgresql" else None
        isolation = _isolation(level) if level is not None else None
        super().__init__(self._url(), isolation, settings.get("LOCK_ACQUIRE_TIMEOUT", 5.0))
        self._pool_size = settings.get("TRANSACTION_POOL_SIZE", 20)
        if type(self._pool_size) is not int or self._pool_size < 1:
            raise ValueError(f"TRANSACTION_POOL_SIZE must be 1 or more, not {self._pool_size!r}.")

    def _url(self) -> str:
        """For messages, which leave out the password that it holds."""
        settings = connections.settings[self._alias]
        user, password, host, name = (
            quote(str(settings[key]), safe="") for key in ("USER", "PASSWORD", "HOST", "NAME")
        )
        port = f":{settings['PORT']}" if settings["PORT"] else ""
        return f"{self._vendor}://{user}{password and ':'}{password}@{host}{port}/{name}"

    def _new_dialect(self) -> Dialect:
        return Postgresql() if self._vendor == "postgresql" else Mysql()

    def _new_pool(self) -> DjangoPool:
        return DjangoPool(self._alias, self._pool_size)

    async def open(self, host: Host) -> None:
        # The test runner renames the database.
        self._settings = dataclasses.replace(self._settings, url=self._url())
        await super().open(host)

    def connect(self, transaction: LocalTransaction) -> BranchConnection:
        return BranchConnection(self._opened(), transaction)

    def branch(self, transaction: LocalTransaction) -> Branch | None:
        database = self._open
        return None if database is None else database.branches.get(transaction.id)

    def look_back(self, branch: Branch) -> None:
        """Raises if an abort would leave a write behind."""
        if (database := self._open) is not None and branch.connection is not None:
            loop_thread.run(_look_back(database, branch), database.loop)


async def _look_back(database: OpenDatabase, branch: Branch) -> None:
    # On the loop, where the branch cannot have given its connection away meanwhile.
    if branch.connection is not None and database.branches.get(branch.gid.transaction_id):
        await database.look_back(branch, branch.connection)


def _isolation(level: Any) -> str:
    from django.db.backends.postgresql.psycopg_any import IsolationLevel  # type: ignore

    if level not in list(IsolationLevel):
        raise ValueError(f"isolation_level must be an IsolationLevel, not {level!r}.")
    return str(IsolationLevel(level).name)
