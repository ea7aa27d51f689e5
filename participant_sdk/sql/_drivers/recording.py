"""Notes the statements with which the application sets up a new connection.

The servers cannot list all that these leave behind, and behind a pooler they must be repeated.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from participant_sdk.sql._base.connection import SetUpStatement


@contextlib.contextmanager
def recording_asyncpg(
    driver: Any, statements: list[SetUpStatement], block: Callable[[Any], object] | None = None
) -> Iterator[None]:
    """`block` waits for a coroutine, for a caller that cannot await."""

    def note(logged: Any) -> None:
        async def repeat() -> object:
            running = driver.execute(logged.query, *logged.args)
            return block(running) if block else await running

        if logged.exception is None:
            statements.append(SetUpStatement(logged.query, logged.args, repeat))

    driver.add_query_logger(note)
    try:
        yield
    finally:
        driver.remove_query_logger(note)


@contextlib.contextmanager
def recording_dbapi(
    dbapi: Any, driver: str, statements: list[SetUpStatement], *, is_pooled: bool
) -> Iterator[None]:
    """For SQLAlchemy's events and Django's signals, which must be given the real connection.

    Behind a pooler, what they set must not stay on its session, even if they commit. So each
    statement runs after the earlier ones in a transaction of its own, which is rolled back.
    """
    earlier: list[Callable[[], None]] = []
    is_recording = True

    def run(sql: object, *args: Any, **options: Any) -> None:
        with contextlib.closing(dbapi.cursor()) as cursor:
            cursor.execute(sql, *args, **options)

    @contextlib.contextmanager
    def shield() -> Iterator[None]:
        if autocommits := dbapi.autocommit:
            run("BEGIN")
        try:
            for repeat in earlier:
                repeat()
            yield
        finally:
            run("ROLLBACK") if autocommits else dbapi.rollback()

    def noting(cursor_class: Any) -> Any:
        def execute(cursor: Any, sql: object, *args: Any, **options: Any) -> Any:
            nonlocal is_recording
            if not is_recording:
                return cursor_class.execute(cursor, sql, *args, **options)
            is_recording = False
            try:
                with shield() if is_pooled else contextlib.nullcontext():
                    result = cursor_class.execute(cursor, sql, *args, **options)
            finally:
                is_recording = True

            async def repeat() -> None:
                run(sql, *args, **options)

            earlier.append(functools.partial(run, sql, *args, **options))
            statements.append(SetUpStatement(_text(sql), (args, options), repeat))
            return result

        return _with_method(cursor_class, execute)

    def cursor(connection: Any, *args: Any, **options: Any) -> Any:
        made = connection_class.cursor(connection, *args, **options)
        made.__class__ = noting(type(made))
        return made

    connection_class = type(dbapi)
    with contextlib.ExitStack() as stack:
        if driver == "psycopg2":
            import psycopg2.extensions

            # Its classes are written in C, and an object of theirs cannot change its class.
            factory = dbapi.cursor_factory
            dbapi.cursor_factory = ours = noting(factory or psycopg2.extensions.cursor)

            @stack.callback
            def put_factory_back() -> None:
                if dbapi.cursor_factory is ours:
                    dbapi.cursor_factory = factory

        else:
            dbapi.__class__ = _with_method(connection_class, cursor)
            stack.callback(setattr, dbapi, "__class__", connection_class)
        if driver == "asyncpg":
            from sqlalchemy.util import await_only

            # What run_async() sends, which the driver reports in a callback.
            stack.enter_context(recording_asyncpg(dbapi.driver_connection, statements, await_only))
            stack.callback(lambda: await_only(asyncio.sleep(0)))
        try:
            yield
        finally:
            is_recording = False


def _with_method(base: type, method: Any) -> Any:
    return type(base.__name__, (base,), {"__slots__": (), method.__name__: method})


def _text(sql: Any) -> str:
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    if isinstance(sql, str):
        return sql
    # A statement that was composed with psycopg's `sql` module.
    return " ".join(map(_text, sql)) if hasattr(sql, "__iter__") else repr(sql).partition("(")[2]
