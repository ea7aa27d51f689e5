"""Reads DATABASES and TXCOORD, and says what is wrong with them."""

import functools
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.utils import load_backend
from django.utils.module_loading import import_string

from participant_sdk._base.calls import check_timeout
from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.values import codec
from participant_sdk.integrations.django import _testing
from participant_sdk.sql._django.resource import DjangoDatabase

PACKAGE = "participant_sdk.integrations.django"
_VENDORS = {f"{PACKAGE}.{vendor}": vendor for vendor in ("postgresql", "mysql")}
_CLIENT_OPTIONS = ("ADDRESS", "TOKEN", "TLS", "NAMESPACE")
_FUNCTIONS = ("CALLER", "REQUIRE_HEADER")
_OPTIONS = (*_CLIENT_OPTIONS, *_FUNCTIONS, "ATOMIC_REQUESTS", "SERVICE", "WAIT", "TIMEOUT")
_AUTHENTICATION = "django.contrib.auth.middleware.AuthenticationMiddleware"


def aliases() -> list[str]:
    """Those on txcoord's engines, with "default" first."""
    ours = [alias for alias, db in connections.settings.items() if _vendor(db["ENGINE"])]
    return sorted(ours, key=lambda alias: alias != "default")


@functools.cache
def _vendor(engine: str) -> str:
    """Empty unless the engine is one of txcoord's, or a subclass of one."""
    try:
        classes = load_backend(engine).DatabaseWrapper.__mro__
    except ImproperlyConfigured:
        # Django says so itself, if that alias is ever used.
        return _VENDORS.get(engine, "")
    packages = (each.__module__.removesuffix(".base") for each in classes)
    return next((_VENDORS[package] for package in packages if package in _VENDORS), "")


def resource(alias: str) -> DjangoDatabase:
    return DjangoDatabase(alias, _vendor(connections.settings[alias]["ENGINE"]))


def option(name: str) -> Any:
    value = getattr(settings, "TXCOORD", {}).get(name)
    return import_string(value) if name in _FUNCTIONS and isinstance(value, str) else value


def client_options() -> dict[str, Any]:
    names = ["NAMESPACE"] if _testing.has_own_coordinator() else _CLIENT_OPTIONS
    return {name.lower(): option(name) for name in names}


def check(**_: Any) -> list[checks.CheckMessage]:
    return [*_check_databases(), *_check_options()]


def require_no_errors() -> None:
    """For a server, which runs no system checks."""
    for problem in check():
        if problem.is_serious():
            raise ImproperlyConfigured(f"{problem.msg} {problem.hint}")


def _error(number: int, message: str, hint: str) -> checks.Error:
    return checks.Error(message, hint, id=f"txcoord.E{number:03}")


def _check_databases() -> Iterator[checks.CheckMessage]:
    owners: dict[str, str] = {}
    for alias, database in connections.settings.items():
        where, name = f"DATABASES[{alias!r}]", database.get("PARTICIPANT")
        if not _vendor(database["ENGINE"]):
            if name is not None:
                message = f"{where} has a PARTICIPANT, but its ENGINE is not txcoord's."
                yield _error(3, message, f"Set ENGINE to {' or '.join(_VENDORS)}.")
        elif not name:
            hint = 'Name it for the coordinator, as in "PARTICIPANT": "orders".'
            yield _error(1, f"{where} has no PARTICIPANT.", hint)
        else:
            try:
                codec.check_name(name, "PARTICIPANT")
                resource(alias)
            except (InvalidRequest, ValueError) as error:
                yield _error(4, f"{where}: {error}", "Correct that setting.")
                continue
            if owners.setdefault(name, alias) != alias:
                message = f"DATABASES[{owners[name]!r}] and {where} are both PARTICIPANT {name!r}."
                hint = "Give each its own name. Leave a read replica on Django's own engine."
                yield _error(2, message, hint)


def _check_options() -> Iterator[checks.CheckMessage]:
    options, middleware = getattr(settings, "TXCOORD", {}), list(settings.MIDDLEWARE or ())
    if not isinstance(options, dict):
        yield _error(5, "TXCOORD is no dict.", 'Write it as {"ATOMIC_REQUESTS": True}.')
        return
    for name in options:
        if name not in _OPTIONS:
            yield _error(5, f"TXCOORD has no option {name!r}.", f"It has {', '.join(_OPTIONS)}.")
    joining, keyed = f"{PACKAGE}.TransactionMiddleware", f"{PACKAGE}.IdempotencyMiddleware"
    for name in ("ATOMIC_REQUESTS", "REQUIRE_HEADER"):
        if options.get(name) and joining not in middleware:
            message = f"TXCOORD[{name!r}] does nothing without its middleware."
            yield _error(6, message, f"Add {joining} to MIDDLEWARE.")
    for alias in () if options.get("ATOMIC_REQUESTS") else aliases():
        if connections.settings[alias]["ATOMIC_REQUESTS"]:
            yield checks.Warning(
                f"DATABASES[{alias!r}] has ATOMIC_REQUESTS, which commits each database by "
                "itself, and inside which a view cannot use txcoord's atomic().",
                'Set TXCOORD = {"ATOMIC_REQUESTS": True}, or remove it.',
                id="txcoord.W001",
            )
    if options.get("ATOMIC_REQUESTS") and options.get("REQUIRE_HEADER") is True:
        message = "REQUIRE_HEADER refuses every request that ATOMIC_REQUESTS is for."
        yield _error(9, message, "Keep one in TXCOORD, or make REQUIRE_HEADER a function.")
    try:
        check_timeout(options.get("TIMEOUT"))
    except InvalidRequest as error:
        yield _error(9, f"TXCOORD['TIMEOUT']: {error}", "Correct that setting.")
    if not aliases() and (joining in middleware or keyed in middleware):
        message = "txcoord's middleware is installed, but no database is on its engines."
        yield _error(7, message, f"Set an ENGINE to {' or '.join(_VENDORS)}.")
    if keyed in middleware and not options.get("CALLER"):
        earlier = middleware[: middleware.index(keyed)]
        if _AUTHENTICATION not in earlier:
            message = "IdempotencyMiddleware cannot tell whose a key is."
            yield _error(8, message, f"List it after {_AUTHENTICATION}, or set TXCOORD['CALLER'].")
