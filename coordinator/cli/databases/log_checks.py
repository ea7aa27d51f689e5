"""`txcoord doctor --log`: the checks of a PostgreSQL that holds a decision log."""

import contextlib

from coordinator.cli.databases.findings import Finding, judge
from txcoord.database_url import without_password
from txcoord.postgres import Line, TurnedAway, Unreachable

# A role without pg_monitor sees each standby, but not its state.
_SURVEY = """
select current_setting('fsync'), current_setting('synchronous_standby_names'),
    array(select sync_state from pg_stat_replication)
"""
_RISK = "after a promotion, recent transactions stay in doubt until an operator decides them"
_MAKE_SYNCHRONOUS = (
    "ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (*)'; SELECT pg_reload_conf();"
)


async def examine_log(url: str) -> list[Finding]:
    """Connects as a daemon does, so `synchronous_commit` is on whatever the server says."""
    with contextlib.closing(Line(url, {"application_name": "txcoord doctor"})) as line:
        try:
            [(fsync, names, states)] = await line.fetch(_SURVEY)
        except (Unreachable, TurnedAway) as error:
            return [Finding("connection", "fail", str(error))]
    fix = "ALTER SYSTEM SET fsync = on; SELECT pg_reload_conf();"
    return [
        Finding("connection", "ok", without_password(url)),
        judge("durability", fsync == "on", f"fsync = {fsync}", fix),
        _replication(names, states),
    ]


def _replication(names: str, states: list[str | None]) -> Finding:
    if not (names or states):
        detail = "None that PostgreSQL knows of: commits stop while this server is down."
        return Finding("replication", "warn", detail, "Add a synchronous standby.")
    if not names:
        return Finding("replication", "warn", f"Asynchronous: {_RISK}.", _MAKE_SYNCHRONOUS)
    if not {"sync", "quorum", None}.intersection(states):
        detail = f"Commits wait for the standby {names}, which is not connected."
        fix = "Start it, or correct synchronous_standby_names."
        return Finding("replication", "fail", detail, fix)
    return Finding("replication", "ok", f"Synchronous, with the standby {names}.")
