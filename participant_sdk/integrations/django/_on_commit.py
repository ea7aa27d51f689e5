"""Django's `on_commit`, held back until the real commit."""

import itertools
from collections.abc import Callable

from django.db import connections

from participant_sdk._base.logs import logger
from participant_sdk._context import waiting_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.follow_ups import FollowUp, savepoints_variable
from participant_sdk._context.scope import context_outside
from participant_sdk.integrations.django import _participants

Hook = Callable[[], object]

# For a transaction that `atomic()` began: the hooks that it is to run as it ends, so that their
# errors reach its caller as they do in Django.
due_hooks: dict[LocalTransaction, list[Hook]] = {}


def add(transaction: LocalTransaction, alias: str, function: Hook, robust: bool) -> None:
    due, context = due_hooks.get(transaction), context_outside()

    def hook() -> None:
        try:
            function()
        except Exception:
            if not robust:
                raise
            logger.exception("An on_commit() hook failed after transaction %s.", transaction.id)

    async def listen(committed: bool) -> None:
        if committed and due is not None:
            due.append(hook)
        elif committed:
            await waiting_thread.call(lambda: context.run(_run_and_tidy, hook))

    follow_up = FollowUp(listen)
    # As in Django, only a rollback on the same alias drops it.
    branch = _participants.branches(transaction).get(alias)
    for savepoint in savepoints_variable.get():
        if branch is not None and savepoint in branch.savepoints.stack:
            savepoint.follow_ups.append(follow_up)
    transaction.follow_with(follow_up)


def on_second_call(function: Hook) -> Hook:
    """For a hook that waits for two commits, which may come in either order."""
    calls = itertools.count(1)

    def hook() -> None:
        if next(calls) == 2:
            function()

    return hook


def _run_and_tidy(hook: Hook) -> None:
    is_new_thread = not connections.all(initialized_only=True)
    try:
        hook()
    finally:
        if is_new_thread:
            connections.close_all()
