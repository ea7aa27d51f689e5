"""What a statement leaves for its session's rollback to undo. In doubt, it has written."""

import functools
import math
import re
from collections.abc import Collection
from enum import IntEnum

from participant_sdk.sql._resource.open_database import OpenDatabase


class Effect(IntEnum):
    # The server has been told to refuse writes.
    NONE = 0
    # Its text shows nothing more, but a function, a view or a row policy may write.
    QUERIES = 1
    # A lock, a setting or a savepoint, which its session relies on while it is open.
    HOLDS = 2
    WRITES = 3


_MAX_CACHED_CHARACTERS = 8_000
_MAX_FUNCTIONS = 2_000
_FUNCTIONS_KEEP_S = 60.0

_VERB = re.compile(r"(?:[\s(]|/\*(?!M?!)[^*]*\*/|--\s.*\n)*+(\w*)")
_QUERIES = {"select", "with", "values", "table", "show"}
_HOLDERS = {"set", "savepoint", "release", "rollback", "lock", "use"}
_LOCKING = re.compile(r"\bfor\s+(?:no\s+key\s+|key\s+)?(?:update|share)\b|\bshare\s+mode\b")
_HOLDING = re.compile(r"\b(?:set_config|get_lock|pg_\w*advisory\w+)\s*\(")
_WRITING = re.compile(
    r"""\b(?:insert|update|delete|merge|into|set\s+statement|pg_notify)\b
    | \blo(?:_\w+|write)\s*\( | ["`]\s*\( | \*/\s*\( | ;\s*\S""",
    re.VERBOSE,
)
_CALL = re.compile(r"(?<![\w$])([\w$]++)\s*\(")

# On PostgreSQL only a volatile function can write. Neither query lists the server's own.
_WRITERS = {
    "postgresql": "SELECT lower(proname) FROM pg_proc WHERE provolatile = 'v' "
    "AND pronamespace <> 'pg_catalog'::regnamespace AND lower(proname) IN ({})",
    "mysql": "SELECT lower(routine_name) FROM information_schema.routines "
    "WHERE CAST(lower(routine_name) AS BINARY) IN ({})",
}


def read(sql: str) -> tuple[Effect, frozenset[str]]:
    """The effect that its text shows, and the functions in which a write could still hide."""
    return (_read_cached if len(sql) <= _MAX_CACHED_CHARACTERS else _read)(sql)


def _read(sql: str) -> tuple[Effect, frozenset[str]]:
    text, locks = _LOCKING.subn("", sql.lower())
    verb = match[1] if (match := _VERB.match(text)) else ""
    if verb not in _QUERIES | _HOLDERS or _WRITING.search(text):
        return Effect.WRITES, frozenset()
    holds = locks or verb in _HOLDERS or _HOLDING.search(text)
    return Effect.HOLDS if holds else Effect.QUERIES, frozenset(_CALL.findall(text))


_read_cached = functools.lru_cache(maxsize=1024)(_read)


class Functions:
    """Which functions may write, as the server last said."""

    def __init__(self, database: OpenDatabase) -> None:
        self._database = database
        self._answers: dict[str, bool] = {}
        self._until_s = -math.inf

    def recall(self, names: Collection[str]) -> bool | None:
        """Whether any of them may write, or None if the server must be asked."""
        if names and self._database.loop.time() > self._until_s:
            return None
        answers = [self._answers.get(name) for name in names]
        return None if None in answers else any(answers)

    async def ask(self, names: Collection[str]) -> bool:
        """Not on the branch's connection, where the application could observe it."""
        dialect, now_s = self._database.dialect, self._database.loop.time()
        query = _WRITERS[dialect.name].format(", ".join(map(dialect.literal, names)))
        try:
            async with self._database.upkeep.connection() as connection:
                writers = {name for (name,) in await connection.rows(query)}
        except Exception:
            return True
        if now_s > self._until_s or len(self._answers) > _MAX_FUNCTIONS:
            self._answers, self._until_s = {}, now_s + _FUNCTIONS_KEEP_S
        self._answers.update((name, name in writers) for name in names)
        return bool(writers)
