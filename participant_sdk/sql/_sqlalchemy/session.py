"""Follows ORM sessions, whose changes wait in memory where no connection can see them."""

import contextlib
import functools
import weakref
from typing import Any

from sqlalchemy import Connection, event, inspect
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin
from sqlalchemy.orm.attributes import instance_state

from participant_sdk._context import uncommitted
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import ambient_transaction, scope_variable
from participant_sdk.sql._base.savepoints import Savepoint
from participant_sdk.sql._sqlalchemy.after_commit import AfterCommit
from participant_sdk.sql._sqlalchemy.engine import (
    BlockConnection,
    EngineHooks,
    JoiningConnection,
    hooks_of,
)
from participant_sdk.sql._sqlalchemy.objects import Objects
from participant_sdk.sql._sqlalchemy.older_objects import reload_in_snapshots
from participant_sdk.sql._sqlalchemy.routing import Routed


class _Work:
    """A session's own transaction, to the follow-ups that are asked for meanwhile."""

    is_open = True
    has_committed = False

    def __init__(self, session: Session) -> None:
        self._session = weakref.ref(session)
        self._is_begun = _will_commit(session)

    @property
    def is_kept(self) -> bool:
        # A begin() that outlasts the transaction has either changed nothing, or aborts it.
        return self.has_committed or (self._is_begun and self.is_open)

    @property
    def has_effects(self) -> bool:
        """What it has flushed is its connection's work."""
        session = self._session()
        return session is not None and (self._is_begun or bool(_changes(session)))


class _Trail:
    """Where one session has been. Every session has one, so it is cheap to make."""

    home: LocalTransaction | None = None
    # The transaction in which its unflushed changes were made.
    changed_in: LocalTransaction | None = None
    hooks: EngineHooks | None = None
    routes: tuple[Routed, ...] = ()
    _watched_by: LocalTransaction | None = None
    work: _Work | None = None
    objects: weakref.WeakValueDictionary[str, Objects] | None = None

    def __init__(self, session: Any) -> None:
        self._session = weakref.ref(session)
        session._txcoord = self

    def objects_here(self, session: Session) -> Objects | None:
        """Only where the transaction began does the session's code wait for the outcome."""
        transaction = ambient_transaction()
        if transaction is None or not transaction.is_root or self.hooks is None:
            return None
        if self.objects is None:
            self.objects = weakref.WeakValueDictionary()
        if transaction.id not in self.objects:
            # The transaction keeps them, for as long as they may be needed.
            self.objects[transaction.id] = objects = Objects(session)
            transaction.on_abort.append(objects.take_back)
        return self.objects[transaction.id]

    def note_work(self, session: Session, transaction: LocalTransaction) -> None:
        self.work = self.work or _Work(session)
        uncommitted.note(transaction, self.work)

    def note_commit(self) -> None:
        if self.work is not None:
            self.work.has_committed = True

    def note_change(self) -> None:
        transaction, session = ambient_transaction(), self._session()
        if transaction is None or session is None:
            return
        self.note_work(session, transaction)
        if self.changed_in is None or self.changed_in.id == transaction.id or not _changes(session):
            self.changed_in = transaction
        if self._watched_by is not transaction:
            self._watched_by = transaction
            transaction.on_close.append(functools.partial(self._on_close, transaction))

    def _on_close(self, transaction: LocalTransaction) -> None:
        session = self._session()
        if session is None or self.changed_in is not transaction:
            return
        # A session may have no bind for an object, or an engine whose participant does not run.
        with contextlib.suppress(Exception):
            mappers = {inspect(changed).mapper for changed in _changes(session)}
            if not mappers:
                self.changed_in = None
            for hooks in {hooks_of(session.get_bind(mapper)) for mapper in mappers}:
                if hooks is not None and hooks.open_engines:
                    hooks.open_engine(transaction).note_uncommitted(
                        transaction, self._is_unsettled, will_commit=_will_commit(session)
                    )

    def _is_unsettled(self) -> bool:
        session = self._session()
        return session is not None and session.in_transaction()


class _Modified(set[Any]):
    """SQLAlchemy has no event for a change to any attribute, or for `delete()`."""

    trail: _Trail

    def add(self, state: Any) -> None:
        self.trail.note_change()
        super().add(state)


class _Deleted(dict[Any, Any]):
    trail: _Trail

    def __setitem__(self, state: Any, instance: Any) -> None:
        self.trail.note_change()
        super().__setitem__(state, instance)


