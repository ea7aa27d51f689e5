"""Holds back a session's `after_commit` event until its transaction has really committed."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from participant_sdk._base.logs import logger
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import TOP, ambient_transaction, scope_variable
from participant_sdk.sql._sqlalchemy.dbapi import GatedConnection
from participant_sdk.sql._sqlalchemy.engine import BlockConnection, EngineHooks


class AfterCommit:
    """Takes the place of one session's listeners."""

    def __init__(self, listeners: Any, find_hooks: Callable[[Any], EngineHooks | None]) -> None:
        self._listeners = listeners
        self._find_hooks = find_hooks
        # What the session's objects held at each commit(), by transaction id.
        self._held: dict[str, dict[Any, dict[str, Any]]] = {}

    @classmethod
    def install(cls, session: Session, find_hooks: Callable[[Any], EngineHooks | None]) -> None:
        dispatch: Any = session.dispatch
        if not isinstance(dispatch.after_commit, cls):
            dispatch.after_commit = cls(dispatch.after_commit, find_hooks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)

    def for_modify(self, dispatch: Any) -> Any:
        """SQLAlchemy calls this to add a listener, and expects to find its own class in place."""
        dispatch.after_commit = self._listeners
        self._listeners = self._listeners.for_modify(dispatch)
        dispatch.after_commit = self
        return self._listeners

    def __call__(self, session: Session) -> None:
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
                gated = session.bind.gated
            else:
                gated = GatedConnection(hooks.open_engine(transaction), transaction)
            context = contextvars.copy_context()
            context.run(scope_variable.set, TOP)
            is_root = transaction.is_root
            fire = functools.partial(self._fire, session, transaction.id, is_root)
            loop = gated.open_engine.database.loop if gated.open_engine.is_async else None
            callback = functools.partial(_run_outside, fire, context, loop)
            if is_root:
                transaction.on_outcome.append(callback)
            else:
                # Only a participant with a branch is told the outcome.
                gated.join()
                gated.open_engine.on_outcome(transaction.id, callback)
        held = self._held.setdefault(transaction.id, {})
        for state in session.identity_map.all_states():
            held.setdefault(state, {}).update(state.dict)

    def _fire(self, session: Session, transaction_id: str, is_root: bool, committed: bool) -> None:
        held = self._held.pop(transaction_id, {})
        try:
            if committed:
                # Unless the root waits for this, the session may be serving other code by now.
                with _readable({s: v for s, v in held.items() if is_root or s.detached}):
                    self._listeners(session)
            else:
                session.dispatch.after_rollback(session)
        except Exception:
            logger.exception("A session's listener failed after transaction %s.", transaction_id)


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
    if loop is not None:
        running = context.run(
            asyncio.run_coroutine_threadsafe, greenlet_spawn(fire, committed), loop
        )
    else:
        # Not the loop's own threads, which may all be waiting for their commits.
        threads = ThreadPoolExecutor(1, "txcoord-after-commit")
        running = threads.submit(context.run, fire, committed)
        threads.shutdown(wait=False)
    await asyncio.shield(asyncio.wrap_future(running))
