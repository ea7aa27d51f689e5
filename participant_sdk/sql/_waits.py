"""Tells the coordinator what this participant's branches wait for (rule 17)."""

import asyncio
from typing import TYPE_CHECKING

from participant_sdk.resource import Wait
from participant_sdk.sql._chores import Chore

if TYPE_CHECKING:
    from participant_sdk.sql._open_database import OpenDatabase

# A statement that runs at two ticks in a row may be waiting, so the database is asked.
_TICK_S = 0.02
_MAX_PAUSE_S = 0.16
# Any one holder could free a connection. Once none has for this long, all count as in the way.
_POOL_STALL_S = 0.5


async def report_waits(database: "OpenDatabase") -> None:
    loop = asyncio.get_running_loop()
    running: dict[str, int] = {}
    reported: list[Wait] = []
    holders: list[str] = []
    chore = Chore("read lock waits", database.explainer)
    moved_s, pause_s = loop.time(), _TICK_S
    while True:
        if not (database.branches or reported):
            database.has_work.clear()
            await database.has_work.wait()
        await asyncio.sleep(pause_s)
        branches = database.branches
        before, running = running, {t: b.serial for t, b in branches.items() if b.running.locked()}
        slow = {t for t, serial in running.items() if before.get(t) == serial}
        began_s = loop.time()
        waits = await _lock_waits(database, slow, chore) if slow else []
        # On a busy server all statements are slow, and asking would only add to that.
        pause_s = min(pause_s * 2, _MAX_PAUSE_S) if slow and not waits else _TICK_S

        held_before, holders = holders, [t for t, b in branches.items() if b.line is not None]
        if holders != held_before:
            moved_s = began_s
        elif holders and began_s - moved_s >= _POOL_STALL_S:
            key = "a connection from the full pool"
            waits += [Wait(t, holders, key) for t, b in branches.items() if b.is_connecting]
        if holder := database.turns.holder:
            key = "its turn among exclusive transactions"
            waits += [Wait(t, [holder], key) for t in database.turns.waiters]
        if waits != reported:
            database.host.report_waits(reported := waits)


async def _lock_waits(
    database: "OpenDatabase", transaction_ids: set[str], chore: Chore
) -> list[Wait]:
    if not database.dialect.shows_waits:
        return []
    if rest_s := database.dialect.rest_before_waits_s():
        await asyncio.sleep(rest_s)
    try:
        async with database.upkeep.line() as line:
            waits = await database.dialect.waits(line, transaction_ids, database.branches)
    except Exception as error:
        chore.failed(error)
        return []
    chore.worked()
    return waits
