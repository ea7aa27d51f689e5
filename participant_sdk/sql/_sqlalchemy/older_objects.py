"""Loads anew, in a snapshot, the objects that an ORM session had before it (rule 26).

SQLAlchemy keeps a loaded object's values, whatever a later query finds. Expiring it would not do,
since async code could then no longer read its attributes.
"""

import functools
import weakref
from typing import Any

from sqlalchemy.orm import InstanceState, PassiveFlag, Session

from participant_sdk._base.errors import TransactionNotAllowed
from participant_sdk._context.scope import scope_variable


class _Older:
    """What a session had when it was first used in one snapshot."""

    def __init__(self, snapshot_id: str, states: list[InstanceState[Any]]) -> None:
        self.snapshot_id = snapshot_id
        self.exist = bool(states)
        self.not_looked_up = weakref.WeakSet(states)


def _older(session: Session) -> _Older | None:
    snapshot = scope_variable.get().transaction
    if snapshot is None or not snapshot.is_snapshot:
        return None
    older: _Older | None = vars(session).get("_txcoord_older")
    if older is None or older.snapshot_id != snapshot.id:
        if any(map(session.is_modified, session.dirty)):
            message = (
                "This session has changes from before the snapshot, which its queries would show. "
                "Call its commit() or rollback() beforehand, or open another."
            )
            snapshot.refuse(TransactionNotAllowed(message))
        older = _Older(snapshot.id, session.identity_map.all_states())
        vars(session)["_txcoord_older"] = older
    return older if older.exist else None


def reload_in_snapshots() -> None:
    """Not by the event for ORM queries, which would slow all of them."""
    execute, look_up = Session._execute_internal, Session._identity_lookup

    @functools.wraps(execute)
    def execute_and_reload(session: Session, *args: Any, **options: Any) -> Any:
        if _older(session):
            given = options.get("execution_options") or {}
            options["execution_options"] = {**given, "populate_existing": True}
        return execute(session, *args, **options)

    @functools.wraps(look_up)
    def look_up_unless_older(
        session: Session,
        mapper: Any,
        primary_key_identity: Any,
        identity_token: Any = None,
        passive: PassiveFlag = PassiveFlag.PASSIVE_OFF,
        *args: Any,
        **options: Any,
    ) -> Any:
        older = _older(session)
        if older and passive & PassiveFlag.SQL_OK:
            identity = mapper.identity_key_from_primary_key(primary_key_identity, identity_token)
            state = session.identity_map.fast_get_state(identity)
            if state is not None and state in older.not_looked_up:
                older.not_looked_up.remove(state)
                return None
        return look_up(
            session, mapper, primary_key_identity, identity_token, passive, *args, **options
        )

    Session._execute_internal = execute_and_reload  # type: ignore[method-assign,assignment]
    Session._identity_lookup = look_up_unless_older  # type: ignore[method-assign,assignment]
