"""Under Django's test runner, transactions use a coordinator of the process's own.

A real one would take a test database for the participant's store, or quarantine it.
"""

import contextlib
import sys
import threading

from txcoord.process import exiting
from txcoord.wire import redirection

# The aliases whose test database exists.
databases: set[str] = set()

_was_used = threading.Event()
_lock = threading.Lock()
_coordinator = contextlib.ExitStack()


def is_running() -> bool:
    """Whether `setup_test_environment` has been called, as Django and pytest-django do."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    # A thread that outlasts its test must not reach the real database.
    return hasattr(state, "saved_data") or _was_used.is_set()


def allows(alias: str) -> bool:
    return alias in databases or not is_running()


def has_own_coordinator() -> bool:
    return is_running() or redirection.current.is_on


def use_own_coordinator() -> None:
    """Not before it is needed, since the runner may fork. txcoord's pytest plugin has its own."""
    if not is_running():
        return
    _was_used.set()
    with _lock:
        if not redirection.current.is_on:
            from participant_sdk.testing import default_coordinator

            _coordinator.enter_context(default_coordinator())
            exiting.callbacks[_coordinator.close] = None
