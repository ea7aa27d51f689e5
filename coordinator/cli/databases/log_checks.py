"""`txcoord doctor --log`: the checks of a PostgreSQL that holds a decision log."""

import contextlib

import asyncpg

from coordinator.cli.databases.findings import Finding, judge
from coordinator.cli.databases.postgres_checks import judge_standbys
from coordinator.log import LogUnusable
from coordinator.log.postgres import TURN_FSYNC_ON, PostgresLog
from txcoord.storage.database_url import describe_error, without_password
from txcoord.storage.postgres import Database, TurnedAway, Unreachable
from txcoord.storage.replication import IS_SYNCHRONOUS, NAME_THE_STANDBYS

# A role without pg_monitor sees each standby, but not its state.
_SURVEY = f"""
select current_setting('fsync'), current_setting('synchronous_standby_names'), {IS_SYNCHRONOUS},
    array(select sync_state from pg_stat_get_wal_senders())
"""
_RISK = "after a promotion, recent transactions stay in doubt until an operator decides them"


async def examine_log(url: str) -> list[Finding]:
    """Connects and starts as a daemon does, but takes no lead and leaves nothing behind."""
    connected = Finding("connection", "ok", without_password(url))
    try:
        lease = await PostgresLog(url).rehearse()
        with contextlib.closing(Database(url, {"application_name": "txcoord doctor"})) as database:
            [(fsync, *replication)] = await database.fetch(_SURVEY)
    except (Unreachable, TurnedAway) as error:
        return [Finding("connection", "fail", str(error))]
    except (LogUnusable, asyncpg.PostgresError) as error:
        return [connected, Finding("start", "fail", describe_error(error, url))]
    role = "stand by" if lease.is_held else "lead" if lease.epoch_id else "start a new, empty log"
    needs = "" if fsync == "on" else ", but only with --dev"
    return [
        connected,
        Finding("start", "ok", f"A daemon would {role}{needs}."),
        judge("durability", fsync == "on", f"fsync = {fsync}", TURN_FSYNC_ON),
        _replication(*replication),
    ]


def _replication(names: str, is_synchronous: bool, states: list[str | None]) -> Finding:
    if not (names or states):
        detail = "None that PostgreSQL knows of: commits stop while this server is down."
        return Finding("replication", "warn", detail, "Add a synchronous standby.")
    if not names:
        return Finding("replication", "warn", f"Asynchronous: {_RISK}.", NAME_THE_STANDBYS)
    doubt = (
        f"Not synchronous, since a client that is no standby, such as pg_receivewal, can "
        f"satisfy {names}: {_RISK}."
    )
    return judge_standbys(names, states, "" if is_synchronous else doubt)
