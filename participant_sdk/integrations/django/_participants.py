"""The process's participants, one for each alias, and its client."""

import functools
import threading
from typing import cast

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections

from participant_sdk import sync
from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._participant.participant import Participant, host_of
from participant_sdk.integrations.django import _settings, _testing
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._django.resource import DjangoDatabase

_lock = threading.RLock()
_participants: dict[str, Participant] = {}


def participant(alias: str = DEFAULT_DB_ALIAS) -> Participant:
    """The participant of an alias. Declare its methods in an AppConfig's `ready()`."""
    with _lock:
        if alias not in _participants:
            _settings.require_no_errors()
            if alias not in _settings.aliases():
                raise ImproperlyConfigured(f"DATABASES has no {alias!r} on a txcoord engine.")
            name, resource = connections.settings[alias]["PARTICIPANT"], _settings.resource(alias)
            _participants[alias] = Participant(name, resource, **_settings.client_options())
        return _participants[alias]


@functools.cache
def _client() -> sync.Client:
    _settings.require_no_errors()
    return sync.Client(**_settings.client_options())


def client() -> sync.Client:
    """The one that `atomic()` uses, for calls, sagas and `run`."""
    _testing.use_own_coordinator()
    # No server has started them for a test, which may call their methods.
    for alias in _testing.databases & _participants.keys():
        started(alias)
    return _client()


def start() -> None:
    """Starts all participants, in the background. A web server does so by itself."""
    _settings.require_no_errors()
    if not _testing.is_running():
        for alias in _settings.aliases():
            started(alias)


def started(alias: str) -> Participant:
    if not _testing.allows(alias):
        raise ImproperlyConfigured(
            f"A test used {alias!r} in a transaction, but it has no test database. "
            "Add it to the test's `databases`."
        )
    _testing.use_own_coordinator()
    with _lock:
        (chosen := participant(alias)).start()
    return chosen


def open_database(alias: str) -> DjangoDatabase:
    chosen = started(alias)
    try:
        host_of(chosen)
    except ResourceUnusable as error:
        raise OperationalError(str(error)) from None
    return cast(DjangoDatabase, chosen.resource)


def branches(transaction: LocalTransaction) -> dict[str, Branch]:
    """By alias."""
    return {
        alias: branch
        for alias, each in list(_participants.items())
        if (branch := cast(DjangoDatabase, each.resource).branch(transaction)) is not None
    }


def stop(alias: str) -> None:
    if alias in _participants:
        _participants[alias].stop()
