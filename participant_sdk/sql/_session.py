"""Keeps an ORM session from dropping changes, or from taking them outside the transaction."""

from typing import cast

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session

from participant_sdk._errors import TransactionNotAllowed
from participant_sdk.sql._block import Block
from participant_sdk.sql._dbapi import BranchConnection, doom_for_rollback


def guarded(session_class: type[Session]) -> type[Session]:
    def close(session: Session) -> None:
        _check_unflushed(session)
        session_class.close(session)

    subclass = type(session_class.__name__, (session_class,), {"close": close})
    event.listen(subclass, "before_attach", _check_open)
    event.listen(subclass, "after_begin", _check_connection)
    event.listen(subclass, "before_flush", _on_flush)
    event.listen(subclass, "after_rollback", _on_rollback)
    return subclass


def flush(session: Session) -> None:
    # After a failed flush, the cause is a better error than the session's complaint about it.
    _block_of(session).check_branch()
    session.commit()


def _check_open(session: Session, _: object) -> None:
    """Otherwise an object that is added after the block would be dropped in silence."""
    _block_of(session).check_open()


def _check_connection(session: Session, _: object, connection: Connection) -> None:
    if not isinstance(connection, BranchConnection):
        # The session keeps it, and would use it for a second try without asking again.
        connection.invalidate()
        _block_of(session).branch.refuse(
            TransactionNotAllowed(
                "A session was sent to an engine by get_bind() or bind=, and would commit there "
                "by itself. Give each database its own SQLAlchemy resource and session()."
            )
        )


def _on_flush(session: Session, *_: object) -> None:
    block = _block_of(session)
    block.branch.savepoints.note_flush(block, block.first_serial)


def _on_rollback(session: Session) -> None:
    if not session.in_nested_transaction():
        _check_unflushed(session)


def _check_unflushed(session: Session) -> None:
    """Dropping a change aborts, whether or not it happens to have been flushed."""
    block = _block_of(session)
    if not block.is_open or block.branch.failure is not None:
        return
    if session.new or session.deleted or any(map(session.is_modified, session.dirty)):
        doom_for_rollback(block)


def _block_of(session: Session) -> Block:
    return cast(BranchConnection, session.bind).block
