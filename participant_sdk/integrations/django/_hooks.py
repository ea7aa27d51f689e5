"""The places in which Django has no signal for what txcoord must see."""

import functools
from typing import Any

from django.core import checks
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db.backends.base.base import BaseDatabaseWrapper

from participant_sdk._context.scope import TOP, ambient
from participant_sdk.integrations.django import _participants, _settings
from participant_sdk.integrations.django._cursors import guarded


def install() -> None:
    checks.register(_settings.check, "txcoord")
    wrapper: Any = BaseDatabaseWrapper
    prepare_cursor, load_middleware = wrapper._prepare_cursor, BaseHandler.load_middleware

    connect = wrapper.connect

    # What sets a connection up is no transaction's work, on any engine.
    @functools.wraps(connect)
    def connect_outside(self: Any) -> None:
        with ambient(TOP):
            connect(self)

    @functools.wraps(prepare_cursor)
    def prepare_guarded_cursor(self: Any, cursor: Any) -> Any:
        return guarded(prepare_cursor(self, cursor))

    # Only a server builds these handlers, so a management command connects to nothing.
    @functools.wraps(load_middleware)
    def load_and_start(self: BaseHandler, is_async: bool = False) -> None:
        load_middleware(self, is_async)
        if isinstance(self, WSGIHandler | ASGIHandler):
            _participants.start()

    wrapper.connect = connect_outside
    wrapper._prepare_cursor = prepare_guarded_cursor
    BaseHandler.load_middleware = load_and_start  # type: ignore[method-assign]
