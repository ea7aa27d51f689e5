"""Takes back what an ORM session believes of a transaction that has aborted.

Otherwise a second try would find its objects already stored, and write nothing.
"""

import functools
import weakref
from typing import Any

from sqlalchemy.orm import InstanceState, Mapper, Session, make_transient
from sqlalchemy.orm.attributes import instance_state

from participant_sdk._base.logs import logger
from participant_sdk.sql._sqlalchemy.engine import hooks_of


class Objects:
    """Those that one session has flushed in one transaction."""

    def __init__(self, session: Session) -> None:
        self._session = weakref.ref(session)

    # Weak collections are slow to make, and many sessions flush nothing.

    @functools.cached_property
    def _new(self) -> weakref.WeakKeyDictionary[InstanceState[Any], dict[str, Any]]:
        """With the values that they were inserted with, since commit() expires those."""
        return weakref.WeakKeyDictionary()

    @functools.cached_property
    def _changed(self) -> weakref.WeakSet[InstanceState[Any]]:
        return weakref.WeakSet()

    def note_flush(self, session: Session) -> None:
        mappers = {m for m in {state.mapper for state in session._new} if _joins(session, m)}
        for state in (state for state in session._new if state.mapper in mappers):
            lists = {key for key, r in state.mapper.relationships.items() if r.uselist}
            self._new[state] = {
                key: _copy(value) if key in lists else value
                for key, value in state.dict.items()
                if key in state.mapper.attrs
            }
        self._changed.update(map(instance_state, [*session.dirty, *session.deleted]))

    def forget(self, state: InstanceState[Any]) -> None:
        """The session's own rollback has taken it back."""
        self._new.pop(state, None)

    def take_back(self) -> None:
        try:
            self._take_back()
        except Exception:
            logger.exception("A session's objects could not be reset after an abort.")

    def _take_back(self) -> None:
        session = self._session()
        seen = [] if session is None else session.identity_map.all_states()
        stale = {*self._changed, *(state for state in seen if not state.modified)}
        new = [(state, state.obj(), values) for state, values in self._new.items()]
        new = [entry for entry in new if entry[1] is not None]
        for state, instance, values in new:
            make_transient(instance)
            stale.discard(state)
            for key in values.keys() & state.mapper.relationships.keys():
                state.dict.pop(key, None)
            state._commit_all(state.dict)
            state.dict.update((k, v) for k, v in values.items() if k in state.mapper.column_attrs)
        # By assignment, as only a change to a relationship writes its association rows.
        for state, instance, values in new:
            for key in values.keys() & state.mapper.relationships.keys():
                setattr(instance, key, values[key])
        for state in stale:
            if state.key is not None and state.obj() is not None:
                state._deleted = state._deleted and state.session is not None
                owner = state.session
                state._expire(state.dict, owner.identity_map._modified if owner else set())


def _joins(session: Session, mapper: Mapper[Any]) -> bool:
    """What a session has stored through an engine that is no participant's stays stored."""
    try:
        return hooks_of(session.get_bind(mapper)) is not None
    except Exception:
        # A sharded session chooses for each object.
        return True


def _copy(collection: Any) -> Any:
    kind = next((kind for kind in (dict, set) if isinstance(collection, kind)), list)
    return kind(collection)
