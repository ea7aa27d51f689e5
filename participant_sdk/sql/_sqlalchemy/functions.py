"""Asks the server which functions may hide a write in a query."""

import math
from collections.abc import Collection

from participant_sdk.sql._resource.open_database import OpenDatabase

_MAX_FUNCTIONS = 2_000
_FUNCTIONS_KEEP_S = 60.0

# On PostgreSQL only a volatile function can write. Neither query lists the server's own.
_WRITERS = {
    "postgresql": "SELECT lower(proname) FROM pg_proc WHERE provolatile = 'v' "
    "AND pronamespace <> 'pg_catalog'::regnamespace AND lower(proname) IN ({})",
    "mysql": "SELECT lower(routine_name) FROM information_schema.routines "
    "WHERE CAST(lower(routine_name) AS BINARY) IN ({})",
}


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
