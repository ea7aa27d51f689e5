"""How a MariaDB or MySQL connection was set up, and how it is put back (rule 22).

The server can clear a session of everything but its database and role. What the set-up changed is
the difference that this makes to a new connection.
"""

import contextlib
import re
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from participant_sdk.sql._base.connection import SESSION, SET_UP, SqlConnection, learn_once
from txcoord.wire.limits import MAX_TIMEOUT_S

NO_LIMITS = "sql_select_limit = 18446744073709551615, sql_big_selects = 1"

# The server changes these by itself.
_VOLATILE = re.compile(
    r"timestamp|rand_seed.|(last_)?insert_id|identity|(warning|error)_count|last_gtid"
    r"|in_transaction|pseudo_thread_id|(character_set|collation)_database|statement_id"
    r"|gtid_((binlog|current|slave)_pos|binlog_state|executed|owned|purged)"
).fullmatch
# The driver and txcoord rely on these, whatever the server's default becomes.
_ALWAYS = re.compile(
    r"autocommit|completion_type|character_set_(client|results)|collation_connection"
    r"|(tx|transaction)_isolation"
).fullmatch
_NUMBER = re.compile(r"-?\d+(\.\d+)?").fullmatch
# What a reset would drop, and nothing can list.
_IRREPLACEABLE = """SHOW SESSION STATUS
WHERE variable_name IN ('Com_create_temporary_table', 'Com_create_table', 'Com_prepare_sql')"""
_PLACE = "database(), current_role()"
# A snapshot may rest while another database is read. Each server has only some of these.
_FOR_SNAPSHOT = {
    "wait_timeout": int(MAX_TIMEOUT_S),
    "idle_transaction_timeout": 0,
    "idle_readonly_transaction_timeout": 0,
    # A locking read that hides in a function or a view then fails on a row that has changed since.
    "innodb_snapshot_isolation": 1,
}


class Session(NamedTuple):
    # Assignments for one SET. Empty if the connection has to be replaced instead.
    settings: str
    is_mariadb: bool
    database: str | None
    role: str | None
    set_role: str
    default_isolation: str
    backslash_escapes: bool
    no_time_limit: str
    # Goes before a statement, to free it of the session's limits where the server can.
    plainly: str
    # Assignments for one SET.
    for_snapshot: str


def known_session(connection: SqlConnection) -> Session:
    session: Session = connection.notes[SESSION]
    return session


async def restore(connection: SqlConnection, assignments: str, expression: str) -> bool:
    """Also makes these assignments, and evaluates this. False if it cannot be restored."""
    session = known_session(connection)
    if not session.settings:
        return False
    await connection.reset()
    await connection.run(f"SET {session.settings}, {assignments}")
    [(database, role, _)] = await connection.rows(f"SELECT {_PLACE}, {expression} LIMIT 1")
    if role != session.role:
        await connection.run(session.set_role)
    if database != session.database:
        await connection.run(f"USE {backquote(session.database or '')}")
    return True


async def _learn(connection: SqlConnection) -> Session:
    [(database, role, version)] = await connection.rows(f"SELECT {_PLACE}, version() LIMIT 1")
    is_mariadb = "MariaDB" in version
    no_time_limit = f"max_{'statement' if is_mariadb else 'execution'}_time = 0"
    # Without its warnings, a write that cannot be rolled back would go unseen.
    await connection.run("SET max_error_count = greatest(@@max_error_count, 1)")
    wanted, limits = await _variables(connection, no_time_limit)
    assignments = await _user_variables(connection)
    can_reset = not any(int(count) for _, count in await connection.rows(_IRREPLACEABLE))
    try:
        if can_reset:
            await connection.reset()
    except AttributeError:
        can_reset = False
    if can_reset:
        cleared, _ = await _variables(connection, no_time_limit)
        names = [n for n in sorted(wanted) if wanted[n] != cleared.get(n) or _ALWAYS(n)]
        limits = [name for name in limits if name not in names]
        assignments += [_assign(name, wanted[name]) for name in names if not _VOLATILE(name)]
    await connection.run(f"SET {', '.join(assignments + [_assign(n, wanted[n]) for n in limits])}")
    isolation = wanted.get("transaction_isolation") or wanted["tx_isolation"]
    return Session(
        settings=", ".join(assignments) if can_reset else "",
        is_mariadb=is_mariadb,
        database=database,
        role=role,
        # MySQL gives a list of quoted names.
        set_role=f"SET ROLE {backquote(role) if role and is_mariadb else role or 'NONE'}",
        default_isolation=isolation.replace("-", " "),
        backslash_escapes="NO_BACKSLASH_ESCAPES" not in wanted["sql_mode"],
        no_time_limit=no_time_limit,
        plainly=f"SET STATEMENT {NO_LIMITS}, {no_time_limit} FOR " * is_mariadb,
        for_snapshot=", ".join(f"{n} = {v}" for n, v in _FOR_SNAPSHOT.items() if n in wanted),
    )


session_of = partial(learn_once, _learn)


async def _variables(
    connection: SqlConnection, no_time_limit: str
) -> tuple[dict[str, str], list[str]]:
    """All of them, and the names of the limits that had to be lifted to list them."""
    lifted = f"{NO_LIMITS}, {no_time_limit}"
    names = re.findall(r"(\w+) =", lifted)
    [values] = await connection.rows(f"SELECT @@{', @@'.join(names)} LIMIT 1")
    await connection.run(f"SET {lifted}")
    listed = {name: value or "" for name, value in await connection.rows("SHOW SESSION VARIABLES")}
    limits = {name: f"{Decimal(str(value)):f}" for name, value in zip(names, values, strict=True)}
    return listed | limits, names


async def _user_variables(connection: SqlConnection) -> list[str]:
    text = " ".join(statement.sql for statement in connection.notes.get(SET_UP, ()))
    names = {name.lower() for name in re.findall(r"(?<![@\w'`])@([\w.$]+)", text)}
    # Only MariaDB lists them to every user.
    with contextlib.suppress(Exception):
        listed = await connection.rows(
            "SELECT variable_name FROM information_schema.user_variables"
        )
        names.update(name.lower() for (name,) in listed)
    assignments = []
    for name in map(backquote, sorted(names)):
        [(value,)] = await connection.rows(f"SELECT @{name}")
        assignments.append(f"@{name} = {_literal(value)}")
    return assignments


def _assign(name: str, value: str) -> str:
    if not value and name != "sql_mode":
        return f"{name} = {'NULL' if name == 'character_set_results' else _literal('')}"
    return f"{name} = {value if _NUMBER(value) else _literal(value)}"


def _literal(value: object) -> str:
    if isinstance(value, str):
        return f"_utf8mb4 x'{value.encode().hex()}'"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return "NULL" if value is None else f"{value:.17e}" if isinstance(value, float) else str(value)


def backquote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def error_code(error: BaseException | None) -> int:
    return error.args[0] if error and error.args and isinstance(error.args[0], int) else 0
