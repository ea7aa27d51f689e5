"""The DB-API cursors of a gated connection."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

from participant_sdk.sql._base.statements import Statement
from participant_sdk.sql._dbapi.gate import Gate
from participant_sdk.sql._resource.block import CONTINUATION

# Nothing is known of what it does, so the branch will be prepared.
UNKNOWN = Statement(writes=True)


class GatedCursor:
    def __init__(self, cursor: Any, connection: Gate, is_streaming: bool) -> None:
        vars(self).update(_cursor=cursor, _connection=connection, _is_streaming=is_streaming)
        vars(self)["_unit"] = None

    def execute(self, sql: Any, *args: Any, **options: Any) -> Any:
        result = self._run(self._cursor.execute, sql, args, options)
        return self if result is self._cursor else result

    def executemany(self, sql: Any, *args: Any, **options: Any) -> Any:
        return self._run(self._cursor.executemany, sql, args, options)

    def _run(self, method: Callable[..., Any], sql: Any, args: Any, options: Any) -> Any:
        # psycopg2's batches come as bytes, and both psycopgs have classes for composed SQL.
        if isinstance(sql, bytes):
            text = sql.decode(errors="replace")
        elif hasattr(sql, "as_string"):
            text = sql.as_string(self._cursor if hasattr(self._cursor, "mogrify") else None)
        else:
            text = sql
        if not isinstance(text, str):
            self._connection.refuse(f"A statement must be a str, not {type(sql).__name__}.")
        run = functools.partial(method, sql, *args, **options)
        result = self._connection.execute(text, run, is_streaming=self._is_streaming)
        vars(self)["_unit"] = self._connection.unit
        return result

    # On MariaDB and MySQL, an error that follows the first result of a procedure or of a string
    # of statements comes out of these three. SQLAlchemy only logs one from `close`.

    def nextset(self) -> Any:
        with self._connection.watched():
            return self._cursor.nextset()

    def close(self) -> None:
        connection = self._connection
        if not self._is_streaming:
            with connection.watched():
                self._cursor.close()
        # After its unit the cursor may be gone, and the connection may be another transaction's.
        elif self._unit is not None and self._unit.is_open and connection.is_valid:
            with connection.turn(), connection.watched():
                self._cursor.close()

    async def _async_soft_close(self) -> None:
        with self._connection.watched():
            await self._cursor._async_soft_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Any:
        return iter(self.fetchone, None)

    def __getattr__(self, name: str) -> Any:
        if name == "connection":
            return self._connection
        value = getattr(self._cursor, name)
        if self._is_streaming and name.startswith("fetch"):
            return functools.partial(self._connection.call, CONTINUATION, value)
        if name == "stream":
            return lambda sql, *args, **options: self._run(value, sql, args, options)
        if name == "callproc" or name.startswith("copy"):
            return functools.partial(self._connection.call, UNKNOWN, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cursor, name, value)


class DeclaredCursor(GatedCursor):
    """psycopg2 declares no cursor in a transaction that it did not begin, but fetches from one."""

    def execute(self, sql: Any, parameters: Any = None) -> None:
        def declare(sql: Any, parameters: Any) -> None:
            name = self._cursor.name.replace('"', '""')
            with self._cursor.connection.cursor() as cursor:
                query = cursor.mogrify(sql, parameters)
                cursor.execute(f'DECLARE "{name}" CURSOR FOR '.encode() + query)

        self._run(declare, sql, [parameters], {})


class BufferedCursor(GatedCursor):
    """On MariaDB and MySQL, another session's statement would cut a stream short in silence."""

    def execute(self, sql: Any, *args: Any, **options: Any) -> Any:
        def execute_and_fetch(*args: Any, **options: Any) -> Any:
            result = self._cursor.execute(*args, **options)
            rows = self._cursor.fetchall() if self._cursor.description else ()
            vars(self)["_rows"] = collections.deque(rows)
            return result

        return self._run(execute_and_fetch, sql, args, options)

    def fetchone(self) -> Any:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(itertools.islice(self, size or self._cursor.arraysize))

    def fetchall(self) -> list[Any]:
        return list(self)
