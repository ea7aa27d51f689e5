"""Django's `on_commit`, held back until the real commit."""

from collections.abc import Callable
from contextvars import ContextVar

from django.db import connections

from participant_sdk._base.logs import logger
from participant_sdk._context import waiting_thread
from participant_sdk._context.follow_ups import FollowUp, savepoints_variable
from participant_sdk._context.scope import context_outside
from participant_sdk.integrations.django import _participants
from participant_sdk.integrations.django._inside import Inside

Hook = Callable[[], object]

# The transaction that `atomic()` began, and the hooks that it is to run as it ends, so that their
# errors reach its caller as they do in Django.
due_variable: ContextVar[tuple[object, list[Hook]]] = ContextVar("txcoord_django_due")


def add(inside: Inside, function: Hook, robust: bool) -> None:
    root, due = due_variable.get((None, []))
    transaction, context = inside.transaction, context_outside()

    def hook() -> None:
        try:
            function()
        except Exception:
            if not robust:
                raise
            logger.exception("An on_commit() hook failed after transaction %s.", transaction.id)

    async def listen(committed: bool) -> None:
        if committed and root is transaction:
            due.append(hook)
        elif committed:
            await waiting_thread.call(lambda: context.run(_run_and_tidy, hook))

    follow_up = FollowUp(listen)
    # As in Django, only a rollback on the same alias drops it.
    branch = _participants.branches(transaction).get(inside.alias)
    for savepoint in savepoints_variable.get():
        if branch is not None and savepoint in branch.savepoints.stack:
            savepoint.follow_ups.append(follow_up)
    transaction.follow_with(follow_up)


def _run_and_tidy(hook: Hook) -> None:
    is_new_thread = not connections.all(initialized_only=True)
    try:
        hook()
    finally:
        if is_new_thread:
            connections.close_all()
