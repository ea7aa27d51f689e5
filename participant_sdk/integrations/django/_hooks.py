"""The places in which Django has no signal for what txcoord must see."""

import functools
from typing import Any

from django.core import checks
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db.backends.base.base import BaseDatabaseWrapper

from participant_sdk._context.scope import TOP, ambient, ambient_transaction
from participant_sdk.integrations.django import _on_commit, _participants, _settings
from participant_sdk.integrations.django._cursors import guarded
from participant_sdk.integrations.django._engine import Engine


def install() -> None:
    checks.register(_settings.check, "txcoord")
    _wrap(BaseDatabaseWrapper, "connect", _connect)
    _wrap(BaseDatabaseWrapper, "_prepare_cursor", _prepare_cursor)
    _wrap(BaseDatabaseWrapper, "on_commit", _defer_hook)
    _wrap(BaseHandler, "load_middleware", _load_middleware)
    _wrap(BaseHandler, "make_view_atomic", _make_view_atomic)


def _wrap(owner: type, name: str, wrapper: Any) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*args: Any, **options: Any) -> Any:
        return wrapper(stock, *args, **options)

    setattr(owner, name, method)


def _connect(stock: Any, database: Any) -> None:
    """What sets a connection up is no transaction's work, on any engine."""
    with ambient(TOP):
        stock(database)


def _prepare_cursor(stock: Any, database: Any, cursor: Any) -> Any:
    return guarded(stock(database, cursor))


def _defer_hook(stock: Any, database: Any, func: Any, robust: bool = False) -> None:
    """A stock engine would run it at once, and "default" may be on one."""
    transaction = ambient_transaction()
    if transaction is not None and not isinstance(database, Engine) and callable(func):
        func = _on_commit.on_second_call(func)
        _on_commit.add(transaction, database.alias, func, robust)
    stock(database, func, robust)


def _load_middleware(stock: Any, handler: BaseHandler, is_async: bool = False) -> None:
    stock(handler, is_async)
    # Only a server builds these handlers, so a management command connects to nothing.
    if isinstance(handler, WSGIHandler | ASGIHandler):
        _participants.start()


def _make_view_atomic(stock: Any, handler: BaseHandler, view: Any) -> Any:
    """An alias's ATOMIC_REQUESTS would be a savepoint, which could undo that alias alone."""
    return stock(handler, view) if ambient_transaction() is None else view
