"""Tells a process that serves from one that only loads the application, as a supervisor does.

Both import the same code, and no variable or hook is common to all servers. But the main thread's
stack shows whose code has control.
"""

import sys
import threading
from enum import Enum, auto


class Role(Enum):
    SERVES = auto()
    ONLY_LOADS = auto()
    UNKNOWN = auto()


# By the start of "module:function". The innermost frame that has a row counts.
_ROLES = {
    "gunicorn.app.": Role.ONLY_LOADS,
    "gunicorn.workers.base:init_process": Role.SERVES,
    "uvicorn.supervisors.": Role.ONLY_LOADS,
    "uvicorn.server:": Role.SERVES,
    "hypercorn.run:": Role.ONLY_LOADS,
    "hypercorn.asyncio.": Role.SERVES,
    "hypercorn.trio.": Role.SERVES,
    "celery.bin.": Role.ONLY_LOADS,
    "billiard.process:_bootstrap": Role.SERVES,
    "werkzeug._reloader:restart_with_reloader": Role.ONLY_LOADS,
    "django.utils.autoreload:restart_with_reloader": Role.ONLY_LOADS,
    # A shell may keep old code for days, and a migration has new code on an old schema.
    "flask.cli:shell_command": Role.ONLY_LOADS,
    "django.core.management.commands.shell:": Role.ONLY_LOADS,
    "django.core.management.commands.migrate:": Role.ONLY_LOADS,
    "alembic.command:": Role.ONLY_LOADS,
}


def current() -> Role:
    rows = _ROLES
    if "celery.concurrency.prefork" not in sys.modules:
        # With any other pool, the tasks run where the consumer does.
        rows = {**rows, "celery.worker.consumer.": Role.SERVES}
    found = (role for call in _calls() for start, role in rows.items() if call.startswith(start))
    return next(found, Role.UNKNOWN)


def is_importing() -> bool:
    return any(call.startswith("importlib._bootstrap:") for call in _calls())


def _calls() -> list[str]:
    """The main thread's, innermost first."""
    frame, calls = sys._current_frames().get(threading.main_thread().ident or 0), []
    while frame is not None:
        calls.append(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}")
        frame = frame.f_back
    return calls
