"""Connections for branches. Django makes each, so that it is set up like all of Django's others."""

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from django.db import Error, connections

from participant_sdk._context.loop_thread import at_once
from participant_sdk._context.scope import TOP, ambient
from participant_sdk.sql._base.connection import SET_UP
from participant_sdk.sql._dialects import mysql_session, postgresql_session
from participant_sdk.sql._drivers.dbapi import DbapiConnection, DbapiPool
from participant_sdk.sql._drivers.recording import recording_dbapi

T = TypeVar("T")

_WAIT_S = 30.0


class DjangoPool(DbapiPool):
    def __init__(self, alias: str, size: int) -> None:
        super().__init__(size)
        self._alias = alias
        self.places = threading.Semaphore(size)
        self.idle: collections.deque[DjangoConnection] = collections.deque()

    def _check_out(self) -> "DjangoConnection":
        if not self.places.acquire(timeout=_WAIT_S):
            raise TimeoutError("No connection became free. Raise TRANSACTION_POOL_SIZE.")
        with contextlib.suppress(IndexError):
            return self.idle.pop()
        try:
            with ambient(TOP):
                return self._connect()
        except BaseException as error:
            self.places.release()
            raise (error.__cause__ or error) if isinstance(error, Error) else error from None

    def acquire_idle(self) -> "DjangoConnection | None":
        if not self.places.acquire(blocking=False):
            return None
        try:
            return self.idle.pop()
        except IndexError:
            self.places.release()
            return None

    def _connect(self) -> "DjangoConnection":
        wrapper: Any = connections.create_connection(self._alias)
        settings = wrapper.settings_dict
        # A branch outlives its request, so it cannot borrow from Django's own pool.
        options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
        wrapper.settings_dict = {**settings, "OPTIONS": options, "AUTOCOMMIT": True}
        wrapper.inc_thread_sharing()
        wrapper.check_settings()
        new = _NewConnection(wrapper, wrapper.get_new_connection(wrapper.get_connection_params()))
        # Receivers of connection_created may look the connection up by its alias.
        connections[self._alias] = wrapper
        try:
            new.set_up()
        except BaseException:
            new.driver.close()
            raise
        finally:
            del connections[self._alias]
        return DjangoConnection(wrapper, new.driver, new.notes, self)

    def _dispose(self) -> None:
        while self.idle:
            self.idle.pop().driver.close()


class DjangoConnection(DbapiConnection):
    _pool: DjangoPool

    def __init__(self, wrapper: Any, dbapi: Any, notes: dict[Any, Any], pool: Any) -> None:
        super().__init__(dbapi, notes, pool)
        # Makes cursors as Django wants them.
        self.wrapper = wrapper
        self.is_postgres = wrapper.vendor == "postgresql"
        self._has_place = True

    def is_lost(self, error: BaseException) -> bool:
        return bool(self.driver.closed if self.is_postgres else not self.driver.open)

    def _reset(self) -> None:
        login = self.wrapper.get_connection_params()
        # mysqlclient can only log in again, and knows no password that came from an option file.
        if hasattr(self.driver, "change_user") and {"user", "database"} <= login.keys():
            password = login.get("password", login.get("passwd"))
            if password is not None or login.keys().isdisjoint(_OPTION_FILES):
                with self.in_use:
                    self.driver.change_user(login["user"], password or "", login["database"])
                return
        super()._reset()

    def _put_back(self) -> None:
        self._pool.idle.append(self)
        self._pool.places.release()

    def _close(self) -> None:
        if self._has_place:
            self._has_place = False
            self._pool.places.release()
            self.driver.close()


_OPTION_FILES = ("read_default_file", "read_default_group")


class _NewConnection(DjangoConnection):
    """Until it is set up, even its coroutines block."""

    def __init__(self, wrapper: Any, dbapi: Any) -> None:
        super().__init__(wrapper, dbapi, {}, None)

    async def call(self, function: Callable[[], T]) -> T:
        return function()

    def set_up(self) -> None:
        is_pooled = False
        if self.is_postgres:
            self.driver.autocommit = True
            is_pooled = at_once(postgresql_session.is_pooled(self))
        else:
            self.execute("SET completion_type = 0")
        statements = self.notes[SET_UP] = []
        self.wrapper.get_new_connection = lambda _: self.driver
        driver = self.wrapper.Database.__name__
        with recording_dbapi(self.driver, driver, statements, is_pooled=is_pooled):
            self.wrapper.connect()
        if self.is_postgres:
            self.note_warnings()
        at_once((postgresql_session if self.is_postgres else mysql_session).session_of(self))