@functools.cache
def follow_sessions() -> None:
    """For all sessions, as a session's engines are known only once it uses them."""
    initialize = Session.__init__

    @functools.wraps(initialize)
    def initialize_and_note(session: Session, *args: Any, **options: Any) -> None:
        initialize(session, *args, **options)
        if (transaction := scope_variable.get().transaction) is not None:
            _trail(session).home = transaction

    Session.__init__ = initialize_and_note  # type: ignore[method-assign,assignment]
    Session._txcoord = None  # type: ignore[attr-defined]
    reload_in_snapshots()
    event.listen(Session, "after_transaction_create", _on_create)
    event.listen(Session, "before_attach", _on_attach)
    event.listen(Session, "after_begin", _on_begin)
    event.listen(Session, "before_flush", _before_flush)
    event.listen(Session, "after_flush", _after_flush)
    event.listen(Session, "persistent_to_transient", _on_transient)
    event.listen(Session, "before_commit", _before_commit)
    event.listen(Session, "after_soft_rollback", _on_rollback)
    event.listen(Session, "after_transaction_end", _on_end)


def _trail(session: Any) -> _Trail:
    return session._txcoord or _Trail(session)


def _block_of(session: Session) -> BlockConnection | None:
    return session.bind if isinstance(session.bind, BlockConnection) else None


def _changes(session: Session) -> list[object]:
    return [*session.new, *session.deleted, *filter(session.is_modified, session.dirty)]


def _will_commit(session: Session) -> bool:
    root = session.get_transaction()
    return root is not None and root.origin is SessionTransactionOrigin.BEGIN


def _on_create(session: Session, transaction: SessionTransaction) -> None:
    if transaction._parent is not None:
        if transaction.nested and ambient_transaction() is not None:
            # Its SAVEPOINT is sent only with its first statement, and a follow-up may come sooner.
            savepoint = vars(transaction)["_txcoord"] = Savepoint("", None, 0)
            savepoint.enter()
        return
    trail, identities = _trail(session), session.identity_map
    if transaction.origin is SessionTransactionOrigin.BEGIN and (inside := ambient_transaction()):
        trail.note_work(session, inside)
    if not isinstance(identities._modified, _Modified):
        identities._modified = modified = _Modified(identities._modified)
        session._deleted = deleted = _Deleted(session._deleted)
        modified.trail = deleted.trail = trail
        if modified:
            trail.note_change()


def _on_attach(session: Session, _: object) -> None:
    if block := _block_of(session):
        # Otherwise an object that is added after the block would be dropped in silence.
        block.gated.check()
    _trail(session).note_change()


def _on_begin(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    trail, routed = _trail(session), connection._dbapi_connection
    trail.hooks = getattr(connection.dialect, "_txcoord_hooks", trail.hooks)
    if scope_variable.get().transaction is not None:
        trail.objects_here(session)
    if isinstance(connection, JoiningConnection) and isinstance(routed, Routed):
        if transaction._parent is None:
            trail.routes += (routed,)
            if trail.home is not None:
                routed.belong_to(trail.home)
            if not isinstance(session.bind, Connection):
                connection._will_commit = transaction.origin is SessionTransactionOrigin.BEGIN
    elif (block := _block_of(session)) and connection is not block:
        # The session keeps it, and would use it for a second try without asking again.
        connection.invalidate()
        block.gated.refuse(
            "A session was sent by get_bind() or bind= to an engine that is no participant's, and "
            "would commit there by itself. Give that engine to SQLAlchemy() too."
        )


def _before_flush(session: Session, *_: object) -> None:
    if block := _block_of(session):
        block.gated.note_flush()


def _after_flush(session: Session, _: object) -> None:
    trail, ambient = _trail(session), ambient_transaction()
    if objects := trail.objects_here(session):
        objects.note_flush(session)
    changed_in, trail.changed_in = trail.changed_in, None
    if changed_in is not None and (ambient is None or ambient.id != changed_in.id):
        for routed in trail.routes:
            routed.stray = changed_in


def _on_transient(session: Session, instance: object) -> None:
    for objects in (_trail(session).objects or {}).values():
        objects.forget(instance_state(instance))


def _before_commit(session: Session) -> None:
    if ambient_transaction() is not None:
        trail = _trail(session)
        AfterCommit.install(session, lambda bind: trail.hooks or hooks_of(bind), trail.note_commit)


def _on_rollback(session: Session, transaction: SessionTransaction) -> None:
    if savepoint := vars(transaction).get("_txcoord"):
        savepoint.drop_follow_ups()


def _on_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction._parent is None:
        trail = _trail(session)
        trail.changed_in, trail.routes = None, ()
        if trail.work is not None:
            trail.work.is_open, trail.work = False, None
    elif savepoint := vars(transaction).get("_txcoord"):
        savepoint.is_open = False
