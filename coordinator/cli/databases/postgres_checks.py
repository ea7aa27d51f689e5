"""What a trial cannot show of a PostgreSQL server. Settings are read as the role gets them."""

from collections.abc import Iterator

from coordinator.cli.databases.connection import Database
from coordinator.cli.databases.findings import Finding, judge, some
from participant_sdk.sql._base.gids import Gid
from txcoord.storage.replication import IS_SYNCHRONOUS, NAME_THE_STANDBYS

_PREPARED = """
select gid, extract(epoch from now() - prepared)::bigint, owner::text,
    pg_has_role(session_user, owner, 'member')
from pg_prepared_xacts where database = current_database() order by prepared
"""
_UNLOGGED = """
select oid::regclass::text from pg_class where relpersistence = 'u' and relkind = 'r' order by 1
"""


def _settings(database: Database, *names: str) -> list[str]:
    # As the session began, since txcoord overrides some on its own connections.
    rows = database.rows("select name, reset_val from pg_settings")
    values = {row[0]: row[1] for row in rows}
    return [values[name] for name in names]


def _alter(setting: str, value: object) -> str:
    return f"ALTER SYSTEM SET {setting} = {value}; SELECT pg_reload_conf();"


def capacity(database: Database) -> Iterator[Finding]:
    slots, connections = _settings(database, "max_prepared_transactions", "max_connections")
    yield judge(
        "capacity",
        int(slots) >= int(connections),
        f"max_prepared_transactions = {slots}, for up to {connections} connections",
        f"ALTER SYSTEM SET max_prepared_transactions = {connections};\n"
        "Then restart the server. Do its standbys first.",
        "warn",
    )


def durability(database: Database) -> Iterator[Finding]:
    # PREPARE and COMMIT PREPARED wait for the disk whatever synchronous_commit says.
    fsync, pages = _settings(database, "fsync", "full_page_writes")
    risk = "" if fsync == "on" else ", so a power cut can lose commits and prepared branches"
    yield judge("durability", not risk, f"fsync = {fsync}{risk}", _alter("fsync", "on"), "warn")
    if pages != "on":
        detail = "full_page_writes = off, which is safe only where a page is never torn"
        yield Finding("durability", "warn", detail, _alter("full_page_writes", "on"))
    if unlogged := [name for (name,) in database.rows(_UNLOGGED)]:
        detail = f"A crash empties these unlogged tables: {some(unlogged)}"
        fix = f"If transactions write to them: ALTER TABLE {unlogged[0]} SET LOGGED;"
        yield Finding("durability", "warn", detail, fix)


def replication(database: Database) -> Iterator[Finding]:
    names, mode = _settings(database, "synchronous_standby_names", "synchronous_commit")
    # A role without pg_monitor sees each standby, but not its state.
    states = [state for (state,) in database.rows("select sync_state from pg_stat_replication")]
    risk = "a failover can lose a branch that has voted or committed"
    if not (names or states):
        yield Finding("replication", "ok", "None: no standby is connected.")
    elif not names:
        yield Finding("replication", "warn", f"Asynchronous: {risk}.", NAME_THE_STANDBYS)
    elif mode in ("off", "local"):
        detail = f"Asynchronous, since synchronous_commit = {mode}: {risk}."
        yield Finding(
            "replication", "warn", detail, "ALTER ROLE CURRENT_USER SET synchronous_commit = on;"
        )
    else:
        [(is_synchronous,)] = database.rows(f"select {IS_SYNCHRONOUS}")
        doubt = f"Not only a standby can satisfy synchronous_standby_names = '{names}': {risk}."
        yield judge_standbys(names, states, "" if is_synchronous else doubt)


def judge_standbys(names: str, states: list[str | None], doubt: str) -> Finding:
    if not {"sync", "quorum", None}.intersection(states):
        detail = f"Commits wait for the standby {names}, which is not connected."
        fix = "Start it, or correct synchronous_standby_names."
        return Finding("replication", "fail", detail, fix)
    detail = doubt or f"Synchronous, with the standby {names}."
    return judge("replication", not doubt, detail, NAME_THE_STANDBYS, "warn")


def ownership(database: Database) -> Iterator[Finding]:
    rows = database.rows(_PREPARED)
    if owners := {owner for gid, _, owner, may in rows if Gid.parse(gid) and not may}:
        detail = f"Only {some(sorted(owners))} and its members can finish some prepared branches."
        fix = "Give all replicas of a participant, and txcoord recover, the same role."
        yield Finding("ownership", "warn", detail, fix)


def prepared(database: Database) -> dict[Gid | str, int | None]:
    return {Gid.parse(gid) or gid: age_s for gid, age_s, *_ in database.rows(_PREPARED)}


CHECKS = (capacity, durability, replication, ownership)
