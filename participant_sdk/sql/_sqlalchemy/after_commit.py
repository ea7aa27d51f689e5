"""Holds back a session's `after_commit` event until its transaction has really committed."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from participant_sdk._context import waiting_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.follow_ups import FollowUp, call_on
from participant_sdk._context.scope import ambient_transaction, context_outside
from participant_sdk.sql._sqlalchemy.engine import BlockConnection, EngineHooks

_Find = Callable[[Any], EngineHooks | None]


class AfterCommit:
    """Takes the place of one session's listeners."""

    def __init__(self, listeners: Any, find_hooks: _Find, note_commit: Callable[[], None]) -> None:
        self._listeners = listeners
        self._find_hooks = find_hooks
        self._note_commit = note_commit
        # What the session's objects held at each commit(), by transaction id.
        self._held: dict[str, dict[Any, dict[str, Any]]] = {}

    @classmethod
    def install(cls, session: Session, find_hooks: _Find, note_commit: Callable[[], None]) -> None:
        dispatch: Any = session.dispatch
        if not isinstance(dispatch.after_commit, cls):
            dispatch.after_commit = cls(dispatch.after_commit, find_hooks, note_commit)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)

    def for_modify(self, dispatch: Any) -> Any:
        """SQLAlchemy calls this to add a listener, and expects to find its own class in place."""
        dispatch.after_commit = self._listeners
        self._listeners = self._listeners.for_modify(dispatch)
        dispatch.after_commit = self
        return self._listeners

    def __call__(self, session: Session) -> None:
        if not session.in_nested_transaction():
            self._note_commit()
        transaction, hooks = ambient_transaction(), self._find_hooks(session.bind)
        if transaction is None or hooks is None:
            self._listeners(session)
        elif not (transaction.is_closed or session.in_nested_transaction()) and self._listeners:
            self._hold_back(session, transaction, hooks)

    def _hold_back(
        self, session: Session, transaction: LocalTransaction, hooks: EngineHooks
    ) -> None:
        if transaction.id not in self._held:
            if isinstance(session.bind, BlockConnection):
                open_engine = session.bind.gated.open_engine
            else:
                open_engine = hooks.open_engine(transaction)
            fire = functools.partial(self._fire, session, transaction.id, transaction.is_root)
            loop = open_engine.database.loop if open_engine.is_async else None
            listener = functools.partial(_run_outside, fire, context_outside(), loop)
            transaction.follow_with(FollowUp(listener))
        held = self._held.setdefault(transaction.id, {})
        for state in session.identity_map.all_states():
            held.setdefault(state, {}).update(state.dict)

    def _fire(self, session: Session, transaction_id: str, is_root: bool, committed: bool) -> None:
        held = self._held.pop(transaction_id, {})
        if committed:
            # Unless the root waits for this, the session may be serving other code by now.
            with _readable({s: v for s, v in held.items() if is_root or s.detached}):
                self._listeners(session)
        else:
            session.dispatch.after_rollback(session)


@contextlib.contextmanager
def _readable(held: dict[Any, dict[str, Any]]) -> Iterator[None]:
    """Listeners expect to run before commit() has expired the session's objects."""
    lent = [
        (state, key, values[key])
        for state, values in held.items()
        for key in state.expired_attributes
        if key in values and key not in state.dict
    ]
    for state, key, value in lent:
        state.dict[key] = value
    try:
        yield
    finally:
        for state, key, _ in lent:
            if key in state.expired_attributes:
                state.dict.pop(key, None)


async def _run_outside(
    fire: Callable[[bool], None],
    context: contextvars.Context,
    loop: asyncio.AbstractEventLoop | None,
    committed: bool,
) -> None:
    if loop is None:
        await waiting_thread.call(lambda: context.run(fire, committed))
    else:
        await call_on(loop, context, lambda: greenlet_spawn(fire, committed))
