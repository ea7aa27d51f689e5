"""Takes on the role that prepared a branch, since no other may finish it.

COMMIT PREPARED cannot share a transaction with SET LOCAL ROLE, so the session itself must change.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from participant_sdk.sql._base.connection import PATIENCE_S, SqlConnection
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._dialects.postgresql_session import quote

_TAKE_ON = """
SELECT pg_backend_pid(), current_setting('role'), set_config('role', owner::text, false)
FROM pg_prepared_xacts WHERE gid = '{gid}'"""
# No row once that session has closed.
_PUT_BACK = """
SELECT CASE WHEN pid = pg_backend_pid() THEN set_config('role', {role}, false) END
FROM pg_stat_get_activity({pid:d})"""
_RETRY_S = 0.001


@contextlib.asynccontextmanager
async def as_owner_of(connection: SqlConnection, gid: Gid) -> AsyncIterator[None]:
    """Raises if the login is no member of that role."""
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
