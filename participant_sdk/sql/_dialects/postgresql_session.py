"""How a PostgreSQL connection was set up, and the SQL that puts it back (rule 22).

A direct connection keeps its settings in the session. Behind a pooler the session is shared with
other clients, so what the application set up is applied to each transaction and ends with it.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from participant_sdk.sql._base.connection import (
    PATIENCE_S,
    SET_UP,
    SqlConnection,
    learn_once,
)
from participant_sdk.sql._base.gids import Gid

LOGIN = "RESET SESSION AUTHORIZATION;RESET ROLE"
_SETTINGS = """
SELECT name, current_setting(name) FROM pg_settings
WHERE source = 'session' AND name !~ '^transaction_(isolation|read_only|deferrable)'"""
_FACTS = """
SELECT session_user::text, current_setting('role'),
    current_setting('default_transaction_isolation'), current_setting('client_min_messages')"""
# The server lists no custom setting, such as app.tenant. It answers only when asked by name, so
# the names come from the set-up's statements, and from the functions that they may have called.
_CUSTOM = """
SELECT name, current_setting(name, true) FROM (
    SELECT unnest(ARRAY[{names}]::text[]) UNION
    SELECT lower((regexp_matches(prosrc, {pattern}, 'gi'))[1]) FROM pg_proc WHERE oid >= 16384
) AS named (name)
WHERE current_setting(name, true) IS NOT NULL AND name NOT IN (SELECT name FROM pg_settings)"""
_SET_IN_FUNCTION = r"""(?:set_config\s*\(\s*'+|set\s+(?:session\s+)?"?)(\w+(?:\.\w+)+)"""
_DOTTED = re.compile(r"[^\W\d]\w*(?:\.\w+)+")
# Not a script that would outlast the rollback of its repetition.
_MAY_SET = re.compile(
    r"(?!\W*(PREPARE|BEGIN|START)\b).*?\b(SET|RESET|SELECT|CALL|DO)\b", re.IGNORECASE | re.DOTALL
).match
_LISTS = ("search_path", "temp_tablespaces")
_LIST_ITEM = re.compile(r'"((?:[^"]|"")*)"|([^,\s]+)')
_CHANNELS = "SELECT quote_ident(pg_listening_channels())"
_LOCKS = """
SELECT 'pg_advisory_lock' || CASE mode WHEN 'ShareLock' THEN '_shared' ELSE '' END || CASE
    objsubid WHEN 1 THEN format('(%s)', (classid::bigint << 32) | objid::bigint)
    ELSE format('(%s, %s)', classid::int, objid::int) END
FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"""
_TAKE_ON = """
SELECT pg_backend_pid(), current_setting('role'), set_config('role', owner::text, false)
FROM pg_prepared_xacts WHERE gid = '{gid}'"""
# No row once that session has closed.
_PUT_BACK = """
SELECT CASE WHEN pid = pg_backend_pid() THEN set_config('role', {role}, false) END
FROM pg_stat_get_activity({pid:d})"""
_RETRY_S = 0.001


class Session(NamedTuple):
    is_pooled: bool
    # Follows BEGIN. Behind a pooler, it applies the set-up.
    enter: str
    # Puts the settings back, and leaves the role alone.
    reset_settings: str
    has_settings: bool
    # Frees the session's locks, but for those of the set-up. Expressions for a SELECT list.
    unlock: str
    # Drops what only a COMMIT can leave.
    tidy: str
    # What the set-up chose, and the session does not show.
    isolation: str
    synchronous_commit: str
    default_isolation: str
    # A bare COMMIT PREPARED may not wait for the standby, or not warn that it stopped waiting.
    hides_standby_wait: bool


async def is_pooled(connection: SqlConnection) -> bool:
    """A pooler makes up the process id that it tells its clients."""
    [(pid,)] = await connection.rows("SELECT pg_backend_pid()")
    return bool(pid != connection.server_pid)


async def _learn(connection: SqlConnection) -> Session:
    pooled = await is_pooled(connection)
    await connection.run("BEGIN")
    # Behind a pooler: what it has set for this client, such as the time zone.
    kept = await _pairs(connection, _SETTINGS)
    local: dict[str, str] = {}
    [(*_, bare_messages)] = await connection.rows(_FACTS)
    if pooled:
        await connection.run(f"{LOGIN};RESET ALL")
        login = (await connection.rows(_FACTS))[0][:2]
        defaults = await _custom_settings(connection)
        for statement in connection.notes.get(SET_UP, ()):
            if _MAY_SET(statement.sql):
                await statement.repeat()
        local = await _pairs(connection, _SETTINGS) | await _custom_settings(connection)
        local = {n: v for n, v in local.items() if defaults.get(n) != v}
        kept = {name: value for name, value in kept.items() if name not in local}
    else:
        kept |= await _custom_settings(connection)
    [(user, role, isolation, messages)] = await connection.rows(_FACTS)
    locks = [] if pooled else await connection.rows(_LOCKS)
    channels = [] if pooled else await connection.rows(_CHANNELS)
    await connection.run("ROLLBACK")

    enter = _assign("SET LOCAL", local)
    if pooled and (user, role) != tuple(login):
        enter.append(become(user, role, "SET LOCAL"))
    durability = (kept | local).get("synchronous_commit")
    return Session(
        is_pooled=pooled,
        enter="".join(f";{statement}" for statement in enter),
        reset_settings=";".join(["RESET ALL", *_assign("SET", kept)]),
        has_settings=bool(kept),
        unlock=",".join(["pg_advisory_unlock_all()", *(call for (call,) in locks)]),
        tidy=";".join(["CLOSE ALL;UNLISTEN *", *(f"LISTEN {name}" for (name,) in channels)]),
        isolation=local.get("default_transaction_isolation", "").upper(),
        synchronous_commit="NULL" if durability is None else quote(durability),
        default_isolation=isolation.upper(),
        hides_standby_wait="error" in (messages, bare_messages) or "synchronous_commit" in local,
    )


session_of = partial(learn_once, _learn)


async def _pairs(connection: SqlConnection, query: str) -> dict[str, str]:
    return {row[0]: row[1] for row in await connection.rows(query)}


async def _custom_settings(connection: SqlConnection) -> dict[str, str]:
    if not (statements := connection.notes.get(SET_UP)):
        return {}
    text = " ".join(f"{s.sql} {s.parameters}" for s in statements).replace('"', "").lower()
    names = ",".join(map(quote, sorted(set(_DOTTED.findall(text)))))
    return await _pairs(connection, _CUSTOM.format(names=names, pattern=quote(_SET_IN_FUNCTION)))


def _assign(verb: str, settings: dict[str, str]) -> list[str]:
    """Not set_config(), as a SELECT would take the transaction's snapshot."""
    statements = []
    for name, value in settings.items():
        items = [value]
        if name in _LISTS:
            found = _LIST_ITEM.findall(value)
            items = [bare.lower() or quoted.replace('""', '"') for quoted, bare in found] or [""]
        identifier = name.replace('"', '""')
        statements.append(f'{verb} "{identifier}"={",".join(map(quote, items))}')
    return statements


def become(user: str, role: str, verb: str = "SET") -> str:
    return f"{verb} SESSION AUTHORIZATION {quote(user)};{verb} ROLE {quote(role)}"


def quote(text: str) -> str:
    """In ASCII, and the same under any `standard_conforming_strings`."""
    return "E'" + re.sub(r"[^A-Za-z0-9_ ./-]", lambda m: f"\\U{ord(m[0]):08x}", text) + "'"


@contextlib.asynccontextmanager
async def as_owner_of(connection: SqlConnection, gid: Gid) -> AsyncIterator[None]:
    """Takes on the role that prepared a branch, since no other may finish it. Raises if it may not.

    COMMIT PREPARED cannot share a transaction with SET LOCAL ROLE, so the session itself changes.
    """
    changed = await connection.rows(_TAKE_ON.format(gid=gid))
    try:
        yield
    finally:
        for pid, role, _ in changed:
            await _put_back(connection, pid, role)


async def _put_back(connection: SqlConnection, pid: int, role: str) -> None:
    """Behind a pooler, asks until it is given that session again."""
    query = _PUT_BACK.format(pid=pid, role=quote(role))
    async with asyncio.timeout(PATIENCE_S):
        while any(result is None for (result,) in await connection.rows(query)):
            await asyncio.sleep(_RETRY_S)
