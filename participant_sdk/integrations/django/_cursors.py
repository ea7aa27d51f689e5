"""Keeps each cursor that is not in a branch from writing beside the transaction (rule 21)."""

import functools
import re
from typing import Any

from participant_sdk._base.errors import AbortReason, TransactionAborted, TransactionNotAllowed
from participant_sdk._context.scope import scope_variable
from participant_sdk.integrations.django._engine import Engine
from participant_sdk.integrations.django._settings import PACKAGE
from participant_sdk.sql._base import effects, statements
from participant_sdk.sql._dbapi.cursors import GatedCursor

_TAKE_SQL = ("execute", "executemany")
_STARTERS = frozenset(
    {*_TAKE_SQL, "executescript", "callproc", "stream", "copy", "copy_from", "copy_expert"}
)
# SQLite's atomic() sends one of these as a statement.
_BEGINS = ("BEGIN", "BEGIN DEFERRED", "BEGIN IMMEDIATE", "BEGIN EXCLUSIVE")
# A column may be called "update".
_QUOTED_NAME = re.compile(r'(?<=["`])\w+(?=["`])')
_EXPLAIN = re.compile(r"^\s*EXPLAIN\b(?:\s*\([\w\s,]*\)|[A-Z=\s]*?(?=SELECT\b))", re.IGNORECASE)


def guarded(cursor: Any) -> Any:
    """Takes one of Django's CursorWrappers. The driver's cursor inside it stays as it is."""
    if not isinstance(cursor.cursor, GatedCursor):
        cursor.__class__ = _guarded_class(cursor.__class__)
    return cursor


@functools.cache
def _guarded_class(base: Any) -> type:
    def starter(name: str) -> Any:
        stock = getattr(base, name)

        def method(self: Any, *args: Any, **options: Any) -> Any:
            if scope_variable.get().transaction is not None or self._outside is not None:
                _follow(self, (args[0] if args else options.get("sql")) if takes_sql else None)
            return stock(self, *args, **options)

        takes_sql = name in _TAKE_SQL
        return method

    def __getattr__(self: Any, name: str) -> Any:
        if name in _STARTERS and hasattr(self.cursor, name):
            _follow(self, None)
        return base.__getattr__(self, name)

    methods = {name: starter(name) for name in _STARTERS if hasattr(base, name)}
    return type(base.__name__, (base,), {**methods, "__getattr__": __getattr__, "_outside": None})


def _follow(cursor: Any, sql: object) -> None:
    """On txcoord's engines, moves the cursor to where the running code is."""
    database, transaction = cursor.db, scope_variable.get().transaction
    if isinstance(database, Engine):
        if cursor._outside is not None:
            cursor.cursor, cursor._outside = cursor._outside, None
        if database.in_branch():
            cursor.cursor, cursor._outside = database.create_cursor(), cursor.cursor
        elif transaction is not None and scope_variable.get().read_only and _writes(database, sql):
            # Under TestCase there is no branch, whose gate would refuse it.
            message = f"Read-only work tried to write on {database.alias!r}."
            transaction.refuse(TransactionAborted(AbortReason.READ_ONLY_VIOLATED, message))
    elif transaction is not None and not _only_reads(sql):
        transaction.refuse(
            TransactionNotAllowed(
                f"{database.alias!r} is not on a txcoord engine, so an abort could not undo this "
                f"write. Set its ENGINE to {PACKAGE}.postgresql or .mysql, or write to it in "
                "on_commit() or under atomic(TransactionOption.SUPPRESS)."
            )
        )


def _writes(database: Engine, sql: object) -> bool:
    is_mysql = database.vendor == "mysql"
    syntax = statements.Syntax(is_mysql, backslash_escapes=is_mysql)
    return isinstance(sql, str) and statements.read(sql, syntax).writes


def _only_reads(sql: object) -> bool:
    if not isinstance(sql, str):
        return False
    text = _EXPLAIN.sub("", _QUOTED_NAME.sub("x", sql))
    return sql in _BEGINS or effects.read(text)[0] < effects.Effect.WRITES
