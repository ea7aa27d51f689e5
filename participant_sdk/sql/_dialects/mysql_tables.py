"""Tables that cannot roll back, such as MyISAM's and Aria's.

A plain write to one is refused before it runs. Any other, as by a trigger, shows only afterwards,
in the warning that the server gives for a rollback.
"""

import math
import time
from collections.abc import Callable

from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import Rows, SqlConnection
from participant_sdk.sql._base.statements import Statement
from participant_sdk.sql._dialects.mysql_session import error_code, known_session

# Each with whether it was written lately.
_TABLES = """
SELECT t.table_name, t.engine, coalesce(t.update_time >= now() - INTERVAL 1 MINUTE, 1)
FROM information_schema.tables t
JOIN information_schema.engines e ON e.engine = t.engine AND e.transactions <> 'YES'
WHERE t.table_schema = _utf8mb4 {} AND t.table_type = 'BASE TABLE'"""
_LIST_EVERY_S = 300.0
# In a branch, only a temporary table can be created.
_TEMPORARY_TABLES = "SHOW SESSION STATUS LIKE 'Com_create%table'"
_WARNINGS = "SHOW WARNINGS LIMIT 64"
_TRY_ROLLBACK = ("SAVEPOINT txcoord", "ROLLBACK TO SAVEPOINT txcoord", _WARNINGS)
_NOT_ROLLED_BACK, _DEADLOCK = 1196, 1213
_ALREADY_ROLLED_BACK = (1305, 1399, 1614)


class UnsafeTables:
    def __init__(self) -> None:
        self._names: frozenset[str] = frozenset()
        self._listed_s = -math.inf

    def look_in(self, database: str, plainly: str) -> None:
        """`database` is a literal, and `plainly` goes before each query."""
        self._tables = plainly + _TABLES.format(database)
        self._temporary_tables = plainly + _TEMPORARY_TABLES

    async def refresh(self, connection: SqlConnection) -> None:
        if time.monotonic() >= self._listed_s + _LIST_EVERY_S:
            self._listed_s = time.monotonic()
            self._note(await connection.rows(self._tables))

    def _note(self, tables: Rows) -> Rows:
        self._names = frozenset(name.lower() for name, _, _ in tables)
        return tables

    def refusal(self, statement: Statement, branch: Branch, rows: Callable[[str], Rows]) -> str:
        """Asks the server only on the way to an error, so the application does not notice."""
        if error_code(branch.failure) == _DEADLOCK:
            # The server has rolled back, and the next statement wipes out its warning.
            branch.cannot_roll_back = branch.cannot_roll_back or _warns(rows(_WARNINGS))
        targets = {name.lower() for name in statement.targets}
        if targets.isdisjoint(self._names):
            return ""
        for table, engine, _ in self._note(rows(self._tables)):
            if table.lower() in targets:
                return (
                    f"Table {table} uses the engine {engine}, which cannot roll back. "
                    f"Run: ALTER TABLE {table} ENGINE=InnoDB"
                )
        return ""

    async def look_back(self, connection: SqlConnection, branch: Branch) -> bool:
        if not (branch.cannot_roll_back or await _would_leave_changes(connection, branch)):
            return False
        tables = self._note(await connection.rows(self._tables))
        suspects = ", ".join(name for name, _, is_recent in tables if is_recent)[:500]
        # A temporary table brings the same warning.
        temporary = await connection.rows(self._temporary_tables)
        is_certain = not any(int(count) for _, count in temporary)
        if is_certain or suspects:
            branch.left_behind = (
                f"The transaction {'wrote' if is_certain else 'may have written'} to a table that "
                f"cannot roll back, and that change stays. Look at {suspects or 'other databases'}"
                ", and convert such tables with ALTER TABLE ... ENGINE=InnoDB."
            )
        return is_certain


async def _would_leave_changes(connection: SqlConnection, branch: Branch) -> bool:
    if branch.failure is not None and _warns(await connection.rows(_WARNINGS)):
        return True
    try:
        return _warns(await _rows_of_last(connection, *_TRY_ROLLBACK))
    except Exception as error:
        if error_code(error) not in _ALREADY_ROLLED_BACK:
            raise
        return False


async def _rows_of_last(connection: SqlConnection, *statements: str) -> Rows:
    if known_session(connection).is_mariadb:
        return await connection.rows(f"BEGIN NOT ATOMIC {'; '.join(statements)}; END")
    for statement in statements[:-1]:
        await connection.run(statement)
    return await connection.rows(statements[-1])


def _warns(warnings: Rows) -> bool:
    return any(code == _NOT_ROLLED_BACK for _, code, _ in warnings)
